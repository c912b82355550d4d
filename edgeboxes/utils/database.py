"""A temporary DuckDB database, for joins over more keys than fit in memory."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from edgeboxes.errors import EdgeBoxesError
from edgeboxes.utils.tempdir import open_locked_temp_directory

Database = duckdb.DuckDBPyConnection
Table = str  # The name of a table or view in a `Database`.

MEMORY_LIMIT = "900MB"  # Above it, tables and joins spill to disk.
ROWS_PER_SLICE = 4_000_000
_ROWS_PER_INSERT = 1 << 17


@contextmanager
def open_temporary_database() -> Iterator[Database]:
    """Open a database that can access neither the network nor any file but its spill files."""
    with open_locked_temp_directory("edgeboxes-keys-") as directory:
        config = {
            "memory_limit": MEMORY_LIMIT,
            # With a second thread, Ctrl-C would wait for that thread's current operator.
            "threads": "1",
            # A checkpoint compresses the tables, which costs several times as much as filling them.
            "checkpoint_threshold": "100TB",
            "temp_directory": f"{directory}/spill",
            "autoinstall_known_extensions": "false",
            "autoload_known_extensions": "false",
        }
        try:
            with duckdb.connect(config=dict(config)) as database:
                database.execute("SET enable_progress_bar = false")
                database.execute("SET enable_external_access = false")
                yield database
        except (duckdb.IOException, duckdb.OutOfMemoryException) as error:
            raise EdgeBoxesError(
                f"cannot write temporary tables to {tempfile.gettempdir()} "
                f"({str(error).splitlines()[0]}): free some space, or set TMPDIR"
            ) from None
        except RuntimeError as error:
            if str(error) == "Query interrupted":  # DuckDB's translation of SIGINT.
                raise KeyboardInterrupt from None
            raise


def create_table(database: Database, table: Table, rows: pa.Table) -> None:
    """Create or replace `table` with the schema and contents of `rows`."""
    database.execute(f"DROP TABLE IF EXISTS {table}")
    database.from_arrow(rows).create(table)


def insert_rows(
    database: Database, table: Table, parts: Iterable[pa.Table], condition: str = "true"
) -> None:
    """Append the rows of `parts` that satisfy the SQL `condition` to `table`.

    Small parts are batched, since each statement has a fixed cost.
    """
    pending: list[pa.Table] = []
    row_count = 0
    for part in parts:
        pending.append(part)
        row_count += len(part)
        if row_count >= _ROWS_PER_INSERT:
            database.from_arrow(pa.concat_tables(pending)).filter(condition).insert_into(table)
            pending, row_count = [], 0
    if pending:
        database.from_arrow(pa.concat_tables(pending)).filter(condition).insert_into(table)


def fetch_column(database: Database, query: str) -> list[Any]:
    """Return the first column of a query's result."""
    return [row[0] for row in database.execute(query).fetchall()]


def get_hash_slices(database: Database, table: Table) -> list[str]:
    """Return SQL conditions that partition `table` by its column `key_hash`.

    DuckDB spills joins and sorts, but runs out of memory on tens of millions of groups.
    """
    count = fetch_column(database, f"SELECT count(*) FROM {table}")[0] // ROWS_PER_SLICE + 1
    return [f"key_hash % {count} = {remainder}" for remainder in range(count)]


def filter_duplicate_hashes(database: Database, table: Table, column: str) -> str:
    """Return an SQL condition that selects the rows of `table` whose `column` hash is repeated.

    It is valid until the next call, which replaces the table `duplicate_hashes`.
    """
    database.execute(
        f"CREATE OR REPLACE TABLE key_hashes AS SELECT hash({column}) AS key_hash FROM {table}"
    )
    database.execute("CREATE OR REPLACE TABLE duplicate_hashes (key_hash UBIGINT)")
    for condition in get_hash_slices(database, "key_hashes"):
        database.execute(f"""
        INSERT INTO duplicate_hashes
        FROM key_hashes WHERE {condition} GROUP BY key_hash HAVING count(*) > 1
        """)
    database.execute("DROP TABLE key_hashes")
    # The constant lets the optimizer skip the scan in the common case.
    has_duplicates = fetch_column(database, "SELECT EXISTS (FROM duplicate_hashes)")[0]
    return f"hash({column}) IN (FROM duplicate_hashes)" if has_duplicates else "false"


class Duplicates(NamedTuple):
    row_count: int  # Rows after the first of each value.
    examples: str  # The first ten values, formatted for a message.


def find_duplicates(
    database: Database, table: Table, column: str, condition: str | None = None
) -> Duplicates:
    """Find the repeated values of `column`. Pass `condition` to reuse `filter_duplicate_hashes`."""
    condition = condition or filter_duplicate_hashes(database, table, column)
    groups = f"SELECT {column}, count(*) - 1 AS extra FROM {table} WHERE {condition} GROUP BY ALL"
    (row_count,) = fetch_column(database, f"SELECT coalesce(sum(extra), 0) FROM ({groups})")
    query = f"{groups} HAVING extra > 0 ORDER BY {column} LIMIT 10"
    values = fetch_column(database, query) if row_count else []
    return Duplicates(row_count, ", ".join(map(repr, values)))

"""The images of an export, in temporary tables on disk, so that memory use stays constant."""

import marshal
import sqlite3
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from edgeboxes.errors import EdgeBoxesError

ImageId = int | str


class ExportRecord(NamedTuple):
    """One image of an export, without its boxes."""

    file_name: str  # The annotations' file name, or else the key.
    problem: str | None = None  # Why the image cannot be exported: a predicate for its name.
    key: str = ""  # Empty if the dataset does not contain the image.
    row_index: int = -1  # In the dataset.
    output_index: int = 0
    source_id: str | None = None  # The image's id in the run's COCO or VOC source.
    box_count: int = 0
    # The frame in which the trainer loads the image.
    orientation: int = 1
    width: int = 0
    height: int = 0
    # Assigned last, once the images that cannot be exported are removed.
    id: ImageId = 0
    position: int = 0  # In the exported file.


class RecordTable:
    """Sorted records that can be iterated repeatedly.

    SQLite sorts in a few megabytes, where DuckDB needs hundreds. It also unlinks its temporary
    files as it opens them, so a killed process leaves none.
    """

    def __init__(self, database: sqlite3.Connection, record_count: int) -> None:
        self._database, self._record_count = database, record_count
        weakref.finalize(self, database.close)

    def __len__(self) -> int:
        return self._record_count

    def __iter__(self) -> Iterator[ExportRecord]:
        for (data,) in self._database.execute("SELECT data FROM records ORDER BY rowid"):
            yield ExportRecord._make(marshal.loads(data))


def store_records(
    records: Iterable[ExportRecord], get_sort_key: Callable[[ExportRecord], ImageId] | None = None
) -> RecordTable:
    """Store `records` in their given order, or stably sorted by `get_sort_key`."""
    database = sqlite3.connect("", check_same_thread=False)  # "" is a temporary file.
    rows = ((get_sort_key and get_sort_key(r), marshal.dumps(tuple(r))) for r in records)
    try:
        database.execute("CREATE TABLE records (sort_key, data)")
        record_count = database.executemany("INSERT INTO records VALUES (?, ?)", rows).rowcount
        if get_sort_key:
            database.executescript(
                "ALTER TABLE records RENAME TO unsorted;"
                "CREATE TABLE records AS SELECT data FROM unsorted ORDER BY sort_key, rowid"
            )
    except BaseException as error:
        database.close()
        if isinstance(error, sqlite3.OperationalError):
            raise EdgeBoxesError(
                f"cannot write the temporary list of images ({error}): "
                "free some disk space, or set TMPDIR"
            ) from None
        raise
    return RecordTable(database, record_count)

"""The typed columns that SQL steps use in place of parsing entry names and versions."""

import pyarrow as pa

from edgeboxes.job.spec import Job
from edgeboxes.sources.entries import parse_entries


def get_parsed_columns(job: Job) -> list[str]:
    """Return the columns of `parse_entries` that both sides of this job's diff need.

    Each costs a regular expression per entry, so the common case has none.
    """
    if job.source.has_containers:
        return ["size", "labels", "container", "split_start"]
    return ["size", "labels"] if job.assume_unchanged else []


def append_parsed_columns(entries: pa.Table, columns: list[str], name: str = "name") -> pa.Table:
    """Append `columns`, parsed from the columns `name` and `version` of `entries`."""
    parsed = parse_entries(entries[name], entries["version"], columns) if columns else {}
    for column_name, values in parsed.items():
        entries = entries.append_column(column_name, values)
    return entries

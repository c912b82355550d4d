"""The only parser of entry versions, split names and container keys.

A version is the storage version of the entry's file, `SIZE-ETAG`, optionally followed by a space
and labels: whatever else determines the entry's rows, such as an id or an annotated size.
A split is named `CONTAINER#START-STOP`, or `CONTAINER` if it is the whole file.
A key in a container is `CONTAINER/MEMBER`, or `CONTAINER/#POSITION/MEMBER` for a repeated name.
A URL's key may end in `/~DIGEST`, which stands for its query.
Outputs store these strings, so their syntax is part of the format.
"""

import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from edgeboxes.fs import get_portable_version

TAR_SUFFIXES = frozenset(
    {".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tbz", ".tar.xz", ".txz"}
)
PARQUET_SUFFIXES = frozenset({".parquet", ".parq", ".pq"})

# The version of an image that a list or annotations name, and that did not exist at planning.
MISSING = "missing"
# The prefix of a version that a list gives, which need not resemble a storage version.
GIVEN = "given:"

# Both Python and Arrow evaluate these patterns.
_UNKNOWN_VERSION = re.compile(r"^(\d+-)?( |$)")  # Empty, or a size without an ETag.
_SIZE = re.compile(r"^(?P<size>\d{1,18})-")
_STORAGE_VERSION = re.compile(r"^[^ ]* ?")
_SPLIT_RANGE = re.compile(r"#(?P<start>\d{1,18})-\d+$")
_URL_DIGEST = re.compile(r"/~[0-9a-f]{16}$")
_CONTAINER_SUFFIX = "|".join(map(re.escape, sorted(TAR_SUFFIXES | PARQUET_SUFFIXES)))
_CONTAINER_KEY = re.compile(rf"(.*(?:{_CONTAINER_SUFFIX}))/(?:#\d+/)?(.*)", re.I | re.S)


def _extract_integer(strings: Any, pattern: re.Pattern[str]) -> Any:
    return pc.struct_field(pc.extract_regex(strings, pattern.pattern), 0).cast(pa.int64())


_COLUMN_PARSERS = {
    "container": lambda names, _: pc.replace_substring_regex(names, _SPLIT_RANGE.pattern, ""),
    "split_start": lambda names, _: _extract_integer(names, _SPLIT_RANGE).fill_null(0),
    "size": lambda _, versions: _extract_integer(versions, _SIZE),
    "labels": lambda _, versions: pc.replace_substring_regex(
        versions, _STORAGE_VERSION.pattern, "", max_replacements=1
    ),
    "is_known": lambda _, versions: pc.invert(
        pc.match_substring_regex(versions, _UNKNOWN_VERSION.pattern)
    ),
    "is_given": lambda _, versions: pc.starts_with(versions, GIVEN),
    "is_missing": lambda _, versions: pc.equal(versions, MISSING),
}


def parse_entries(names: Any, versions: Any, columns: list[str] | None = None) -> dict[str, Any]:
    """Parse Arrow arrays of entry names and versions into typed columns.

    The columns are `container`, `split_start`, `size` (null if the version has none), `labels`,
    and the flags `is_known`, `is_given` and `is_missing`. Pass `columns` to compute only some: the
    others cost several times as much as the flags.
    """
    return {name: _COLUMN_PARSERS[name](names, versions) for name in columns or _COLUMN_PARSERS}


def is_known_version(version: str) -> bool:
    """Whether `version` changes when the file's content does."""
    return not _UNKNOWN_VERSION.match(version)


def get_storage_version(version: str) -> str:
    """Return the `SIZE-ETAG` that a listing reported, or "" if `version` has none."""
    return version.partition(" ")[0] if _SIZE.match(version) else ""


def format_unknown_version(size: int) -> str:
    return f"{size}-"


def add_labels(version: str, labels: str) -> str:
    return f"{version} {labels}" if labels and version != MISSING else version


def resolve_version(listed_version: str, read_version: str) -> str:
    """Return the version to record for an entry, which may have changed since it was listed."""
    if not read_version or not is_known_version(listed_version) or listed_version.startswith(GIVEN):
        return listed_version
    expected = get_portable_version(listed_version.partition(" ")[0])
    return listed_version if get_portable_version(read_version) == expected else read_version


def format_split_name(container: str, start: int, stop: int | None) -> str:
    return container if stop is None else f"{container}#{start}-{stop}"


def get_container_name(entry: str) -> str:
    return _SPLIT_RANGE.sub("", entry)


def get_base_name(entry: str) -> str:
    return _URL_DIGEST.sub("", entry)


def get_split_start(entry: str) -> int:
    return int(match["start"]) if (match := _SPLIT_RANGE.search(entry)) else 0


def qualify_key(entry: str, key: str, position: int | None = None) -> str:
    """Insert a member's `position` into its `key`, because an earlier member has the same name.

    Format version 2 recorded no positions and used the start of the split, which is the default.

    >>> qualify_key("a.parquet#32-64", "a.parquet/1.jpg", 57)
    'a.parquet/#57/1.jpg'
    """
    container = get_container_name(entry)
    position = get_split_start(entry) if position is None else position
    return f"{container}/#{position}{key.removeprefix(container)}"


def split_container_key(key: str) -> tuple[str, str] | None:
    """Return the container and the member name of `key`, or None if it is in no container.

    >>> split_container_key("train/a.tar/#512/cats/1.jpg")
    ('train/a.tar', 'cats/1.jpg')
    """
    return (match[1], match[2]) if (match := _CONTAINER_KEY.match(key)) else None

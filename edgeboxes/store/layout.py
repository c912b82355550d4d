"""The names of an output's files."""

import re
from collections.abc import Iterable

MANIFEST = "manifest.json"
PROGRESS = "progress.json"
DAMAGE = "damage.json"
SHARDS = "shards"
INDEX = "index"
RETAINED = "retained"
RESERVED_NAMES = frozenset({MANIFEST, PROGRESS, DAMAGE, SHARDS, INDEX, RETAINED})

# Format version 1 had a checksum of the settings in the middle, and `.parquet` for both files.
_PATH_PATTERN = re.compile(
    rf"(?:{SHARDS}|{INDEX}|{RETAINED})/(\d{{4,}})(?:-[0-9a-f]{{8}})?-[0-9a-f]{{16}}"
    r"\.(?:parquet|index|rows)"
)


def make_index_path(generation: int, sha256: str, directory: str = INDEX) -> str:
    """Only the manifest's shards end in `.parquet`, so that a glob matches nothing else."""
    return f"{directory}/{generation:04d}-{sha256[:16]}.index"


def make_shard_path(index_path: str) -> str:
    """Return the path of the shard that is written together with an index."""
    directory, _, name = index_path.partition("/")
    stem = name.partition(".")[0]
    return f"{RETAINED}/{stem}.rows" if directory == RETAINED else f"{SHARDS}/{stem}.parquet"


def is_retained(path: str) -> bool:
    return path.startswith(f"{RETAINED}/")


def get_checksum_prefix(index_path: str) -> str:
    """Return the leading digits of the index's SHA-256, which end its file name."""
    return index_path.rpartition("-")[2].partition(".")[0]


def get_generation(path: str) -> int:
    """Return the generation in the path of a shard or index, or 0 for any other file."""
    match = _PATH_PATTERN.fullmatch(path)
    return int(match[1]) if match else 0


def select_indexes_after(
    generation: int, paths: Iterable[str], directory: str = INDEX
) -> list[str]:
    """Return the indexes in `directory` that are newer than `generation`, oldest first."""
    newer = (
        path
        for path in paths
        if path.startswith(directory)
        and not path.endswith(".rows")
        and get_generation(path) > generation
    )
    return sorted(newer, key=lambda path: (get_generation(path), path))

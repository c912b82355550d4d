"""The job, its tasks and their results."""

from dataclasses import asdict, dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import pyarrow as pa

from edgeboxes.edges.models import compute_model_checksum
from edgeboxes.options import RunOptions
from edgeboxes.parameters import ALGORITHM_REVISION, Parameters
from edgeboxes.sources.base import ENTRY_SCHEMA, Source
from edgeboxes.store.manifest import LibraryVersions, Settings, ShardMetadata
from edgeboxes.store.output import Output

# Errors that an image's bytes cause. Every run retries the rows of all other kinds.
_CONTENT_ERROR_KINDS = frozenset(
    {"corrupt", "unsupported", "too-large", "size-mismatch", "crashed", "timeout", "out-of-memory"}
)

TASK_SCHEMA = pa.schema(
    [
        *ENTRY_SCHEMA,
        ("action", pa.int8()),
        ("max_images", pa.int32()),  # If not null, `--limit` admits only this many of the split.
    ]
)


@dataclass(frozen=True)
class Job(RunOptions):
    """A run's arguments. It can contain credentials: never store or print its pickle."""

    source: Source
    output: Output
    parameters: Parameters

    @cached_property
    def settings(self) -> Settings:
        partition = {"partition": self.partition} if self.partition else {}
        return Settings(
            source=self.source.describe() | partition,
            parameters=asdict(self.parameters),
            exif=self.exif,
            edge_model_sha256=compute_model_checksum(self.parameters.edges),
            algorithm_revision=ALGORITHM_REVISION,
            descriptor_model_sha256=compute_model_checksum(
                self.parameters.descriptors, "descriptors"
            ),
        )

    def should_retry(self, error_kind: str, timeout: float | None) -> bool:
        """Whether this run retries a failed row even if its image is unchanged."""
        has_longer_timeout = timeout is not None and self.image_timeout > timeout
        return self.retry_failed or error_kind not in _CONTENT_ERROR_KINDS or has_longer_timeout


class Action(IntEnum):
    """What a task does with an entry, in order of decreasing cost."""

    READ = 0  # Read it, and compute each image whose checksum no existing row has.
    STAT = 1  # Request its version, and read it if that differs from the row's.
    COPY = 2  # Copy its rows from the shard that contains it.
    CARRY = 3  # Like COPY, for an entry that is no longer listed and that `--limit` keeps.


class Task(NamedTuple):
    """The entries of one new shard. Existing shards are identified by their index paths."""

    entries: pa.Table  # With TASK_SCHEMA.
    generation: int
    base_version: str | None  # The version of the manifest that the run started from.
    replaced_index: str | None = None  # The shard that contains the entries now.
    # Other shards to search for an image's checksum before computing it.
    cache_indexes: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        """The first entry's name, for logs."""
        return str(self.entries["name"][0])

    @property
    def image_count(self) -> int:
        """For containers, an estimate."""
        return int(self.entries["image_count"].to_numpy().sum())


class TaskResult(NamedTuple):
    label: str
    shard: ShardMetadata
    library_versions: LibraryVersions | None
    computed: int
    checked: int  # Images that were checked for changes, and were unchanged.
    restored: int  # Images whose rows were copied from retained rows.

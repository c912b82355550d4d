"""Reading and writing the files of one output. `transaction.py` has the commit protocol."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from edgeboxes.errors import DamagedError, NewerFormatError, UnfinishedError, UsageError
from edgeboxes.fs import (
    Location,
    LocationLike,
    ObjectNotFoundError,
    StorageOptions,
    get_portable_version,
    parse_location,
)
from edgeboxes.options import check_known_keywords
from edgeboxes.store.index import METADATA_COLUMNS, Index
from edgeboxes.store.layout import (
    DAMAGE,
    INDEX,
    MANIFEST,
    PROGRESS,
    RETAINED,
    SHARDS,
    get_checksum_prefix,
)
from edgeboxes.store.manifest import Manifest, ShardMetadata
from edgeboxes.store.progress import Progress
from edgeboxes.store.writer import Row, decode_rows
from edgeboxes.utils.prefetch import prefetch_map

REQUEST_CONCURRENCY = 16


class BaseManifest(NamedTuple):
    """The manifest that a run starts from. All fields are None for a new output."""

    manifest: Manifest | None = None
    data: bytes | None = None
    version: str | None = None

    @property
    def generation(self) -> int:
        return self.manifest.generation if self.manifest else 0


@dataclass(frozen=True)
class DecodedShard:
    metadata: ShardMetadata
    index: Index
    rows: list[Row]


@dataclass(frozen=True)
class Output:
    root: Location

    def __str__(self) -> str:
        return str(self.root)

    def read_base_manifest(self) -> BaseManifest:
        try:
            data, _, version = (self.root / MANIFEST).get()
            manifest = Manifest.from_json(data, str(self))
            return BaseManifest(manifest, data, get_portable_version(version))
        except ObjectNotFoundError:
            return BaseManifest()
        except UsageError as error:
            if isinstance(error, NewerFormatError) or not self.read_progress():
                raise
            hint = f"delete {MANIFEST}, and the next run rebuilds it from the shards"
            raise DamagedError(f"{error}: {hint}") from None

    def read_manifest(self) -> Manifest:
        """Return the manifest, or raise if the output is unfinished or is no output."""
        if manifest := self.read_base_manifest().manifest:
            return manifest
        if (self.root / PROGRESS).exists():
            raise UnfinishedError(
                f"{self} is not finished: wait for its run, or start that again to resume"
            )
        raise UsageError(f"{self} is not an output: it has no {MANIFEST}")

    def read_progress(self) -> Progress | None:
        data = self.read_file(PROGRESS)
        return None if data is None else Progress.from_json(data)

    def write_progress(self, progress: Progress) -> None:
        (self.root / PROGRESS).write(progress.to_json())

    def read_damage_record(self) -> set[str] | None:
        """Return the shard names that `verify` recorded, or None if the record is corrupt."""
        data = self.read_file(DAMAGE)
        with suppress(ValueError):
            names = [] if data is None else json.loads(data)
            if isinstance(names, list) and all(isinstance(name, str) for name in names):
                return set(names)
        return None

    def write_damage_record(self, names: Iterable[str]) -> None:
        (self.root / DAMAGE).write(json.dumps(sorted(names), indent=1).encode())

    def list_files(self) -> dict[str, int]:
        """Return the size of every file in the shard and index directories, by path."""
        return {
            f"{directory}/{info.name}": info.size
            for directory in (SHARDS, INDEX, RETAINED)
            for info in (self.root / directory).walk()
        }

    def read_file(self, path: str, sha256: str = "") -> bytes | None:
        """Return None if the file is missing or its checksum does not start with `sha256`."""
        try:
            data = (self.root / path).read()
        except ObjectNotFoundError:
            return None
        return data if hashlib.sha256(data).hexdigest().startswith(sha256) else None

    def read_index(
        self, path: str, columns: Sequence[str] | None = None
    ) -> tuple[ShardMetadata, Index] | None:
        """Return an index with at least `columns`, or None if it is missing or corrupt."""
        data = self.read_file(path)
        sha256 = hashlib.sha256(data or b"").hexdigest()
        if not data or not sha256.startswith(get_checksum_prefix(path)):
            return None
        index = Index.from_parquet(
            data, columns and [*dict.fromkeys([*columns, *METADATA_COLUMNS])]
        )
        return index.to_metadata(path, sha256), index

    def read_indexes(
        self, paths: Iterable[str], columns: Sequence[str] | None = None
    ) -> Iterator[tuple[ShardMetadata, Index] | None]:
        """Yield `read_index` of each path, in order, with concurrent requests."""
        read = partial(self.read_index, columns=columns)
        return prefetch_map(read, paths, depth=REQUEST_CONCURRENCY)

    def read_shard(self, index_path: str) -> DecodedShard | None:
        """Return a complete shard, or None if it or its index is missing or corrupt."""
        if not (result := self.read_index(index_path)):
            return None
        metadata, index = result
        data = self.read_file(metadata.path, metadata.sha256)
        return DecodedShard(metadata, index, list(decode_rows(data, index))) if data else None

    def recover_shard(self, metadata: ShardMetadata) -> DecodedShard | None:
        """Like `read_shard`, without the index. Columns that only an index has are null."""
        if not (data := self.read_file(metadata.path, metadata.sha256)):
            return None
        index = Index.from_shard(data)
        return DecodedShard(metadata, index, list(decode_rows(data, index)))

    def iter_failures(self, shards: Iterable[ShardMetadata]) -> Iterator[dict[str, str]]:
        """Yield the `key`, `error_kind` and `error` of each failed row."""
        columns = ["key", "error_kind", "error"]
        paths = (shard.index for shard in shards if shard.failures)
        for _, index in filter(None, self.read_indexes(paths, columns)):
            yield from index.rows.select(columns).drop_null().to_pylist()


def parse_output_location(output: LocationLike, keywords: dict[str, Any]) -> Location:
    """`keywords` may contain only the `output_*` storage options, such as `output_endpoint`."""
    check_known_keywords(keywords, StorageOptions.get_keywords("output_"))
    return parse_location(output, StorageOptions.from_keywords("output", keywords))


def is_complete(shard: ShardMetadata, file_sizes: dict[str, int]) -> bool:
    """Whether a listing contains the shard at its full size, and its index."""
    return file_sizes.get(shard.path) == shard.bytes and shard.index in file_sizes

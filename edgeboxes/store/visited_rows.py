"""Resuming a stream after an update has moved rows to other shards, without repeating a row."""

import os
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import pyarrow as pa

from edgeboxes.store.shard_reader import ShardReader


class VisitedRows:
    """The key hashes of the rows that a stream has yielded, by shard, 8 bytes a row in `file`."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._byte_ranges: dict[tuple[int, str], range] = {}
        self._moved_hashes = np.empty(0, np.int64)  # Sorted. Rows of shards that no longer exist.

    def select_unvisited_shards(self, shards: list[ShardReader]) -> list[ShardReader]:
        """Begin or resume the stream on the `shards` of a snapshot."""
        shard_ids = list(map(_get_shard_id, shards))
        moved = bytearray()
        for shard_id in self._byte_ranges.keys() - shard_ids:
            self._file.seek(self._byte_ranges[shard_id].start)
            moved += self._file.read(len(self._byte_ranges[shard_id]))
        self._moved_hashes = np.frombuffer(moved, np.int64)
        self._moved_hashes.sort()
        return [shard for shard in shards if _get_shard_id(shard) not in self._byte_ranges]

    def visit_shard(
        self, shard: ShardReader, batches: Iterable[pa.RecordBatch]
    ) -> Iterator[pa.RecordBatch]:
        """Yield the rows of `batches` that were not yielded from a replaced shard."""
        start, moved = self._file.seek(0, os.SEEK_END), self._moved_hashes
        for batch in batches:
            hashes = np.fromiter(map(hash, batch["key"].to_pylist()), np.int64) ^ shard.output_index
            self._file.write(hashes.tobytes())
            is_new = moved.searchsorted(hashes) == moved.searchsorted(hashes, side="right")
            if is_new.any():
                yield batch if is_new.all() else batch.filter(pa.array(is_new))
        self._byte_ranges[_get_shard_id(shard)] = range(start, self._file.tell())


def _get_shard_id(shard: ShardReader) -> tuple[int, str]:
    return shard.output_index, shard.metadata.sha256

"""Checksummed reads of one shard and its index.

Every byte is verified before it reaches Arrow, because a corrupt file can abort the process.
"""

import zlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate, compress, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from edgeboxes.errors import DamagedError
from edgeboxes.fs import Location, ObjectNotFoundError
from edgeboxes.store.index import Index
from edgeboxes.store.manifest import Settings, ShardMetadata
from edgeboxes.store.output import REQUEST_CONCURRENCY, Output
from edgeboxes.store.row_groups import BoxesAndScores, RowGroup, decode_row, describe_row_groups
from edgeboxes.utils.prefetch import prefetch_map

BATCH_SIZE = 256
# A range request costs about as much as downloading and decoding this many row groups.
_GROUPS_PER_REQUEST = 16
# Bounds the memory of the indexes that are read ahead.
_MAX_PREFETCHED_ROWS = 65_536


class ShardReader:
    def __init__(
        self, output: Location, output_index: int, settings: Settings, metadata: ShardMetadata
    ) -> None:
        self.output, self.output_index = output, output_index
        self.settings, self.metadata = settings, metadata

    def read_index(self, columns: list[str] | None = None) -> Index:
        data = self._read_file(self.metadata.index, self.metadata.index_sha256)
        return Index.from_parquet(data, columns)

    def iter_batches(self, batch_size: int, columns: list[str] | None) -> Iterator[pa.RecordBatch]:
        """The whole file is read first, so that an update cannot delete it between two batches."""
        data = self._read_file(self.metadata.path, self.metadata.sha256)
        file = pq.ParquetFile(pa.BufferReader(data), pre_buffer=False)
        return file.iter_batches(batch_size, columns=columns, use_threads=False)

    def read_row(self, group: RowGroup, index_in_group: int) -> BoxesAndScores:
        """Read one row's boxes and scores with one request."""
        try:
            data = self._location.read(group.start, group.end)
        except ObjectNotFoundError:
            raise self._make_damaged_error(self.metadata.path) from None
        if zlib.crc32(data) != group.crc32:
            raise self._make_damaged_error(self.metadata.path)
        return decode_row(data, group, index_in_group)

    def read_rows(self, index: Index, mask: NDArray[np.bool_]) -> Iterator[BoxesAndScores]:
        """Yield the boxes and scores of the rows in `mask`. `index` is this shard's."""
        if index.row_groups and mask.sum() * _GROUPS_PER_REQUEST <= len(index.row_groups):
            groups = np.array(index.row_groups, np.int64)
            for index_in_shard in np.flatnonzero(mask).tolist():
                yield self.read_row(*_locate_row(groups, index_in_shard))
            return
        offset = 0
        for batch in self.iter_batches(BATCH_SIZE, ["boxes", "scores"]):
            yield from compress(iter_boxes(batch), mask[offset : offset + len(batch)])
            offset += len(batch)

    def read_version_1_row(self, index_in_shard: int) -> BoxesAndScores:
        """Format version 1 records no row groups, so the first call reads the whole shard."""
        return self.read_row(*_locate_row(self._row_groups, index_in_shard))

    @cached_property
    def _location(self) -> Location:
        return self.output / self.metadata.path

    @cached_property
    def _row_groups(self) -> NDArray[np.int64]:
        data = self._read_file(self.metadata.path, self.metadata.sha256)
        return np.array(describe_row_groups(data), np.int64)

    def _read_file(self, path: str, sha256: str) -> bytes:
        if (data := Output(self.output).read_file(path, sha256)) is None:
            raise self._make_damaged_error(path)
        return data

    def _make_damaged_error(self, path: str) -> DamagedError:
        return DamagedError(
            f"{self.output} is corrupt: {path} is missing or does not match its checksum. "
            "Run `edgeboxes verify` on the output, then repeat its `edgeboxes run`"
        )


def read_indexes(shards: Sequence[ShardReader], columns: list[str] | None) -> Iterator[Index]:
    """Yield the index of each shard in order, reading a bounded number of rows ahead."""
    if all(shard.output.is_local for shard in shards):
        return (shard.read_index(columns) for shard in shards)
    return prefetch_map(
        lambda shard: shard.read_index(columns),
        shards,
        depth=REQUEST_CONCURRENCY,
        get_weight=lambda shard: shard.metadata.rows / _MAX_PREFETCHED_ROWS,
    )


def iter_boxes(batch: pa.RecordBatch) -> Iterator[BoxesAndScores]:
    """Yield read-only views of each row's boxes and scores, which are empty for a failed row."""
    # Slicing NumPy arrays is much faster than slicing Arrow arrays.
    boxes = batch["boxes"].flatten().flatten().to_numpy().reshape(-1, 4)
    scores = batch["scores"].flatten().to_numpy()
    box_counts = pc.list_value_length(batch["scores"]).fill_null(0).to_pylist()
    for start, end in pairwise(accumulate(box_counts, initial=0)):
        yield boxes[start:end], scores[start:end]


def _locate_row(groups: NDArray[np.int64], index_in_shard: int) -> tuple[RowGroup, int]:
    """Return a row's group and its offset there. Each row of `groups` is a `RowGroup`."""
    group_ends = groups[:, 0].cumsum()
    group_index = int(group_ends.searchsorted(index_in_shard, side="right"))
    group = RowGroup(*groups[group_index].tolist())
    return group, index_in_shard - int(group_ends[group_index]) + group.row_count

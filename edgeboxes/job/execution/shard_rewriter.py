"""Copies rows of existing shards into a new shard, without reading the source."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeboxes.job.spec import Job
from edgeboxes.store.index import SplitRecord
from edgeboxes.store.layout import INDEX, RETAINED
from edgeboxes.store.manifest import Settings, ShardMetadata, merge_library_versions
from edgeboxes.store.transaction import write_shard
from edgeboxes.store.writer import ShardWriter


class ShardSelection(NamedTuple):
    shard: ShardMetadata
    row_indexes: NDArray[np.int32] | None = None  # None selects all rows.
    new_keys: Mapping[int, str] | None = None  # By row index.

    @property
    def row_count(self) -> int:
        return self.shard.rows if self.row_indexes is None else len(self.row_indexes)


class RewriteTask(NamedTuple):
    inputs: Sequence[ShardSelection]
    settings: Settings
    generation: int
    base_version: str | None
    is_retained: bool = False  # Whether the result is a shard of retained rows.


class RewriteResult(NamedTuple):
    shard: ShardMetadata | None  # None if no input was readable.
    copied_indexes: list[str]  # The index paths of the readable inputs.


def rewrite_shards(job: Job, task: RewriteTask) -> RewriteResult:
    """Write one shard with the selected rows of the inputs. Corrupt inputs are skipped."""
    writer, copied_indexes, library_versions = ShardWriter(), [], []
    splits: list[SplitRecord] = []
    for selection in task.inputs:
        shard = job.output.read_shard(selection.shard.index)
        if shard is None and task.is_retained:
            shard = job.output.recover_shard(selection.shard)
        if shard is None:
            continue
        rows = shard.rows
        for row_index, key in (selection.new_keys or {}).items():
            rows[row_index] = rows[row_index]._replace(key=key)
        if selection.row_indexes is not None:
            rows = [rows[row_index] for row_index in selection.row_indexes]
        writer.extend(rows)
        if task.is_retained:  # Its splits only locate its rows when their container returns.
            entries = {row.entry for row in rows}
            splits += [s._replace(skipped={}) for s in shard.index.splits if s.name in entries]
        else:
            splits += shard.index.splits
        copied_indexes.append(selection.shard.index)
        library_versions.append(shard.index.library_versions)
    if not copied_indexes:
        return RewriteResult(None, [])
    encoded = writer.finish(
        task.generation,
        task.settings,
        splits,
        merge_library_versions(library_versions),
        index_directory=RETAINED if task.is_retained else INDEX,
    )
    write_shard(job.output, encoded, task.base_version)
    return RewriteResult(encoded.metadata, copied_indexes)

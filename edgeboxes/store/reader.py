"""`open_dataset`: reading finished outputs. Imports neither Ray, Numba nor OpenCV."""

import operator
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, islice
from os import PathLike
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from edgeboxes.errors import (
    AmbiguousKeyError,
    DamagedError,
    FailedImageError,
    NewerFormatError,
    ReplacedError,
    UnfinishedError,
    UnknownKeyError,
    UsageError,
)
from edgeboxes.fs import Location, LocationLike, ObjectError, StorageOptions, parse_location
from edgeboxes.options import parse_integer
from edgeboxes.store.box_filter import BoxFilter
from edgeboxes.store.key_index import IndexedRow, NameKind
from edgeboxes.store.manifest import Manifest
from edgeboxes.store.row_groups import BoxesAndScores
from edgeboxes.store.shard_reader import BATCH_SIZE, ShardReader, iter_boxes, read_indexes
from edgeboxes.store.snapshot import Provenance, Snapshot, read_snapshot
from edgeboxes.store.visited_rows import VisitedRows

__all__ = [
    "AmbiguousKeyError",
    "DamagedError",
    "Dataset",
    "FailedImageError",
    "ImageProposals",
    "NewerFormatError",
    "ReplacedError",
    "UnfinishedError",
    "UnknownKeyError",
    "open_dataset",
]

T = TypeVar("T")

# What reading a file that an update has deleted raises. Without s3:ListBucket, S3 reports a
# missing object as 403, which is an `ObjectError`.
_DELETED_FILE_ERRORS = (DamagedError, ObjectError)
_MAX_SPOOLED_BYTES = 8 << 20


class ImageProposals(NamedTuple):
    """One image's proposals, by descending score. The arrays are copies that the caller owns."""

    key: str
    boxes: NDArray[np.float32]  # (n, 4) x0, y0, x1, y1 in the width by height frame
    scores: NDArray[np.float32]
    width: int
    height: int
    image_id: str | None
    exif_orientation: int  # 1 when the file has no tag
    exif_applied: bool


def open_dataset(
    output: LocationLike | Iterable[LocationLike],
    *,
    max_boxes: int | None = None,
    score_threshold: float | None = None,
    endpoint: str | None = None,
    profile: str | None = None,
    anonymous: bool = False,
    requester_pays: bool = False,
) -> "Dataset":
    """Open a finished output, in a directory or under an `s3://` prefix, or several as one dataset.

    Each image keeps the boxes whose score is at least `score_threshold`, up to `max_boxes`. The
    other options override the standard AWS configuration.
    """
    options = StorageOptions(
        endpoint=endpoint, profile=profile, anonymous=anonymous, requester_pays=requester_pays
    )
    outputs = [parse_location(item, options) for item in to_output_list(output)]
    return Dataset(outputs, max_boxes, score_threshold=score_threshold)


def to_output_list(outputs: LocationLike | Iterable[LocationLike]) -> list[LocationLike]:
    if isinstance(outputs, str | PathLike | Location):
        return [outputs]
    if not (output_list := list(outputs)):
        raise UsageError("the list of outputs is empty")
    return output_list


class Dataset:
    """The proposals of one or more outputs. Safe to fork, to pickle and to share between threads.

    It reads the generations that it opened until an update deletes a file that it needs. It then
    switches to the current generations, or without `follow_updates` raises `ReplacedError`.
    `normalize_scores` divides an image's scores by the first where that exceeds 1, in outputs of
    0.2.0 and earlier.
    """

    def __init__(
        self,
        outputs: Sequence[Location],
        max_boxes: int | None = None,
        follow_updates: bool = True,
        score_threshold: float | None = None,
        normalize_scores: bool = False,
    ) -> None:
        self.outputs = list(dict.fromkeys(outputs))
        self._filter = BoxFilter.parse(max_boxes, score_threshold, normalize_scores)
        self._follow_updates = follow_updates
        self._snapshot = read_snapshot(self.outputs)

    def __reduce__(self) -> tuple[Any, ...]:
        max_boxes, *score_options = self._filter
        arguments = self.outputs, max_boxes, self._follow_updates, *score_options
        return Dataset, arguments, self._snapshot.provenances

    def __setstate__(self, provenances: list[Provenance]) -> None:
        """Unpickling reopens the outputs, which may have been overwritten since."""
        self._check_provenances(self._snapshot, provenances)

    def __repr__(self) -> str:
        return f"<edgeboxes dataset {self.name}: {len(self):,} images>"

    @property
    def name(self) -> str:
        return " + ".join(map(str, self.outputs))

    @property
    def max_boxes(self) -> int | None:
        return self._filter.max_boxes

    @property
    def score_threshold(self) -> float | None:
        return self._filter.score_threshold

    @property
    def manifests(self) -> list[Manifest]:
        """The manifest of each of `outputs`."""
        return self._snapshot.manifests

    @property
    def manifest(self) -> Manifest:
        """The manifest of the first output."""
        return self.manifests[0]

    def __len__(self) -> int:
        """The number of images, including failed ones."""
        return sum(manifest.totals.images for manifest in self.manifests)

    def __contains__(self, key: object) -> bool:
        if not isinstance(key, str):
            return False
        return self._retry_after_update(lambda snapshot: bool(_find_rows(snapshot, "key", key)))

    def keys(self) -> list[str]:
        """Return all keys, sorted."""
        return self._retry_after_update(lambda snapshot: sorted(snapshot.key_index.iter_keys()))

    def failures(self) -> dict[str, str]:
        """Return the error of each failed image, by key."""

        def read_failures(snapshot: Snapshot) -> dict[str, str]:
            tables = _iter_index(snapshot, ["key", "error"], failed_only=True)
            rows = (row for table in tables for row in table.to_pylist())
            return dict(sorted((row["key"], row["error"]) for row in rows))

        return self._retry_after_update(read_failures)

    def __getitem__(self, key: str) -> ImageProposals:
        return self.by_key(key)

    def by_key(self, key: str, max_boxes: int | None = None) -> ImageProposals:
        """Look up an image by its key, or a WebDataset sample by its `__key__`."""
        if not isinstance(key, str):
            raise TypeError(
                f"key must be a string, not {key!r}: use by_id() for an annotation's image id, "
                "or keys() to index by position"
            )
        return self._look_up_image("key", key, max_boxes)

    def by_id(self, image_id: int | str, max_boxes: int | None = None) -> ImageProposals:
        """Look up an image by its id in the COCO file or VOC split that was the run's source."""
        name = image_id if isinstance(image_id, str) else str(operator.index(image_id))
        return self._look_up_image("image_id", name, max_boxes)._replace(image_id=name)

    def __iter__(self) -> Iterator[ImageProposals]:
        """Yield each image that did not fail, in storage order."""
        for shard, batch in self._iter_batches(BATCH_SIZE, [*ImageProposals._fields, "error"]):
            rows = batch.drop_columns(["boxes", "scores"]).to_pylist()
            for row, arrays in zip(rows, self._filter_boxes(shard, batch), strict=True):
                if row["error"] is None:
                    yield _make_proposals(row, *arrays)

    def batches(self, batch_size: int = BATCH_SIZE) -> Iterator[pa.RecordBatch]:
        """Yield the stored columns of all rows, including failed ones, in storage order."""
        for shard, batch in self._iter_batches(batch_size, None):
            is_filtered = self._filter != BoxFilter()
            yield _replace_boxes(batch, self._filter_boxes(shard, batch)) if is_filtered else batch

    def iter_index(
        self, columns: list[str] | None = None, *, failed_only: bool = False
    ) -> Iterator[pa.Table]:
        """Yield `columns` of each shard's index, plus `output_index` and `row_index`.

        `row_index` is a position in storage order, so it is valid for one snapshot only. This
        method and `iter_rows` therefore raise `ReplacedError` rather than follow an update.
        """
        snapshot = self._snapshot
        with self._raise_if_updated(snapshot):
            yield from _iter_index(snapshot, columns, failed_only)

    def iter_rows(
        self, row_indexes: ArrayLike | None = None
    ) -> Iterator[tuple[dict[str, Any], ImageProposals | None]]:
        """Yield all rows, or each of `row_indexes` once, in storage order.

        A row is its columns in `iter_index`, and its proposals, or None if the image failed.
        """
        snapshot = self._snapshot
        selected = None if row_indexes is None else np.unique(np.asarray(row_indexes, np.int64))
        with self._raise_if_updated(snapshot):
            for shard, rows in _iter_row_ranges(snapshot):
                mask = np.full(len(rows), selected is None)
                if selected is not None:
                    first, last = selected.searchsorted([rows.start, rows.stop])
                    mask[selected[first:last] - rows.start] = True
                if mask.any():
                    yield from self._read_rows(shard, rows, mask)

    def _read_rows(
        self, shard: ShardReader, rows: range, mask: NDArray[np.bool_]
    ) -> Iterator[tuple[dict[str, Any], ImageProposals | None]]:
        index = shard.read_index()
        table = _add_row_indexes(index.rows, shard, rows).filter(mask)
        metadata = (row for batch in table.to_batches(BATCH_SIZE) for row in batch.to_pylist())
        for row, arrays in zip(metadata, shard.read_rows(index, mask), strict=True):
            filtered = self._filter.apply(*arrays, shard.settings)
            yield row, _make_proposals(row, *filtered) if row["error"] is None else None

    def _filter_boxes(self, shard: ShardReader, batch: pa.RecordBatch) -> Iterator[BoxesAndScores]:
        return (self._filter.apply(*arrays, shard.settings) for arrays in iter_boxes(batch))

    def _look_up_image(self, kind: NameKind, name: str, max_boxes: int | None) -> ImageProposals:
        box_filter = self._filter
        if max_boxes is not None:
            box_filter = box_filter._replace(max_boxes=parse_integer(max_boxes, "max_boxes"))

        def read_image(snapshot: Snapshot) -> ImageProposals:
            row = self._find_unique_row(snapshot, kind, name)
            if row.error is not None:
                raise FailedImageError(f"{row.key} has no proposals: {row.error}")
            shard = snapshot.shards[row.shard_index]
            if row.row_group:
                arrays = shard.read_row(row.row_group, row.index_in_group)
            else:
                arrays = shard.read_version_1_row(row.index_in_shard)
            return _make_proposals(row._asdict(), *box_filter.apply(*arrays, shard.settings))

        return self._retry_after_update(read_image)

    def _find_unique_row(self, snapshot: Snapshot, kind: NameKind, name: str) -> IndexedRow:
        rows = _find_rows(snapshot, kind, name)
        if not rows:
            example = snapshot.key_index.get_example_row(kind)
            hint = f"its {kind}s look like {getattr(example, kind)!r}" if example else "it has none"
            raise UnknownKeyError(f"{self.name} has no {kind} {name!r}: {hint}")
        if len(rows) > 1:
            first, second = (f"{r.key} in {snapshot.shards[r.shard_index].output}" for r in rows)
            raise AmbiguousKeyError(f"the {kind} {name!r} could be {first} or {second}")
        return rows[0]

    def _iter_batches(
        self, batch_size: int, columns: list[str] | None
    ) -> Iterator[tuple[ShardReader, pa.RecordBatch]]:
        """Yield each row once, even if an update moves it to another shard meanwhile."""
        with tempfile.SpooledTemporaryFile(_MAX_SPOOLED_BYTES) as file:
            visited = VisitedRows(file)
            while True:
                snapshot = self._snapshot
                try:
                    for shard in visited.select_unvisited_shards(snapshot.shards):
                        batches = shard.iter_batches(batch_size, columns)
                        yield from ((shard, batch) for batch in visited.visit_shard(shard, batches))
                    return
                except _DELETED_FILE_ERRORS as error:
                    self._follow_update(snapshot, error)

    def _retry_after_update(self, read: Callable[[Snapshot], T]) -> T:
        while True:
            snapshot = self._snapshot
            try:
                return read(snapshot)
            except _DELETED_FILE_ERRORS as error:
                self._follow_update(snapshot, error)

    @contextmanager
    def _raise_if_updated(self, snapshot: Snapshot) -> Iterator[None]:
        try:
            yield
        except _DELETED_FILE_ERRORS as error:
            self._read_updated_snapshot(snapshot, error)
            raise self._make_updated_error() from None

    def _follow_update(self, stale: Snapshot, error: Exception) -> None:
        current = self._read_updated_snapshot(stale, error)
        if not self._follow_updates:
            raise self._make_updated_error() from None
        self._check_provenances(current, stale.provenances)
        self._snapshot = current

    def _read_updated_snapshot(self, stale: Snapshot, error: Exception) -> Snapshot:
        """Return the current snapshot, or raise `error` if no update explains it."""
        current = read_snapshot(self.outputs)
        if current.has_same_shards(stale):
            raise error
        return current

    def _make_updated_error(self) -> ReplacedError:
        return ReplacedError(f"{self.name} was updated while it was being read: try again")

    def _check_provenances(self, snapshot: Snapshot, expected: list[Provenance]) -> None:
        for output, old, new in zip(self.outputs, expected, snapshot.provenances, strict=True):
            if not old.is_continued_by(new):
                changes = "; ".join(new.settings.diff_settings(old.settings))
                raise ReplacedError(f"{output} was overwritten while open: {changes}")


def _find_rows(snapshot: Snapshot, kind: NameKind, name: str) -> list[IndexedRow]:
    """Return up to two rows, which is enough to detect ambiguity."""
    rows = list(islice(snapshot.key_index.find_rows(kind, name), 2))
    return _find_rows(snapshot, "sample_key", name) if kind == "key" and not rows else rows


def _iter_row_ranges(snapshot: Snapshot) -> Iterator[tuple[ShardReader, range]]:
    stop = 0
    for shard in snapshot.shards:
        yield shard, range(stop, stop := stop + shard.metadata.rows)


def _iter_index(
    snapshot: Snapshot, columns: list[str] | None, failed_only: bool
) -> Iterator[pa.Table]:
    row_ranges = dict(_iter_row_ranges(snapshot))
    shards = [shard for shard in snapshot.shards if shard.metadata.failures or not failed_only]
    if failed_only and columns and "error" not in columns:
        columns = [*columns, "error"]
    for shard, index in zip(shards, read_indexes(shards, columns), strict=True):
        table = _add_row_indexes(index.rows, shard, row_ranges[shard])
        yield table.filter(table["error"].is_valid()) if failed_only else table


def _add_row_indexes(index: pa.Table, shard: ShardReader, rows: range) -> pa.Table:
    output_indexes = pa.array(np.full(len(rows), shard.output_index, np.int32))
    row_indexes = pa.array(np.arange(rows.start, rows.stop, dtype=np.int64))
    return index.append_column("output_index", output_indexes).append_column(
        "row_index", row_indexes
    )


def _replace_boxes(batch: pa.RecordBatch, rows: Iterable[BoxesAndScores]) -> pa.RecordBatch:
    boxes, scores = zip(*rows, strict=True)
    offsets = pa.array(accumulate(map(len, scores), initial=0), pa.int32())
    values = {
        "boxes": pa.FixedSizeListArray.from_arrays(np.concatenate(boxes).ravel(), 4),
        "scores": pa.array(np.concatenate(scores)),
    }
    for name in values:
        column = pa.ListArray.from_arrays(offsets, values[name], mask=batch[name].is_null())
        batch = batch.set_column(batch.schema.get_field_index(name), batch.field(name), column)
    return batch


def _make_proposals(
    row: dict[str, Any], boxes: NDArray[np.int32], scores: NDArray[np.float32]
) -> ImageProposals:
    return ImageProposals(
        row["key"],
        boxes.astype(np.float32),
        scores.copy(),
        row["width"],
        row["height"],
        row["image_id"],
        row["exif_orientation"] or 1,
        bool(row["exif_applied"]),
    )

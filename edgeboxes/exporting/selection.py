"""Selecting, ordering and validating the images of an export, before anything is written."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from edgeboxes.annotations import AnnotatedImage, Annotations, redact_name
from edgeboxes.errors import UsageError
from edgeboxes.exporting.base import Exporter
from edgeboxes.exporting.ids import get_stem
from edgeboxes.exporting.orientation import FrameError, get_loader_frame
from edgeboxes.exporting.records import ExportRecord, RecordTable, store_records
from edgeboxes.matching import match_images
from edgeboxes.utils.formatting import escape_control_characters

_MAX_LISTED_PROBLEMS = 20
_FAILED = "failed: "
_COLUMNS = [
    *("key", "image_id", "other_image_ids", "error", "box_count", "width", "height"),
    *("format", "exif_orientation", "exif_applied", "xmp_orientation"),
]


@dataclass
class _Problems:
    count: int = 0
    messages: list[str] = field(default_factory=list)
    hint: str = ""

    def add(self, message: str, hint: str = "") -> None:
        self.count += 1
        self.hint = hint or self.hint
        if self.count <= _MAX_LISTED_PROBLEMS:
            self.messages.append(escape_control_characters(message))

    def to_error(self, image_count: int) -> UsageError:
        lines = [f"nothing written: {self.count:,} of {image_count:,} images cannot be exported"]
        lines += self.messages
        if self.count > _MAX_LISTED_PROBLEMS:
            lines.append(f"and {self.count - _MAX_LISTED_PROBLEMS:,} more")
        return UsageError("\n  ".join(lines) + (f"\nHint: {self.hint}." if self.hint else ""))


def select_records(exporter: Exporter) -> tuple[RecordTable, int]:
    """The records in file order, and the number that match the annotations by file name only.

    Raises `UsageError`, listing the images that the trainer could not use.
    """
    if exporter.annotations:
        candidates, name_match_count = _match_annotations(exporter, exporter.annotations)
    else:
        candidates, name_match_count = _list_dataset(exporter), 0
    if not candidates:
        raise UsageError("nothing written: there are no images to export")

    problems = _Problems()
    records = store_records(_assign_ids(exporter, candidates, problems))
    for first, second in pairwise(store_records(records, lambda record: ascii(record.id))):
        if first.id == second.id and first.row_index != second.row_index:
            message = f"{first.key} and {second.key} would share the id {first.id!r}"
            problems.add(message, exporter.duplicate_id_hint)
    if not (records or problems.count):
        for key, reason in exporter.skipped.items():
            problems.add(f"{key} {reason}")
    if problems.count:
        raise problems.to_error(len(candidates))
    exporter.validate(records)
    return records, name_match_count


def _list_dataset(exporter: Exporter) -> RecordTable:
    """Every image: a dataset's in order of key, and a proposal file's in order of stem."""

    def iter_records() -> Iterator[ExportRecord]:
        for row in _iter_index_rows(exporter):
            yield (record := _make_record(exporter, row))
            if exporter.uses_source_ids:
                yield from (record._replace(source_id=i) for i in row["other_image_ids"] or ())

    if exporter.is_dataset:
        return store_records(iter_records(), lambda record: record.key)
    return store_records(iter_records(), lambda record: f"{get_stem(record.key)}\0{record.key}")


def _match_annotations(exporter: Exporter, annotations: Annotations) -> tuple[RecordTable, int]:
    matches = match_images(annotations, exporter.dataset)
    row_indexes = {index for index in matches.row_indexes if index is not None}
    rows = {row["row_index"]: row for row in _iter_index_rows(exporter, row_indexes)}

    def iter_records() -> Iterator[ExportRecord]:
        for position, image in enumerate(annotations.images):
            if (row_index := matches.row_indexes[position]) is not None:
                yield _make_record(exporter, rows[row_index], image)
            else:
                cause = f": {matches.conflicts[position]}" if position in matches.conflicts else ""
                yield ExportRecord(image.file_name, f"is missing from the output{cause}")

    return store_records(iter_records()), matches.by_name


def _iter_index_rows(
    exporter: Exporter, row_indexes: set[int] | None = None
) -> Iterator[dict[str, Any]]:
    dataset = exporter.dataset
    if exporter.min_boxes and dataset.score_threshold:
        # The index counts the boxes before the threshold is applied.
        for row, proposals in dataset.iter_rows(None if row_indexes is None else list(row_indexes)):
            yield row | {"box_count": len(proposals.boxes) if proposals else 0}
        return
    for table in dataset.iter_index(_COLUMNS):
        rows = table.to_pylist()
        yield from (row for row in rows if row_indexes is None or row["row_index"] in row_indexes)


def _make_record(
    exporter: Exporter, row: dict[str, Any], annotated: AnnotatedImage | None = None
) -> ExportRecord:
    key = row["key"]
    # Releases before 0.3.0 stored a URL without a scheme with its credentials and query.
    # Under any other image root, such a row has failed.
    source = exporter.dataset.manifests[row["output_index"]].settings.source
    if row["error"] or source.get("image_root", "").startswith(("http://", "https://")):
        key = redact_name(key)
    box_count = row["box_count"] or 0
    box_count = min(box_count, exporter.dataset.max_boxes or box_count)
    problem, frame = None, (1, 0, 0)
    if row["error"] is not None:
        problem = _FAILED + row["error"].replace(row["key"], key)
    elif box_count < exporter.min_boxes:
        problem = f"has too few boxes: {box_count}"
        if threshold := exporter.dataset.score_threshold:
            problem += f" at --score-threshold {threshold:g}"
        problem += f", where {exporter.format} needs {exporter.min_boxes}"
    else:
        try:
            frame = get_loader_frame(exporter.loader, row, annotated.size if annotated else None)
        except FrameError as error:
            problem = str(error)
    file_name = annotated.file_name if annotated else key
    location = key, row["row_index"], row["output_index"]
    return ExportRecord(file_name, problem, *location, row["image_id"], box_count, *frame)


def _assign_ids(
    exporter: Exporter, candidates: RecordTable, problems: _Problems
) -> Iterable[ExportRecord]:
    """The exportable candidates. The others go to `exporter.skipped` or to `problems`."""
    previous, position, exported = ExportRecord(""), 0, set()
    for record, image_id in zip(candidates, exporter.get_ids(candidates), strict=True):
        if exporter.annotations:
            if record.problem:
                problems.add(f"{record.key or record.file_name} {record.problem}")
                continue
            # A file that is annotated under two ids has one entry in a format that uses its name.
            if (record.row_index, image_id) in exported and not exporter.is_positional:
                continue
            exported.add((record.row_index, image_id))
        elif record.problem:
            if exporter.partial or (exporter.is_dataset and record.problem.startswith(_FAILED)):
                exporter.skipped[record.key] = record.problem
            else:
                problems.add(f"{record.key} {record.problem}", "pass --partial to omit them")
            continue
        elif record.key == previous.key and record.row_index != previous.row_index:
            problems.add(f"{record.key} is the key of several images")
            continue
        yield record._replace(id=image_id, position=position)
        previous, position = record, position + 1

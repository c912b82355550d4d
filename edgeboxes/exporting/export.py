"""`edgeboxes.export`: validate the request, select the images, and write them atomically."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from edgeboxes.errors import UsageError
from edgeboxes.exporting.base import ExportedImage, Exporter
from edgeboxes.exporting.destination import validate_destination
from edgeboxes.exporting.formats import load_exporter_class
from edgeboxes.exporting.records import ImageId, RecordTable, store_records
from edgeboxes.exporting.selection import select_records
from edgeboxes.exporting.staging import stage_export
from edgeboxes.fs import LocationLike, StorageOptions, parse_location
from edgeboxes.image.orientation import transform_boxes
from edgeboxes.matching import read_optional_annotations
from edgeboxes.options import check_known_keywords, parse_boolean
from edgeboxes.store.reader import Dataset, to_output_list
from edgeboxes.utils.formatting import Report, escape_control_characters, format_count

_STORAGE_ROLES = ("output", "source", "destination")


@dataclass(frozen=True)
class ExportSummary(Report):
    file: Path | str  # A URI, unless the destination is local.
    images: int
    boxes: int
    first_id: ImageId
    matched_by_name: int  # Annotated images whose match no directory and no id confirms.
    empty: list[str]  # The keys of the images that have no boxes.
    left_out: dict[str, str]  # The reason for each omitted key.


def export(
    output: LocationLike | Iterable[LocationLike],
    file: LocationLike,
    format: str,
    *,
    annotations: LocationLike | None = None,
    split: str | None = None,
    max_boxes: int | None = None,
    score_threshold: float | None = None,
    image_folder: str | None = None,
    partial: bool = False,
    **storage_keywords: Any,
) -> ExportSummary:
    """Write a finished output, or a list of outputs as one dataset, in a trainer's `format`.

    `file` is a local path or an `s3://` URI, and a directory for the formats that write several
    files. `annotations`, a COCO JSON file or a VOC directory with its `split`, determines the
    images, their ids and their order. Without it, `partial` allows an export that lacks some of
    the source's images. `score_threshold` and `max_boxes` filter each image's boxes.

    Raises `UsageError`, and writes nothing, if the trainer could not use the result.
    """
    exporter_class = load_exporter_class(format)
    if image_folder and not exporter_class.uses_image_folder:
        raise UsageError(f"--image-folder does not apply to --format {format}")
    if parse_boolean(partial, "partial") and annotations:
        raise UsageError("--partial cannot be combined with --annotations, which lists the images")
    output_options, source_options, destination_options = _parse_storage_options(storage_keywords)
    dataset = Dataset(
        [parse_location(location, output_options) for location in to_output_list(output)],
        max_boxes,
        score_threshold=score_threshold,
        normalize_scores=True,
        follow_updates=False,
    )
    annotations_location = annotations and parse_location(annotations, source_options)
    exporter = exporter_class(
        format=format,
        dataset=dataset,
        destination=parse_location(file, destination_options),
        annotations=read_optional_annotations(
            annotations_location, split, [dataset], objects=False
        ),
        image_folder=image_folder,
        partial=partial,
        source_options=source_options,
    )
    validate_destination(exporter)
    for location, manifest in zip(dataset.outputs, dataset.manifests, strict=True):
        if manifest.limited and not (annotations or partial):
            raise UsageError(
                f"nothing written: {location} was run with --limit, and contains only part of its "
                "source. Run it again without --limit, or pass --partial to export that part"
            )

    records, name_match_count = select_records(exporter)
    with stage_export(exporter.destination) as path:
        exporter.write(path, records, _iter_images(exporter, records))
    return _make_summary(exporter, next(iter(records)).id, name_match_count)


def _parse_storage_options(keywords: dict[str, Any]) -> list[StorageOptions]:
    """The options for each of `_STORAGE_ROLES`. The destination's default to the output's."""
    known = [name for role in _STORAGE_ROLES for name in StorageOptions.get_keywords(f"{role}_")]
    check_known_keywords(keywords, known)
    if not any(StorageOptions.select_keywords(keywords, "destination_").values()):
        inherited = StorageOptions.select_keywords(keywords, "output_")
        inherited.pop("anonymous", None)  # A public output does not make the destination public.
        keywords = keywords | {f"destination_{name}": value for name, value in inherited.items()}
    return [StorageOptions.from_keywords(role, keywords) for role in _STORAGE_ROLES]


def _iter_images(exporter: Exporter, records: RecordTable) -> Iterator[ExportedImage]:
    """Join `records` with their boxes, in storage order, and count them in `exporter.totals`."""
    row_indexes = [record.row_index for record in records] if exporter.annotations else None
    rows = exporter.dataset.iter_rows(row_indexes)
    row, proposals = next(rows)
    totals = exporter.totals
    for record in store_records(records, lambda record: record.row_index):
        while row["row_index"] < record.row_index:
            row, proposals = next(rows)
        assert proposals
        totals.image_count += 1
        totals.box_count += len(proposals.boxes)
        if not len(proposals.boxes):
            totals.empty_keys.append(record.key)
        yield ExportedImage(record, transform_boxes(proposals, record.orientation), row)


def _describe_missing_partitions(dataset: Dataset) -> Iterator[str]:
    sources = (manifest.settings.source for manifest in dataset.manifests)
    partitions = {(s["uri"], *s["partition"].split("/")) for s in sources if "partition" in s}
    for (uri, total), count in Counter((uri, total) for uri, _, total in partitions).items():
        if count < int(total):
            yield f"The outputs are only {count} of the {total} partitions of {uri}."


def _make_summary(exporter: Exporter, first_id: ImageId, name_match_count: int) -> ExportSummary:
    destination, skipped, totals = exporter.destination, exporter.skipped, exporter.totals
    file = Path(destination.path).resolve() if destination.is_local else destination.uri
    image_count, box_count, empty_keys = totals.image_count, totals.box_count, totals.empty_keys
    counts = f"{format_count(image_count, 'image')}, {format_count(box_count, 'box')}"
    lines = [f"Wrote {file}: {counts}."]
    if exporter.annotations:
        lines.append(f"Ids and order are the annotations'; the first id is {first_id!r}.")
    elif not exporter.is_dataset:
        lines.append(
            "Without --annotations, ids are from file stems in sorted order; the first is "
            f"{first_id!r}. Pass the trainer's annotations if its ids or order differ."
        )
    if name_match_count:
        lines.append(f"Images matched by file name alone: {name_match_count:,}.")
    lines += [*exporter.notes, *_describe_missing_partitions(exporter.dataset)]
    if empty_keys:
        lines.append(f"Images with no boxes: {len(empty_keys):,}, such as {empty_keys[0]}.")
    for key, reason in islice(skipped.items(), 1):
        lines.append(f"Images left out: {len(skipped):,}, such as {key}, which {reason}")
    lines = list(map(escape_control_characters, lines))
    return ExportSummary(
        lines, file, image_count, box_count, first_id, name_match_count, empty_keys, skipped
    )

"""The results of an evaluation, as a JSON document and as a table."""

import math
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

from edgeboxes.evaluation.precision import Precision
from edgeboxes.evaluation.recall import AREA_RANGES, IOU_THRESHOLDS, Recall
from edgeboxes.matching import Matches
from edgeboxes.utils.formatting import format_count

PAPER_IOU = 0.7
# The mean boxes per image at which the report gives a score threshold.
_OPERATING_POINTS = (1, 3, 10)
PROTOCOL = (
    "Classes are ignored, and difficult objects and crowds are excluded. The objects of a failed "
    "image count as missed. Recall and AR count an object when any of its image's first N boxes "
    "reaches the IoU with it, so one box can recall several objects. Precision, AP and the recall "
    "at a score threshold match boxes to objects one to one, as COCO does. AR and AP are averaged "
    "over IoU 0.50, 0.55 ... 0.95. First is the fraction of images with objects whose first box "
    "has IoU 0.5 with one. Small objects have an area under 32x32 pixels, and large ones 96x96 or "
    "more."
)


class DatasetResult(NamedTuple):
    name: str
    matches: Matches
    recall: Recall
    precision: Precision
    mean_box_count: float
    max_box_count: int
    # Images whose objects all count as missed.
    failed_keys: list[str]
    other_size_keys: list[str]


class Evaluation(NamedTuple):
    results: list[DatasetResult]
    max_boxes: int  # Applies to each metric that names no other box count.
    score_threshold: float | None
    annotated_image_count: int
    evaluated_image_count: int
    inverted_box_count: int
    invalid_box_count: int


def build_report(evaluation: Evaluation) -> dict[str, Any]:
    recall = evaluation.results[0].recall
    return {
        "protocol": PROTOCOL,
        "max_boxes": evaluation.max_boxes,
        "score_threshold": evaluation.score_threshold,
        "annotated_images": evaluation.annotated_image_count,
        "evaluated_images": evaluation.evaluated_image_count,
        "objects": len(recall),
        "mended_boxes": evaluation.inverted_box_count,
        "left_out_boxes": evaluation.invalid_box_count,
        "objects_by_size": {size: len(recall.select_size(size)) for size in AREA_RANGES},
        "outputs": [
            _replace_nan(_compute_metrics(result, evaluation.max_boxes))
            for result in evaluation.results
        ],
    }


def _compute_metrics(result: DatasetResult, max_boxes: int) -> dict[str, Any]:
    recall, precision = result.recall, result.precision
    average_precisions = {
        f"{iou:.2f}": precision.get_average_precision(iou) for iou in IOU_THRESHOLDS
    }
    return {
        "name": result.name,
        "matched_by_path": result.matches.by_path,
        "matched_by_name": result.matches.by_name,
        "contradicted": list(result.matches.conflicts.values()),
        "failed": result.failed_keys,
        "other_size": result.other_size_keys,
        "boxes_per_image": result.mean_box_count,
        "first": recall.get_first_box_precision(),
        "recall": {f"{iou:.2f}": recall.get_recall(iou, max_boxes) for iou in IOU_THRESHOLDS},
        "average_recall": {
            str(count): recall.get_average_recall(count)
            for count in sorted({10, 100, 1000, max_boxes})
        },
        "average_recall_by_size": {
            size: recall.select_size(size).get_average_recall(max_boxes) for size in AREA_RANGES
        },
        "boxes_needed": {
            str(percent): recall.get_required_box_count(percent / 100, PAPER_IOU)
            for percent in (25, 50, 75)
        },
        "area_under_curve": recall.get_area_under_curve(PAPER_IOU, max_boxes),
        "precision": {f"{iou:.2f}": precision.get_precision(iou) for iou in IOU_THRESHOLDS},
        "average_precision": {
            "mean": sum(average_precisions.values()) / len(average_precisions),
            **average_precisions,
        },
        "operating_points": {
            str(count): _compute_operating_point(precision, count) for count in _OPERATING_POINTS
        },
    }


def _compute_operating_point(precision: Precision, boxes_per_image: int) -> dict[str, float]:
    """Return the metrics at IoU 0.5 of the one threshold that keeps that mean box count."""
    threshold = precision.get_score_threshold(boxes_per_image)
    if math.isnan(threshold):
        return dict.fromkeys(["score_threshold", "precision", "recall"], math.nan)
    return {
        "score_threshold": threshold,
        "precision": precision.get_precision(0.5, threshold),
        "recall": precision.get_recall(0.5, threshold),
    }


def _replace_nan(value: Any) -> Any:
    """JSON has no NaN, so an undefined metric is null."""
    if isinstance(value, dict):
        return {name: _replace_nan(item) for name, item in value.items()}
    return None if isinstance(value, float) and math.isnan(value) else value


def format_table(report: dict[str, Any]) -> str:
    outputs, max_boxes = report["outputs"], report["max_boxes"]
    rows = [["", *(output["name"] for output in outputs)]]

    def add_row(label: str, *path: str, spec: str = ".3f") -> None:
        values = outputs
        for name in path:
            values = [value[name] for value in values]
        rows.append([label, *("-" if value is None else format(value, spec) for value in values)])

    def add_section(field: str, get_label: Callable[[str], str], spec: str = ".3f") -> None:
        rows.append([])
        for name in outputs[0][field]:
            if field != "average_recall" or int(name) <= max_boxes:
                add_row(get_label(name), field, name, spec=spec)

    sizes = {
        size: format_count(n, f"{size} object") for size, n in report["objects_by_size"].items()
    }
    add_row("Images matched by path", "matched_by_path", spec=",")
    add_row("Images matched by file name alone", "matched_by_name", spec=",")
    rows.append(["Failed images", *(f"{len(output['failed']):,}" for output in outputs)])
    add_row("Boxes per image", "boxes_per_image", spec=",.1f")
    rows.append([])
    add_row("First: the best box is an object", "first")
    add_section("recall", lambda iou: f"Recall at IoU {iou}, {max_boxes:,} boxes")
    add_section("average_recall", lambda count: f"AR, {int(count):,} boxes")
    add_section("average_recall_by_size", lambda size: f"AR, {max_boxes:,} boxes, {sizes[size]}")
    add_section("boxes_needed", lambda p: f"Boxes for {p}% recall at IoU {PAPER_IOU}", spec=",")
    add_row(f"Area under recall, log 1 to {max_boxes:,}", "area_under_curve")
    rows.append([])
    add_row(f"AP, {max_boxes:,} boxes", "average_precision", "mean")
    for iou in ("0.50", "0.75"):
        add_row(f"AP at IoU {iou}", "average_precision", iou)
    add_row(f"Precision at IoU 0.50, {max_boxes:,} boxes", "precision", "0.50")
    for count in outputs[0]["operating_points"]:
        rows.append([])
        label = f"Score threshold for a mean of {format_count(int(count), 'box')} per image"
        add_row(label, "operating_points", count, "score_threshold")
        add_row("  Precision at IoU 0.50", "operating_points", count, "precision")
        add_row("  Recall at IoU 0.50", "operating_points", count, "recall")

    widths = [max(map(len, column)) for column in zip(*filter(None, rows), strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) if row else ""
        for row in rows
    ]
    return "\n".join([*_format_header(report), "", *lines, "", textwrap.fill(PROTOCOL, 100)])


def _format_header(report: dict[str, Any]) -> list[str]:
    evaluated_count, annotated_count = report["evaluated_images"], report["annotated_images"]
    lines = [
        f"{evaluated_count:,} of {annotated_count:,} annotated images matched, "
        f"with {report['objects']:,} objects."
    ]
    if evaluated_count < annotated_count:
        lines.append(
            f"The other {annotated_count - evaluated_count:,} are absent from an output or have no "
            "labels, and are excluded."
        )
    if threshold := report["score_threshold"]:
        lines.append(f"Only boxes with a score of at least {threshold} are counted.")
    if box_count := report["mended_boxes"]:
        lines.append(f"Inverted corners, corrected: {format_count(box_count, 'annotated box')}.")
    if box_count := report["left_out_boxes"]:
        lines.append(f"Invalid and excluded: {format_count(box_count, 'annotated box')}.")
    for output in report["outputs"]:
        if conflicts := output["contradicted"]:
            lines.append(
                f"{output['name']}: unmatched despite an equal file name: "
                f"{format_count(len(conflicts), 'image')}. For example, {conflicts[0]}."
            )
        if keys := output["other_size"]:
            lines.append(
                f"{output['name']}: the annotations give a different size for {len(keys):,} of its "
                f"images, such as {keys[0]}. Their objects count as missed."
            )
    return lines

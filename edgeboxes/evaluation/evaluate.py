"""`edgeboxes.evaluate`: metrics of one or more datasets, on the annotated images they share."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from edgeboxes.annotations import Annotations, Objects
from edgeboxes.errors import UsageError
from edgeboxes.evaluation.precision import BoxMatches, Precision, match_boxes
from edgeboxes.evaluation.recall import compute_recall
from edgeboxes.evaluation.report import DatasetResult, Evaluation, build_report
from edgeboxes.fs import Location, LocationLike
from edgeboxes.image.orientation import transform_to_annotated_size
from edgeboxes.matching import Matches, check_any_match, match_images, read_optional_annotations
from edgeboxes.options import parse_integer
from edgeboxes.store.manifest import Settings
from edgeboxes.store.output import Output, parse_output_location
from edgeboxes.store.reader import Dataset, to_output_list


def evaluate(
    outputs: LocationLike | Iterable[LocationLike],
    annotations: LocationLike,
    *,
    split: str | None = None,
    max_boxes: int | None = None,
    score_threshold: float | None = None,
    plot: str | PathLike[str] | None = None,
    **storage_keywords: Any,
) -> dict[str, Any]:
    """Compute recall, precision and AP against a COCO JSON file or a VOC directory's `split`.

    Partitions of one source, and outputs with no annotated image in common, are read as one
    dataset. Other outputs are compared side by side. Each image contributes the boxes that reach
    `score_threshold`, up to `max_boxes`. `plot` names a PNG, SVG or PDF to write.

    Returns what `edgeboxes evaluate --json` prints.
    """

    def open_outputs(locations: Sequence[Location]) -> Dataset:
        return Dataset(
            locations, follow_updates=False, score_threshold=score_threshold, normalize_scores=True
        )

    if max_boxes is not None:
        max_boxes = parse_integer(max_boxes, "max_boxes")
    locations = [parse_output_location(item, storage_keywords) for item in to_output_list(outputs)]
    datasets = [open_outputs(group) for group in _group_partitions(locations)]
    labels = read_optional_annotations(annotations, split, datasets)
    if labels is None or all(image.objects is None for image in labels.images):
        raise UsageError("the annotations contain no labelled image")
    matched_datasets = _match_datasets(datasets, labels, open_outputs)
    evaluation = _evaluate_datasets(matched_datasets, labels, max_boxes)
    if plot is not None:
        from edgeboxes.evaluation.plot import write_plot

        write_plot(evaluation, Path(plot))
    return build_report(evaluation)


def _group_partitions(outputs: list[Location]) -> list[list[Location]]:
    """Group the partitions that have the same source and settings. Other outputs stay alone."""
    if len(outputs) == 1:
        return [outputs]
    groups: list[tuple[Settings | None, dict[str, Location]]] = []
    for output in outputs:
        settings = Output(output).read_manifest().settings
        partition, _, partition_count = settings.source.get("partition", "").partition("/")
        shared = replace(settings, source=settings.source | {"partition": partition_count})
        for group_settings, members in groups:
            if group_settings == shared and partition not in members:
                members[partition] = output
                break
        else:
            groups.append((shared if partition else None, {partition: output}))
    return [list(members.values()) for _, members in groups]


def _match_datasets(
    datasets: list[Dataset],
    annotations: Annotations,
    open_outputs: Callable[[Sequence[Location]], Dataset],
) -> list[tuple[Dataset, Matches]]:
    """Match each dataset, or their union if they have no annotated image in common."""
    results = [(dataset, match_images(annotations, dataset)) for dataset in datasets]
    keys_by_image = zip(*(matches.keys for _, matches in results), strict=True)
    if len(datasets) > 1 and all(sum(map(bool, keys)) <= 1 for keys in keys_by_image):
        union = open_outputs([output for dataset in datasets for output in dataset.outputs])
        results = [(union, match_images(annotations, union))]
    for dataset, matches in results:
        check_any_match(matches, annotations, dataset)
    return results


def _evaluate_datasets(
    datasets: list[tuple[Dataset, Matches]], annotations: Annotations, max_boxes: int | None
) -> Evaluation:
    objects = {
        image_index: image.objects
        for image_index, image in enumerate(annotations.images)
        if image.objects is not None and all(matches.keys[image_index] for _, matches in datasets)
    }
    if not objects:
        raise UsageError("no labelled image is in every output")
    if all(image_objects.ignored.all() for image_objects in objects.values()):
        raise UsageError("the matched images have no objects, other than difficult ones and crowds")
    names = _get_short_names([dataset for dataset, _ in datasets])
    results = [
        _evaluate_dataset(name, dataset, matches, annotations, objects, max_boxes)
        for name, (dataset, matches) in zip(names, datasets, strict=True)
    ]
    invalid_box_count = sum(image.invalid_box_count for image in objects.values())
    return Evaluation(
        results,
        max_boxes=max_boxes or max(1, *(result.max_box_count for result in results)),
        score_threshold=datasets[0][0].score_threshold,
        annotated_image_count=len(annotations.images),
        evaluated_image_count=len(objects),
        inverted_box_count=sum(image.inverted_box_count for image in objects.values()),
        invalid_box_count=invalid_box_count + annotations.orphan_annotation_count,
    )


def _evaluate_dataset(
    name: str,
    dataset: Dataset,
    matches: Matches,
    annotations: Annotations,
    objects: dict[int, Objects],
    max_boxes: int | None,
) -> DatasetResult:
    """`objects` holds the images to evaluate, by their index in `annotations`."""
    images_by_row = defaultdict(list)
    for image_index in objects:
        images_by_row[matches.row_indexes[image_index]].append(image_index)
    box_counts, failed_keys, other_size_keys = [], [], []
    box_matches: dict[int, BoxMatches] = {}

    def match_each_image() -> Iterator[tuple[np.ndarray, Objects]]:
        """Fill the lists above in the one pass that yields the input of `compute_recall`."""
        for row, proposals in dataset.iter_rows(np.array(list(images_by_row))):
            if proposals is None:
                failed_keys.append(row["key"])
            for image_index in images_by_row[row["row_index"]]:
                boxes, scores = np.empty((0, 4), np.float32), np.empty(0, np.float32)
                if proposals is not None:
                    box_counts.append(len(proposals.boxes))
                    size = annotations.images[image_index].size
                    if transformed := transform_to_annotated_size(proposals, size):
                        boxes, scores = transformed.boxes, transformed.scores
                    else:
                        other_size_keys.append(row["key"])
                box_matches[image_index] = match_boxes(
                    boxes[:max_boxes],
                    scores[:max_boxes],
                    objects[image_index],
                    crowds=annotations.kind == "coco",
                )
                yield boxes, objects[image_index]

    recall = compute_recall(match_each_image())
    # As in pycocotools, equal scores rank by image id. AP is then independent of the shard layout.
    image_ids = {index: annotations.images[index].id for index in objects}
    order = sorted(objects, key=lambda index: (isinstance(image_ids[index], str), image_ids[index]))
    return DatasetResult(
        name,
        matches,
        recall,
        Precision.from_matches([box_matches.pop(index) for index in order]),
        mean_box_count=sum(box_counts) / len(objects),
        max_box_count=max(box_counts, default=0),
        failed_keys=sorted(failed_keys),
        other_size_keys=sorted(other_size_keys),
    )


def _get_short_names(datasets: list[Dataset]) -> list[str]:
    """Name outputs by their last path component, if those are distinct."""
    name_counts = Counter(output.name for dataset in datasets for output in dataset.outputs)
    use_uris = "" in name_counts or max(name_counts.values()) > 1
    short_names = []
    for dataset in datasets:
        names = [output.uri if use_uris else output.name for output in dataset.outputs]
        if len(names) > 3:
            names[1:] = [f"{len(names) - 1} more"]
        short_names.append(" + ".join(names))
    return short_names

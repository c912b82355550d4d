"""Timing several methods on the same annotated images, on one core."""

import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import cv2

import edgeboxes
from edgeboxes.annotations import Objects, read_annotations
from edgeboxes.evaluation.recall import Recall, compute_recall

Method = Callable[[Any], Any]  # From an input to its boxes.
Labelled = list[tuple[Any, Objects]]

BATCH_SIZE = 20  # Methods alternate by batch, so that drift in the machine's speed affects all.


class Result(NamedTuple):
    batch_milliseconds: list[float]  # CPU time per image, in each batch
    recall: Recall

    @property
    def milliseconds(self) -> float:
        return statistics.median(self.batch_milliseconds)


def read_voc_check(data: Path) -> Labelled:
    return _read_labelled(data / "voc2007", "check", data / "voc2007" / "JPEGImages")


def read_coco(data: Path) -> Labelled:
    return _read_labelled(data / "coco" / "instances.json", None, data / "coco" / "train2017")


def _read_labelled(annotations: Path, split: str | None, directory: Path) -> Labelled:
    images = read_annotations(annotations, split).images
    return [(directory / image.file_name, image.objects) for image in images if image.objects]


def make_method(**settings: Any) -> Method:
    return lambda image: edgeboxes.propose(image, **settings).boxes


def compare_methods(methods: Mapping[str, Method], images: Labelled) -> dict[str, Result]:
    cv2.setNumThreads(1)
    times: dict[str, list[float]] = {name: [] for name in methods}
    proposals: dict[str, Labelled] = {name: [] for name in methods}
    for method in methods.values():
        method(images[0][0])
    for start in range(0, len(images), BATCH_SIZE):
        batch = images[start : start + BATCH_SIZE]
        for name, method in methods.items():
            start_time = time.process_time()
            proposals[name] += [(method(image), objects) for image, objects in batch]
            times[name].append(1000 * (time.process_time() - start_time) / len(batch))
    return {name: Result(times[name], compute_recall(proposals[name])) for name in methods}


def compute_metrics(result: Result, reference: Result) -> dict[str, float]:
    pairs = zip(reference.batch_milliseconds, result.batch_milliseconds, strict=True)
    recall = result.recall
    return {
        "speed": statistics.median(baseline / own for baseline, own in pairs),
        **{f"R@{iou}": recall.get_recall(iou) for iou in (0.5, 0.7, 0.9)},
        "AR": recall.get_average_recall(),
        "AR100": recall.get_average_recall(100),
        "AR10": recall.get_average_recall(10),
        "R10@0.5": recall.get_recall(0.5, 10),
        "First": recall.get_first_box_precision(),
    }


def print_table(title: str, results: Mapping[str, Result]) -> dict[str, dict[str, float]]:
    """Print and return each method's metrics. Speeds are relative to the first method's."""
    reference = next(iter(results.values()))
    table = {name: compute_metrics(result, reference) for name, result in results.items()}
    header = "".join(f"{name:>8}" for name in compute_metrics(reference, reference))
    print(f"\n{title:<32}      ms{header}")
    for name, row in table.items():
        speed, *fractions = row.values()
        times = f"{results[name].milliseconds:8.2f}{speed:7.1f}×"
        print(f"{name:<32}{times}" + "".join(f"{each:8.3f}" for each in fractions), flush=True)
    return table

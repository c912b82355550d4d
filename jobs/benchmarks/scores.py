"""Whether scores are probabilities that compare across images, and whether parts are suppressed."""

import statistics
from itertools import pairwise
from pathlib import Path

import numpy as np

import edgeboxes
from edgeboxes.evaluation.precision import compute_precision
from edgeboxes.evaluation.recall import compute_iou_matrix
from jobs.benchmarks.figures import report_figure
from jobs.benchmarks.race import read_voc_check

SCORE_BINS = (0, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.001)
CONTAINED_FRACTION = 0.8  # A box with this much of its area in another is inside it.


def run(data: Path) -> None:
    images = read_voc_check(data)
    for preset in ("default", "fast", "objects"):
        rows = [(*edgeboxes.propose(path, preset=preset), objects) for path, objects in images]
        scores = np.concatenate([scores for _, scores, _ in rows])
        is_object = np.concatenate(
            [compute_iou_matrix(boxes, each.boxes).max(1) >= 0.5 for boxes, _, each in rows]
        )
        print(f"\n{preset}: score range, boxes, mean score, fraction with IoU 0.5")
        for low, high in pairwise(SCORE_BINS):
            if count := (in_bin := (low <= scores) & (scores < high)).sum():
                means = f"{scores[in_bin].mean():8.3f}{is_object[in_bin].mean():8.3f}"
                print(f"{low:.2f} to {high:.2f}{count:10,}{means}")
        precision = compute_precision(rows)
        report_figure(f"{preset}: AP50", f"{precision.get_average_precision(0.5):.3f}")

    threshold = precision.get_score_threshold(1)
    value = precision.get_precision(0.5, threshold)
    name = f"objects: precision at one box an image (score {threshold:.2f})"
    report_figure(name, f"{value:.3f}", "≥ 0.62", value >= 0.62)
    fraction = statistics.fmean(is_part(row[0], rank) for row in rows for rank in range(1, 5))
    report_figure(
        "objects: boxes 2 to 5 inside a better box", f"{fraction:.0%}", "≤ 40%", fraction <= 0.4
    )


def is_part(boxes: np.ndarray, rank: int) -> bool:
    box, better = boxes[rank], boxes[:rank]
    overlap = np.minimum(better[:, 2:], box[2:]) - np.maximum(better[:, :2], box[:2])
    return bool(overlap.clip(0).prod(1).max() >= CONTAINED_FRACTION * (box[2:] - box[:2]).prod())

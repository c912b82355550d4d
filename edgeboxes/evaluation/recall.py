"""Recall metrics on arrays of boxes.

An object is recalled when any proposal reaches the IoU threshold with it, so one proposal can
recall several objects. Every metric derives from one number per object and threshold: the rank of
the first proposal that recalls it.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgeboxes.annotations import Objects

# Computed by division, not by accumulation, so that an IoU of exactly 7/10 equals its threshold.
IOU_THRESHOLDS = tuple(percent / 100 for percent in range(50, 100, 5))

# COCO's object sizes, as half-open intervals of area in pixels.
AREA_RANGES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}


def compute_iou_matrix(
    first: ArrayLike, second: ArrayLike, is_crowd: ArrayLike = False
) -> NDArray[np.float64]:
    """Return the (n, m) IoU of n boxes with m boxes, all `x0, y0, x1, y1`.

    Where `is_crowd` marks a box of `second`, the denominator is the area of the box of `first`, as
    in COCO.
    """
    a = np.asarray(first, np.float64).reshape(-1, 4).T[:, :, None]
    b = np.asarray(second, np.float64).reshape(-1, 4).T[:, None, :]
    width = (np.minimum(a[2], b[2]) - np.maximum(a[0], b[0])).clip(0)
    height = (np.minimum(a[3], b[3]) - np.maximum(a[1], b[1])).clip(0)
    intersection = width * height
    area_a, area_b = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    union = np.where(is_crowd, area_a, area_a + area_b - intersection)
    return np.divide(intersection, union, out=np.zeros_like(intersection), where=union > 0)


def compute_first_hit_ranks(proposals: ArrayLike, objects: ArrayLike) -> NDArray[np.float64]:
    """For each object and IoU threshold, return the 1-based rank of the first hit, or inf."""
    running_max = np.maximum.accumulate(compute_iou_matrix(objects, proposals), axis=1)
    miss_counts = np.array([np.searchsorted(row, IOU_THRESHOLDS) for row in running_max])
    miss_counts = miss_counts.reshape(-1, len(IOU_THRESHOLDS))
    return np.where(miss_counts < running_max.shape[1], miss_counts + 1, np.inf)


@dataclass(frozen=True)
class Recall:
    """The recall metrics of a set of objects. Each is NaN if the set is empty."""

    ranks: NDArray[np.float64]  # (objects, thresholds), from `compute_first_hit_ranks`
    areas: NDArray[np.float64]
    image_indexes: NDArray[np.intp]

    def __len__(self) -> int:
        return len(self.ranks)

    def get_recall(self, iou: float, max_boxes: int = 1000) -> float:
        """Return the recall of the first `max_boxes` proposals at one of `IOU_THRESHOLDS`."""
        return _compute_mean(self._get_ranks(iou) <= max_boxes)

    def get_average_recall(self, max_boxes: int = 1000) -> float:
        """Return AR: recall averaged over `IOU_THRESHOLDS`."""
        return _compute_mean(self.ranks <= max_boxes)

    def get_first_box_precision(self) -> float:
        """Return the fraction of images with objects whose first box recalls one at IoU 0.5."""
        hit_images = self.image_indexes[self._get_ranks(0.5) == 1]
        return _compute_mean(np.isin(np.unique(self.image_indexes), hit_images))

    def get_required_box_count(self, recall: float, iou: float = 0.7) -> int | None:
        """Return the minimum proposals per image that reach `recall`, or None if none do."""
        if not len(self):
            return None
        rank = np.sort(self._get_ranks(iou))[max(0, int(np.ceil(recall * len(self))) - 1)]
        return int(rank) if np.isfinite(rank) else None

    def get_area_under_curve(self, iou: float = 0.7, max_boxes: int = 1000) -> float:
        """Return mean recall over the logarithm of the proposal count, from 1 to `max_boxes`."""
        if max_boxes == 1:
            return self.get_recall(iou, 1)
        # An object of rank k contributes to the curve from log k to log max_boxes.
        return _compute_mean((1 - np.log(self._get_ranks(iou)) / np.log(max_boxes)).clip(0))

    def select_size(self, size: str) -> "Recall":
        """Return the metrics of the objects in one of `AREA_RANGES`."""
        min_area, max_area = AREA_RANGES[size]
        mask = (min_area <= self.areas) & (self.areas < max_area)
        return Recall(self.ranks[mask], self.areas[mask], self.image_indexes[mask])

    def _get_ranks(self, iou: float) -> NDArray[np.float64]:
        return self.ranks[:, IOU_THRESHOLDS.index(iou)]


def compute_recall(images: Iterable[tuple[ArrayLike, Objects]]) -> Recall:
    """Compute recall from each image's proposals, in rank order, and its annotated objects.

    Difficult objects and crowds are excluded. Pass no proposals for a failed image.
    """
    ranks, areas = [np.empty((0, len(IOU_THRESHOLDS)))], [np.empty(0)]
    for proposals, objects in images:
        ranks.append(compute_first_hit_ranks(proposals, objects.boxes[~objects.ignored]))
        areas.append(objects.areas[~objects.ignored])
    image_indexes = np.repeat(np.arange(len(areas)), list(map(len, areas)))
    return Recall(np.concatenate(ranks), np.concatenate(areas), image_indexes)


def _compute_mean(values: NDArray) -> float:
    return float(values.mean()) if values.size else float("nan")

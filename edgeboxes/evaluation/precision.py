"""Class-agnostic precision and AP on arrays of boxes, with COCO's one-to-one matching."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgeboxes.annotations import Objects
from edgeboxes.evaluation.recall import IOU_THRESHOLDS, compute_iou_matrix

# The recall values at which COCO samples the precision-recall curve.
_RECALL_SAMPLES = np.linspace(0, 1, 101)
_THRESHOLD_BITS = (1 << np.arange(len(IOU_THRESHOLDS))).astype(np.uint16)


class BoxMatches(NamedTuple):
    """The result of matching boxes to objects. Bit i of a mask stands for `IOU_THRESHOLDS[i]`."""

    scores: NDArray[np.float32]
    hit_masks: NDArray[np.uint16]  # True positives.
    ignored_masks: NDArray[np.uint16]  # Matched an ignored object: neither true nor false.
    object_count: int  # Excludes ignored objects.

    @property
    def is_hit(self) -> NDArray[np.bool_]:
        """Shape (boxes, thresholds)."""
        return self.hit_masks[:, None] & _THRESHOLD_BITS != 0

    @property
    def is_ignored(self) -> NDArray[np.bool_]:
        """Shape (boxes, thresholds)."""
        return self.ignored_masks[:, None] & _THRESHOLD_BITS != 0


def match_boxes(
    boxes: ArrayLike, scores: ArrayLike, objects: Objects, crowds: bool = False
) -> BoxMatches:
    """Match one image's (n, 4) `boxes` to its `objects`. The result is in the order of `boxes`.

    In order of descending score, each box takes the unmatched object with the highest IoU. An
    ignored object absorbs any number of the remaining boxes. With `crowds`, ignored objects are
    COCO's crowds, whose overlap is measured relative to the area of the box.
    """
    scores = np.asarray(scores, np.float32)
    ious = compute_iou_matrix(boxes, objects.boxes, objects.ignored & crowds)
    ignored_iou = ious[:, objects.ignored].max(axis=1, initial=0)
    ious = ious[:, ~objects.ignored]

    box_indexes, object_indexes = np.nonzero(ious >= IOU_THRESHOLDS[0])
    pair_ious = ious[box_indexes, object_indexes]
    # Of two objects with equal IoU, pycocotools takes the later one.
    order = np.lexsort((-object_indexes, -pair_ious, box_indexes, -scores[box_indexes]))
    pairs, pair_ious = np.column_stack([box_indexes, object_indexes])[order], pair_ious[order]

    hit_masks, ignored_masks = np.zeros((2, len(scores)), np.uint16)
    for threshold, bit in zip(IOU_THRESHOLDS, _THRESHOLD_BITS, strict=True):
        hit_masks[_match_greedily(pairs[pair_ious >= threshold].tolist())] |= bit
        ignored_masks[ignored_iou >= threshold] |= bit
    return BoxMatches(scores, hit_masks, ignored_masks & ~hit_masks, ious.shape[1])


def _match_greedily(pairs: list[list[int]]) -> list[int]:
    """Return the matched box indexes, given (box, object) candidates in order of priority."""
    matched_boxes: set[int] = set()
    matched_objects: set[int] = set()
    for box_index, object_index in pairs:
        if object_index not in matched_objects and box_index not in matched_boxes:
            matched_boxes.add(box_index)
            matched_objects.add(object_index)
    return list(matched_boxes)


@dataclass(frozen=True)
class Precision:
    """The precision metrics of a set of images. An undefined metric is NaN."""

    matches: BoxMatches  # The boxes of all images, in order of descending score.
    image_count: int

    @classmethod
    def from_matches(cls, images: Sequence[BoxMatches]) -> "Precision":
        """Boxes with equal scores keep the order of `images`."""
        empty = np.empty(0, np.float32), np.empty(0, np.uint16), np.empty(0, np.uint16), 0
        *columns, object_counts = zip(empty, *images, strict=True)
        order = np.argsort(-np.concatenate(columns[0]), kind="stable")
        scores, hit_masks, ignored_masks = (np.concatenate(parts)[order] for parts in columns)
        return cls(BoxMatches(scores, hit_masks, ignored_masks, sum(object_counts)), len(images))

    def get_score_threshold(self, boxes_per_image: float) -> float:
        """Return the highest score threshold that keeps a mean of `boxes_per_image`, if any."""
        scores, box_count = self.matches.scores, round(boxes_per_image * self.image_count)
        return float(scores[box_count - 1]) if 0 < box_count <= len(scores) else math.nan

    def get_precision(self, iou: float = 0.5, score_threshold: float = -math.inf) -> float:
        """Return the fraction of true positives among the boxes that reach `score_threshold`."""
        is_hit = self._get_outcomes(iou, score_threshold)
        return float(is_hit.mean()) if len(is_hit) else math.nan

    def get_recall(self, iou: float = 0.5, score_threshold: float = -math.inf) -> float:
        """Return the fraction of objects matched by the boxes that reach `score_threshold`."""
        hit_count = int(self._get_outcomes(iou, score_threshold).sum())
        return hit_count / self.matches.object_count if self.matches.object_count else math.nan

    def get_average_precision(self, iou: float | None = None) -> float:
        """Return COCO's 101-point AP at `iou`, or by default its mean over `IOU_THRESHOLDS`."""
        if iou is None:
            return float(np.mean([self.get_average_precision(value) for value in IOU_THRESHOLDS]))
        if not self.matches.object_count:
            return math.nan
        # The curve has its local maxima at the true positives, so only those are evaluated.
        hit_ranks = np.flatnonzero(self._get_outcomes(iou, -math.inf)) + 1
        hit_counts = np.arange(1, len(hit_ranks) + 1)
        envelope = np.maximum.accumulate(np.append(hit_counts / hit_ranks, 0)[::-1])[::-1]
        recalls = hit_counts / self.matches.object_count
        return float(envelope[recalls.searchsorted(_RECALL_SAMPLES)].mean())

    def _get_outcomes(self, iou: float, score_threshold: float) -> NDArray[np.bool_]:
        """Return, for each counted box that reaches `score_threshold`, whether it is a hit."""
        scores, hit_masks, ignored_masks, _ = self.matches
        bit = _THRESHOLD_BITS[IOU_THRESHOLDS.index(iou)]
        is_counted = (scores >= np.float32(score_threshold)) & (ignored_masks & bit == 0)
        return hit_masks[is_counted] & bit != 0


def compute_precision(
    images: Iterable[tuple[ArrayLike, ArrayLike, Objects]], crowds: bool = False
) -> Precision:
    """Compute precision from each image's boxes, scores and objects. See `match_boxes`."""
    return Precision.from_matches([match_boxes(*image, crowds) for image in images])

"""Which of a row's boxes a reader returns, and with which scores."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeboxes.options import parse_fraction, parse_integer
from edgeboxes.store.manifest import Settings
from edgeboxes.store.row_groups import BoxesAndScores

# Scores of earlier algorithm revisions, written by 0.1.0 and 0.2.0, have no upper bound.
FIRST_CALIBRATED_REVISION = 3


class BoxFilter(NamedTuple):
    max_boxes: int | None = None
    score_threshold: float | None = None
    normalize_scores: bool = False

    @classmethod
    def parse(cls, max_boxes: Any, score_threshold: Any, normalize_scores: bool) -> "BoxFilter":
        """Validate the user's options, which may be numbers, text or None."""
        return cls(
            None if max_boxes is None else parse_integer(max_boxes, "max_boxes"),
            None if score_threshold is None else parse_fraction(score_threshold, "score_threshold"),
            normalize_scores,
        )

    def apply(
        self, boxes: NDArray[np.int32], scores: NDArray[np.float32], settings: Settings
    ) -> BoxesAndScores:
        """Return the leading boxes and scores that pass. `scores` is in descending order.

        The threshold always applies to normalized scores, so that it selects the same boxes
        whether or not `normalize_scores` is set.
        """
        scores = normalized = scores[: self.max_boxes]
        is_unbounded = settings.algorithm_revision < FIRST_CALIBRATED_REVISION
        if is_unbounded and len(scores) and scores[0] > 1:
            normalized = scores / scores[0]
        box_count = len(scores)
        if self.score_threshold:
            box_count = int(np.count_nonzero(normalized >= np.float32(self.score_threshold)))
        return boxes[:box_count], (normalized if self.normalize_scores else scores)[:box_count]

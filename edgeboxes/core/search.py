"""The whole method, from edge groups to the final boxes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeboxes.core.candidates import refine_seeds, scale_count, score_seeds, search_windows
from edgeboxes.core.elementary import raise_to_power
from edgeboxes.core.groups import EdgeGroups
from edgeboxes.core.jit import Floats, Ints, kernel
from edgeboxes.core.limits import Sizes, is_within_limits
from edgeboxes.core.nms import apply_nms
from edgeboxes.core.ranking import (
    Appearance,
    RankingModel,
    calibrate_scores,
    compute_edge_scores,
    compute_features,
    compute_probabilities,
)
from edgeboxes.core.recombination import recombine_boxes
from edgeboxes.core.score import Candidates, make_scorer
from edgeboxes.core.sweep import sort_sides
from edgeboxes.core.thin_edges import ThinEdges
from edgeboxes.parameters import Parameters

_NEIGHBOURS_PER_PARENT, _POOL_SIZE_PER_PARENT = 4, 20
_DENSER_SEARCH_COUNT = 3
_AMPLE_CANDIDATE_COUNT = 3000  # With more, it is suppression that keeps the list short.


class RankedBoxes(NamedTuple):
    candidates: Candidates
    boxes: Ints  # The candidates' boxes after `inset`.
    features: Floats  # (features, n). It has no rows without a ranking model.
    priorities: Floats

    def concatenate(self, other: "RankedBoxes") -> "RankedBoxes":
        return RankedBoxes(
            self.candidates.concatenate(other.candidates),
            np.concatenate([self.boxes, other.boxes]),
            np.concatenate([self.features, other.features], axis=1),
            np.concatenate([self.priorities, other.priorities]),
        )


class BoxSearch:
    """One image's search. Without a `model`, boxes are ranked by their edge scores."""

    def __init__(
        self,
        edges: ThinEdges,
        groups: EdgeGroups,
        appearance: Appearance,
        sizes: Sizes,
        parameters: Parameters,
        model: RankingModel | None,
    ) -> None:
        self._scorer = make_scorer(edges, groups, parameters.kappa)
        self._sides = sort_sides(self._scorer)
        self._appearance, self._sizes = appearance, sizes
        self._parameters, self._model = parameters, model

    def find_boxes(self) -> tuple[NDArray[np.float64], Floats]:
        """Boxes in the image's own pixels, best first, and their scores."""
        parameters, alpha = self._parameters, self._parameters.alpha
        for _ in range(1 + _DENSER_SEARCH_COUNT):
            ranked = self.rank_candidates(alpha)
            selected, scores = apply_nms(
                ranked.boxes,
                ranked.priorities,
                max_boxes=parameters.max_boxes,
                beta=parameters.beta,
                eta=parameters.eta,
                soft_overlap=parameters.soft_overlap,
                part_penalty=parameters.part_penalty,
            )
            # Narrow limits can leave too few windows to fill the list. Denser ones give more.
            if len(selected) == parameters.max_boxes or not parameters.limits_boxes:
                break
            if len(ranked.boxes) > scale_count(_AMPLE_CANDIDATE_COUNT, self._sizes, parameters):
                break
            alpha = (1 + alpha) / 2
        if self._model:
            calibration = self._model.get_calibration(parameters)
            scores = calibrate_scores(scores, parameters.priority_exponent, calibration)
        return self._sizes.to_full(ranked.boxes.take(selected, axis=0)), scores

    def rank_candidates(self, alpha: float) -> RankedBoxes:
        """All candidates, for windows whose neighbours overlap by `alpha`."""
        scorer, sides, sizes, parameters = self._scorer, self._sides, self._sizes, self._parameters
        candidates = search_windows(scorer, sides, sizes, alpha, parameters)
        if self._appearance.seeds is not None:
            seeds = score_seeds(scorer, sides, self._appearance.seeds, sizes, parameters)
            refined = refine_seeds(scorer, sides, seeds, parameters)
            candidates = seeds.concatenate(refined, candidates)
        ranked = self._rank(candidates)
        if not parameters.recombined:
            return ranked
        parent_count = round(parameters.recombined * sizes.budget_scale)
        pool = _find_largest(ranked.priorities, _POOL_SIZE_PER_PARENT * parent_count)
        best, _ = apply_nms(
            ranked.candidates.boxes.take(pool, axis=0),
            ranked.priorities[pool],
            max_boxes=_NEIGHBOURS_PER_PARENT * parent_count,
            soft_overlap=0.5,
        )
        recombined = recombine_boxes(
            scorer, sides, ranked.candidates.take(pool[best]), parent_count
        )
        return ranked.concatenate(self._rank(recombined))

    def _rank(self, candidates: Candidates) -> RankedBoxes:
        sizes, parameters, (colours, seeds) = self._sizes, self._parameters, self._appearance
        boxes = _inset_boxes(candidates.boxes, parameters.inset, sizes.working)
        if parameters.limits_boxes:
            allowed = np.flatnonzero(is_within_limits(sizes.to_full(boxes), parameters))
            candidates, boxes = candidates.take(allowed), boxes[allowed]
        scores = compute_edge_scores(self._scorer, self._sides, candidates, colours, parameters)
        if self._model is None:
            return RankedBoxes(candidates, boxes, np.empty((0, len(boxes)), np.float32), scores)
        features = compute_features(boxes, scores, seeds, sizes.working)
        probabilities = compute_probabilities(features, self._model, parameters.descriptor_weight)
        priorities = raise_to_power(probabilities, parameters.priority_exponent)
        return RankedBoxes(candidates, boxes, features, priorities)


def _find_largest(values: Floats, count: int) -> NDArray[np.intp]:
    """The indices of the `count` largest, and of ties: `argpartition` varies with the processor."""
    threshold = np.partition(values, -count)[-count] if len(values) > count else 0
    return np.flatnonzero(values >= threshold)


@kernel
def _inset_boxes(boxes: Ints, pixels: int, size: tuple[int, int]) -> Ints:
    """A scored box is just outside its contour, whereas an object's own box is on it."""
    moved = np.empty_like(boxes)
    for i in range(len(boxes)):
        for low, high in ((0, 2), (1, 3)):  # A side on the image's border stays.
            moved[i, low] = boxes[i, low] + pixels * (boxes[i, low] > 0)
            moved[i, high] = boxes[i, high] - pixels * (boxes[i, high] < size[low])
    return moved

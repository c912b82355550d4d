"""The boxes to be ranked: seeds, refined seeds and refined sliding windows."""

import numpy as np

from edgeboxes.core.jit import Floats, Ints, kernel, uintp
from edgeboxes.core.limits import Sizes, compute_size_range, is_within_limits
from edgeboxes.core.refinement import refine_boxes
from edgeboxes.core.score import Candidates, Scorer, get_box, score_boxes, sum_within
from edgeboxes.core.seeds import SeedGrid, average_seeds, select_seeds
from edgeboxes.core.sweep import Sides, compute_reaches, sum_mass_inside
from edgeboxes.core.windows import (
    MIN_SIDE,
    compute_step_fraction,
    find_best_windows,
    list_window_shapes,
)
from edgeboxes.parameters import Parameters

_REFINED_TWICE_COUNT = 200


def scale_count(count: int, sizes: Sizes, parameters: Parameters) -> int:
    """Never fewer than for 1,000 boxes, so that a shorter list is a prefix of that one."""
    return round(count * sizes.budget_scale) * max(parameters.max_boxes, 1000) // 1000


def search_windows(
    scorer: Scorer, sides: Sides, sizes: Sizes, alpha: float, parameters: Parameters
) -> Candidates:
    """The best sliding windows, refined."""
    aspect = min(parameters.max_aspect, parameters.box_aspect or parameters.max_aspect)
    size_range = compute_size_range(sizes, parameters)
    count = scale_count(parameters.windows, sizes, parameters)
    candidates = find_best_windows(
        scorer,
        list_window_shapes(scorer.width, scorer.height, alpha, size_range, aspect),
        alpha=alpha,
        min_score=parameters.min_score,
        count=count,
        peak_preference=parameters.peak_preference,
    )
    # Refinement may move a box outside the user's limits, and then its window replaces it.
    windows = candidates.copy() if parameters.limits_boxes else None
    first_step = parameters.first_step * compute_step_fraction(parameters.alpha)
    refine_boxes(scorer, sides, candidates, first_step, parameters.min_step)
    # One pass moves a side by less than a stride. A cluttered image gains from the variety that
    # this leaves, but in a simple one every box around an object may still be loose.
    if len(candidates.boxes) < count:
        indices = np.argsort(-candidates.scores, kind="stable")[:_REFINED_TWICE_COUNT]
        best = candidates.take(indices)
        refine_boxes(scorer, sides, best, first_step, parameters.min_step)
        for column, refined in zip(candidates, best, strict=True):
            column[indices] = refined
    return candidates.concatenate(windows) if windows else candidates


def score_seeds(
    scorer: Scorer, sides: Sides, seeds: SeedGrid, sizes: Sizes, parameters: Parameters
) -> Candidates:
    """The best seeds that contain an edge, best first."""
    is_allowed = not parameters.limits_boxes or is_within_limits(
        sizes.to_full(seeds.cells[:4].T), parameters
    )
    best = select_seeds(seeds, is_allowed, scale_count(parameters.seeds, sizes, parameters))
    boxes, enclosed = _enclose_seeds(scorer, sides, average_seeds(seeds, best), parameters.inset)
    return Candidates(boxes, enclosed, score_boxes(scorer, boxes, enclosed))


def refine_seeds(
    scorer: Scorer, sides: Sides, seeds: Candidates, parameters: Parameters
) -> Candidates:
    refined = seeds.copy()
    refine_boxes(scorer, sides, refined, parameters.seed_step, parameters.min_step)
    return refined


@kernel
def _enclose_seeds(scorer: Scorer, sides: Sides, seeds: Floats, inset: int) -> tuple[Ints, Ints]:
    """Integer boxes `inset` pixels outside the seeds, as windows are, and their Σ w·m."""
    boxes, enclosed = np.empty((len(seeds), 4), np.int32), np.empty(len(seeds), np.int32)
    (before, others, mass), count = sides[0], 0
    for i in range(len(seeds)):
        for axis, length in enumerate((scorer.width, scorer.height)):
            boxes[count, axis] = max(int(seeds[i, axis] + 0.5) - inset, 0)
            boxes[count, axis + 2] = min(int(seeds[i, axis + 2] + 0.5) + inset, length)
        box = get_box(boxes, count)
        if min(box[2] - box[0], box[3] - box[1]) >= MIN_SIDE and sum_within(scorer.integral, box):
            own, following, opposite, preceding = compute_reaches(
                box, 0, scorer.width, scorer.height
            )
            start, stop = before[uintp(scorer.width - box[2])], before[uintp(own)]
            limits = following, opposite, preceding
            enclosed[count] = sum_mass_inside(others, mass, start, stop, limits)
            count += 1
    return boxes[:count], enclosed[:count]

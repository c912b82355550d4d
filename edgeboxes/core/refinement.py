"""Greedy refinement of windows, one side at a time (section 3.4 of the paper)."""

import numpy as np
from numpy.typing import NDArray

from edgeboxes.core.jit import Ints, fast_max, inlined, kernel, uintp
from edgeboxes.core.score import Box, Candidates, Scorer, compute_box_score, get_box
from edgeboxes.core.sweep import Sides, SortedSide, compute_reaches, sum_mass_inside
from edgeboxes.core.windows import MIN_SIDE

_LEFT, _TOP, _RIGHT, _BOTTOM = range(4)


@kernel
def refine_boxes(
    scorer: Scorer, sides: Sides, candidates: Candidates, first_step: float, min_step: float
) -> None:
    """Move the candidates' sides, in place, to where they score higher.

    In each round every side may take one step, outward or inward. Steps start at `first_step` of
    the window's width or height, and halve each round while either is above `min_step` pixels.
    """
    boxes, count = candidates.boxes, len(candidates.boxes)
    x_steps, y_steps = np.empty(count, np.int32), np.empty(count, np.int32)
    active, steps = np.empty(count, np.intp), np.empty((count, 2), np.float32)
    for i in range(count):
        active[i] = i
        for axis in range(2):
            steps[i, axis] = np.float32(first_step) * np.float32(
                boxes[i, axis + 2] - boxes[i, axis]
            )
    while count:
        previous_count, count = count, 0
        for k in range(previous_count):
            i = active[k]
            x_steps[i], y_steps[i] = max(int(steps[i, 0] + 0.5), 1), max(int(steps[i, 1] + 0.5), 1)
            active[count] = i
            count += fast_max(steps[i, 0], steps[i, 1]) > min_step
            steps[i, 0], steps[i, 1] = steps[i, 0] / 2, steps[i, 1] / 2
        # Each call inlines a copy of the loop for one side, in which the tests of `side` vanish.
        _move_side(scorer, sides[_TOP], _TOP, candidates, y_steps, active[:count])
        _move_side(scorer, sides[_BOTTOM], _BOTTOM, candidates, y_steps, active[:count])
        _move_side(scorer, sides[_LEFT], _LEFT, candidates, x_steps, active[:count])
        _move_side(scorer, sides[_RIGHT], _RIGHT, candidates, x_steps, active[:count])


@inlined
def _offset_side(box: Box, side: int, outward: int) -> Box:
    return (
        box[0] - (outward if side == _LEFT else 0),
        box[1] - (outward if side == _TOP else 0),
        box[2] + (outward if side == _RIGHT else 0),
        box[3] + (outward if side == _BOTTOM else 0),
    )


@inlined
def _move_side(
    scorer: Scorer,
    sorted_side: SortedSide,
    side: int,
    candidates: Candidates,
    steps: Ints,
    active: NDArray[np.intp],
) -> None:
    """No branch depends on a score, so the processor overlaps the work on several boxes."""
    width, height = scorer.width, scorer.height
    integral, per_mass = scorer.integral, scorer.per_mass
    before, others, mass = sorted_side
    boxes, enclosed, scores = candidates
    last = (height if side & 1 else width) - 1

    for k in range(len(active)):
        i = uintp(active[k])
        box = get_box(boxes, i)
        own, following, opposite, preceding = compute_reaches(box, side, width, height)
        limits = following, opposite, preceding
        outer = min(own + steps[i], last)
        inner = max(own - steps[i], last - opposite + MIN_SIDE - 1)
        start, middle, stop = before[uintp(inner)], before[uintp(own)], before[uintp(outer)]
        grown = enclosed[i] + sum_mass_inside(others, mass, middle, stop, limits)
        shrunk = enclosed[i] - sum_mass_inside(others, mass, start, middle, limits)
        grown_score = compute_box_score(
            integral, per_mass, grown, _offset_side(box, side, outer - own)
        )
        shrunk_score = compute_box_score(
            integral, per_mass, shrunk, _offset_side(box, side, inner - own)
        )

        best = fast_max(grown_score, scores[i])
        shrink = shrunk_score > best
        grow = (grown_score > scores[i]) & (not shrink)
        outward = grow * (outer - own) + shrink * (inner - own)
        boxes[i, uintp(side)] += outward if side & 2 else -outward
        enclosed[i] += grow * (grown - enclosed[i]) + shrink * (shrunk - enclosed[i])
        scores[i] = fast_max(shrunk_score, best)

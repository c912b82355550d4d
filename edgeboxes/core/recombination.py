"""New candidates around the best boxes, made of the sides of the boxes near them.

Refinement leaves several boxes on an object, each right on some sides and wrong on others. A
combination of their sides is often tighter than any of them.
"""

import numpy as np
from numpy.typing import NDArray

from edgeboxes.core.jit import Ints, inlined, kernel, uintp
from edgeboxes.core.score import Box, Candidates, Scorer, compute_area, get_box, score_boxes
from edgeboxes.core.sweep import Sides, compute_reaches, sum_mass_inside
from edgeboxes.core.windows import MIN_SIDE

_BOXES_PER_PARENT = 10
_MAX_NEIGHBOUR_COUNT = 8
MIN_NEIGHBOUR_IOU = 0.55  # Above an IoU of a half, any combination of sides is still a box.


def recombine_boxes(
    scorer: Scorer, sides: Sides, best: Candidates, parent_count: int
) -> Candidates:
    """New boxes for each of the first `parent_count` of `best`, from its neighbours in `best`."""
    parent, boxes = _combine_sides(best.boxes, min(parent_count, len(best.boxes)))
    enclosed = _update_enclosed_mass(scorer, sides, best.take(parent), boxes)
    recombined = Candidates(boxes, enclosed, score_boxes(scorer, boxes, enclosed))
    return recombined.take(np.flatnonzero(recombined.scores > 0))


@inlined
def _is_neighbour(a: Box, b: Box) -> bool:
    intersection = max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(
        min(a[3], b[3]) - max(a[1], b[1]), 0
    )
    return bool(
        intersection > MIN_NEIGHBOUR_IOU * (compute_area(a) + compute_area(b) - intersection)
    )


@kernel
def _combine_sides(boxes: Ints, parent_count: int) -> tuple[NDArray[np.intp], Ints]:
    """Each new box's parent, and the box."""
    origin, recombined = (
        np.empty(parent_count * _BOXES_PER_PARENT, np.intp),
        np.empty((parent_count * _BOXES_PER_PARENT, 4), np.int32),
    )
    neighbours = np.empty(_MAX_NEIGHBOUR_COUNT, np.intp)
    count, random_state = 0, 1
    for parent in range(parent_count):
        box, neighbour_count = get_box(boxes, parent), 0
        for other in range(len(boxes)):
            neighbours[uintp(neighbour_count)] = other
            neighbour_count += _is_neighbour(box, get_box(boxes, other))
            if neighbour_count == _MAX_NEIGHBOUR_COUNT:
                break
        for _ in range(_BOXES_PER_PARENT if neighbour_count > 1 else 0):
            for side in range(4):
                # Lehmer's generator, so that an image gets the same boxes with any NumPy.
                random_state = random_state * 48271 % 2147483647
                recombined[count, side] = boxes[
                    neighbours[random_state * neighbour_count >> 31], side
                ]
            x0, y0, x1, y1 = get_box(recombined, count)
            origin[count] = parent
            count += min(x1 - x0, y1 - y0) >= MIN_SIDE
    return origin[:count], recombined[:count]


@kernel
def _update_enclosed_mass(
    scorer: Scorer, sides: Sides, parent_count: Candidates, targets: Ints
) -> Ints:
    """Σ w·m of each target, kept up to date while its parent's sides are moved there in turn."""
    boxes, enclosed, _ = parent_count
    width, height = scorer.width, scorer.height
    for side in range(4):
        before, others, mass = sides[side]
        for i in range(len(boxes)):
            own, following, opposite, preceding = compute_reaches(
                get_box(boxes, i), side, width, height
            )
            target = compute_reaches(get_box(targets, i), side, width, height)[0]
            start, stop = before[uintp(min(own, target))], before[uintp(max(own, target))]
            passed = sum_mass_inside(others, mass, start, stop, (following, opposite, preceding))
            enclosed[i] += passed if target > own else -passed
            boxes[i, side] = targets[i, side]
    return enclosed

"""How a box differs from its surround: the ring out to a quarter of its size on each side."""

import math

import numpy as np
from numpy.typing import NDArray

from edgeboxes.core.jit import Floats, Ints, inlined, kernel
from edgeboxes.core.score import (
    Box,
    Scorer,
    compute_area,
    compute_centre_box,
    compute_quarter_sizes,
    get_box,
    sum_channel_within,
    sum_within,
)

COLOUR_CELL = 2  # Colours are summed at half size.
# An empty ring, or a missing one at the image's border, is given about a photograph's density.
_PRIOR_MAGNITUDE, _PRIOR_AREA = 2.0, 100


@inlined
def _expand_box(box: Box, width: int, height: int) -> Box:
    x0, y0, x1, y1 = box
    across, down = compute_quarter_sizes(box)
    return max(x0 - across, 0), max(y0 - down, 0), min(x1 + across, width), min(y1 + down, height)


@kernel
def compute_clutter(scorer: Scorer, boxes: Ints) -> Floats:
    """The edge magnitude per pixel in each box's surround."""
    integral, density = scorer.integral, np.empty(len(boxes), np.float32)
    for i in range(len(boxes)):
        box = get_box(boxes, i)
        outer = _expand_box(box, scorer.width, scorer.height)
        magnitude = (sum_within(integral, outer) - sum_within(integral, box)) / scorer.unit
        density[i] = (magnitude + _PRIOR_MAGNITUDE) / (
            compute_area(outer) - compute_area(box) + _PRIOR_AREA
        )
    return density


@kernel
def compute_colour_contrast(sums: NDArray[np.float64], boxes: Ints) -> Floats:
    """The distance between the mean colours of each box's centre and of its surround.

    `sums[y, x]` is the total colour of the cells above y and left of x.
    """
    distance = np.empty(len(boxes), np.float32)
    for i in range(len(boxes)):
        x0, y0, x1, y1 = get_box(boxes, i)
        box = (x0 // COLOUR_CELL, y0 // COLOUR_CELL, -(-x1 // COLOUR_CELL), -(-y1 // COLOUR_CELL))
        centre = compute_centre_box(box)
        outer = _expand_box(box, sums.shape[1] - 1, sums.shape[0] - 1)
        per_centre, per_ring = (
            1 / max(compute_area(centre), 1),
            1 / max(compute_area(outer) - compute_area(box), 1),
        )
        squared = 0.0
        for channel in range(3):
            ring = sum_channel_within(sums, outer, channel) - sum_channel_within(sums, box, channel)
            squared += (
                sum_channel_within(sums, centre, channel) * per_centre - ring * per_ring
            ) ** 2
        distance[i] = math.sqrt(squared)
    return distance

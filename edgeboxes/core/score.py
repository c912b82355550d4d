"""A box's score (Eq. 3 and 4), and the tables that make it a few look-ups."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeboxes.core.elementary import raise_to_power
from edgeboxes.core.groups import EdgeGroups
from edgeboxes.core.jit import Floats, Ints, inlined, kernel, uintp
from edgeboxes.core.rectangles import Rectangles, compute_rectangles
from edgeboxes.core.thin_edges import ThinEdges

_MASS_PER_MAGNITUDE = 1024.0
_MAX_TOTAL_MASS = 2.0**30  # Sums of masses are 32-bit.

Box = tuple[Any, Any, Any, Any]  # x0, y0, x1, y1


class Scorer(NamedTuple):
    width: int
    height: int
    rectangles: Rectangles
    integral: Ints  # [y, x] is the mass of the pixels above y and left of x.
    per_mass: Floats  # [width + height] is the score of one unit of mass.
    unit: float  # The mass of a magnitude of 1.


class Candidates(NamedTuple):
    boxes: Ints  # (n, 4): x0, y0, x1, y1
    enclosed: Ints  # Σ w·m, as mass
    scores: Floats

    def take(self, indices: NDArray[np.intp]) -> "Candidates":
        return Candidates._make(column.take(indices, axis=0) for column in self)

    def copy(self) -> "Candidates":
        return Candidates._make(column.copy() for column in self)

    def concatenate(self, *others: "Candidates") -> "Candidates":
        return Candidates._make(map(np.concatenate, zip(self, *others, strict=True)))


def make_scorer(edges: ThinEdges, groups: EdgeGroups, kappa: float) -> Scorer:
    total = float(groups.magnitude.sum(dtype=np.float64))
    unit = min(_MASS_PER_MAGNITUDE, _MAX_TOTAL_MASS / max(total, 1))
    mean_side = np.arange(edges.width + edges.height + 1, dtype=np.float32).clip(1) / 2
    return Scorer(
        edges.width,
        edges.height,
        compute_rectangles(groups, unit),
        _integrate_edges(edges, groups.pixel_groups, unit),
        raise_to_power(mean_side, -kappa) / np.float32(unit),
        unit,
    )


@inlined
def get_box(boxes: NDArray[np.integer], i: int | np.integer) -> Box:
    n = uintp(i)
    return (
        np.int64(boxes[n, 0]),
        np.int64(boxes[n, 1]),
        np.int64(boxes[n, 2]),
        np.int64(boxes[n, 3]),
    )


@inlined
def compute_area(box: Box) -> int:
    return int((box[2] - box[0]) * (box[3] - box[1]))


@inlined
def compute_quarter_sizes(box: Box) -> tuple[int, int]:
    """A quarter of the width and of the height, rounded."""
    return (box[2] - box[0] + 2) >> 2, (box[3] - box[1] + 2) >> 2


@inlined
def compute_centre_box(box: Box) -> Box:
    """The centred box of half the width and height."""
    x_offset, y_offset = compute_quarter_sizes(box)
    return box[0] + x_offset, box[1] + y_offset, box[2] - x_offset, box[3] - y_offset


@inlined
def sum_within(integral: NDArray[Any], box: Box) -> Any:
    x0, y0, x1, y1 = uintp(box[0]), uintp(box[1]), uintp(box[2]), uintp(box[3])
    return integral[y1, x1] - integral[y1, x0] - integral[y0, x1] + integral[y0, x0]


@inlined
def sum_channel_within(integral: NDArray[Any], box: Box, channel: int) -> Any:
    """`sum_within` for one of several channels. A slice would hide that they are contiguous."""
    x0, y0, x1, y1, c = uintp(box[0]), uintp(box[1]), uintp(box[2]), uintp(box[3]), uintp(channel)
    return integral[y1, x1, c] - integral[y1, x0, c] - integral[y0, x1, c] + integral[y0, x0, c]


@inlined
def compute_box_score(integral: Ints, per_mass: Floats, enclosed: int, box: Box) -> np.float32:
    """Eq. 4 for a box whose Σ w·m is `enclosed`."""
    x0, y0, x1, y1 = box
    centre = sum_within(integral, compute_centre_box(box))
    return np.float32(np.int32(enclosed - centre)) * per_mass[uintp(x1 - x0 + y1 - y0)]


@kernel
def score_boxes(scorer: Scorer, boxes: Ints, enclosed: Ints) -> Floats:
    integral, per_mass = scorer.integral, scorer.per_mass
    scores = np.empty(len(boxes), np.float32)
    for i in range(len(boxes)):
        scores[i] = compute_box_score(integral, per_mass, enclosed[i], get_box(boxes, i))
    return scores


@kernel
def _integrate_edges(edges: ThinEdges, group: Ints, unit: float) -> Ints:
    xs, ys, magnitude = edges.x, edges.y, edges.magnitude
    integral = np.empty((edges.height + 1, edges.width + 1), np.int32)
    columns = np.zeros(edges.width + 1, np.int32)
    i = 0
    for y in range(edges.height + 1):
        while i < len(ys) and ys[i] < y:
            if group[i] >= 0:
                columns[uintp(xs[i] + 1)] += int(magnitude[i] * unit + 0.5)
            i += 1
        total = 0
        for x in range(edges.width + 1):
            total += columns[uintp(x)]
            integral[uintp(y), uintp(x)] = total
    return integral

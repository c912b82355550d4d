"""Non-maximum suppression of a dense edge map, across each ridge."""

import math

import numpy as np
from numpy.typing import NDArray

from edgeboxes.core.jit import Floats, Ints, fast_max, inlined, kernel, uintp
from edgeboxes.core.thin_edges import ThinEdges
from edgeboxes.edges.blur import blur_plane

# Pixels this near the border are dropped. A contour that leaves the image then ends inside a
# box that touches the border, so objects cut off by the frame are found.
MARGIN = 3
_SMOOTHING = 1.0  # A rough ridge would have several maxima, each with a noisy direction.
_HALF, _ONE = np.float32(0.5), np.float32(1)
_TOLERANCE = np.float32(1.01)  # A flat ridge must stay connected.


def thin_edge_map(strength: Floats, threshold: float, radius: int) -> ThinEdges:
    """The pixels above `threshold` that are the strongest within `radius` along their normal."""
    height, width = strength.shape
    strength = blur_plane(strength, _SMOOTHING, 2)
    candidates = np.flatnonzero(_find_axis_peaks(strength, np.float32(threshold)))
    return ThinEdges(
        width, height, *_find_ridge_maxima(strength.ravel(), width, candidates, radius)
    )


@kernel
def _find_axis_peaks(strength: Floats, threshold: np.float32) -> NDArray[np.bool_]:
    """A ridge maximum is a peak along x or y: a vectorised test that excludes most pixels."""
    height, width = strength.shape
    peak = np.zeros((height, width), np.bool_)
    for y in range(MARGIN, height - MARGIN):
        above, row, below, out = strength[y - 1], strength[y], strength[y + 1], peak[y]
        for k in range(width - 2 * MARGIN):
            x = uintp(k + MARGIN)
            value = row[x]
            along_x = (value >= row[uintp(k + MARGIN - 1)]) & (value > row[uintp(k + MARGIN + 1)])
            along_y = (value >= above[x]) & (value > below[x])
            out[x] = (value > threshold) & (along_x | along_y)
    return peak


@inlined
def _approximate_arctan(t: np.float32) -> np.float32:
    """For |t| ≤ 1, to 0.1 degree."""
    return t * (
        np.float32(math.pi / 4)
        + (_ONE - abs(t)) * (np.float32(0.2447) + np.float32(0.0663) * abs(t))
    )


@kernel
def _find_ridge_maxima(
    strength: Floats, width: int, candidates: NDArray[np.intp], radius: int
) -> tuple[Ints, Ints, Floats, Floats]:
    total = len(candidates)
    xs, ys = np.empty(total, np.int32), np.empty(total, np.int32)
    magnitudes, angles = np.empty(total, np.float32), np.empty(total, np.float32)
    kept_count = y = 0
    for p in candidates:
        while p >= (y + 1) * width:
            y += 1
        value = strength[uintp(p)]

        # The normal is the direction in which the map curves down most: an eigenvector of the
        # Hessian, taken here over 5×5 pixels.
        xx = yy = xy = np.float32(0)
        for k in range(-1, 2):
            row, column = p + k * width, p + k
            xx += (
                strength[uintp(row - 2)]
                + strength[uintp(row + 2)]
                - (strength[uintp(row)] + strength[uintp(row)])
            )
            yy += strength[uintp(column - 2 * width)] + strength[uintp(column + 2 * width)]
            yy -= strength[uintp(column)] + strength[uintp(column)]
        for dx, dy in ((1, 1), (2, 1), (1, 2)):
            xy += strength[uintp(p + dy * width + dx)] + strength[uintp(p - dy * width - dx)]
            xy -= strength[uintp(p + dy * width - dx)] + strength[uintp(p - dy * width + dx)]
        xy *= np.float32(0.6)
        half_gap = (yy - xx) * _HALF
        # The normal's smaller component over its larger one.
        slope = -xy / (abs(half_gap) + math.sqrt(half_gap * half_gap + xy * xy) + np.float32(1e-12))
        mostly_x = half_gap >= 0
        major, minor = (1, width) if mostly_x else (width, 1)
        minor = minor if slope >= 0 else -minor

        neighbour_max, blend = np.float32(0), abs(slope)
        for distance in range(1, radius + 1):
            for sign in (-1, 1):
                on_axis = strength[uintp(p + sign * distance * major)]
                off_axis = strength[uintp(p + sign * (distance * major + minor))]
                neighbour_max = fast_max(neighbour_max, on_axis + blend * (off_axis - on_axis))

        turn = _approximate_arctan(slope)
        angle = turn if mostly_x else np.float32(math.pi / 2) - turn
        xs[uintp(kept_count)], ys[uintp(kept_count)], magnitudes[uintp(kept_count)] = (
            p - y * width,
            y,
            value,
        )
        angles[uintp(kept_count)] = angle if angle >= 0 else angle + np.float32(math.pi)
        # On a bent ridge's flank the map curves down a little, along the ridge, but up by more.
        kept_count += (value * _TOLERANCE >= neighbour_max) & (xx + yy < 0)
    return xs[:kept_count], ys[:kept_count], magnitudes[:kept_count], angles[:kept_count]

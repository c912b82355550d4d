"""The core's input: the pixels of a thinned edge map."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgeboxes.core.jit import Floats, Ints, kernel, uintp
from edgeboxes.errors import UsageError

MAX_SIDE = 32_000  # Refinement compares coordinates as 16-bit integers.
_MAX_MAGNITUDE = 2.0  # Structured Edges overshoots 1 a little; a scale of 255 is a mistake.
_MAX_ANGLE = 6.3  # 2π, and rounding. More means degrees.


class ThinEdges(NamedTuple):
    """Edge pixels in row-major order. An angle is the normal's, in [0, π], from +x towards +y."""

    width: int
    height: int
    x: Ints
    y: Ints
    magnitude: Floats
    angle: Floats


def from_maps(magnitude: ArrayLike, orientation: ArrayLike, threshold: float) -> ThinEdges:
    """The pixels of two H×W maps whose magnitude is above `threshold`."""
    strengths, angles = np.asarray(magnitude, np.float32), np.asarray(orientation, np.float32)
    if strengths.ndim != 2 or strengths.shape != angles.shape or not strengths.size:
        raise UsageError(
            "magnitude and orientation must be H×W arrays of one shape, "
            f"not {strengths.shape} and {angles.shape}"
        )
    height, width = strengths.shape
    if max(width, height) > MAX_SIDE:
        raise UsageError(f"an edge map of {width}×{height} exceeds {MAX_SIDE:,} pixels a side")
    low, high = strengths.min(), strengths.max()
    if not 0 <= low <= high <= _MAX_MAGNITUDE:
        raise UsageError(f"magnitude must be in 0 to 1, not {low:g} to {high:g}: rescale it")

    pixels = np.flatnonzero(strengths > np.float32(threshold))
    angle = angles.ravel()[pixels]
    if not np.abs(angle).max(initial=0) <= _MAX_ANGLE:
        raise UsageError(
            "orientation must be in radians, from -2π to 2π, wherever there is an edge"
        )
    angle -= np.floor(angle / np.float32(np.pi)) * np.float32(np.pi)
    return ThinEdges(
        width, height, *_to_coordinates(pixels, width), strengths.ravel()[pixels], angle
    )


@kernel
def _to_coordinates(pixels: NDArray[np.intp], width: int) -> tuple[Ints, Ints]:
    """`divmod` of ascending indices, without the divisions."""
    x, y = np.empty(len(pixels), np.int32), np.empty(len(pixels), np.int32)
    row = 0
    for i in range(len(pixels)):
        while pixels[uintp(i)] >= (row + 1) * width:
            row += 1
        x[uintp(i)], y[uintp(i)] = pixels[uintp(i)] - row * width, row
    return x, y

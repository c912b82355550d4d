"""An image's working and full sizes, and the limits `box_size` and `box_aspect`."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeboxes.core.jit import Floats, Ints
from edgeboxes.parameters import Parameters

_MIN_WINDOW_SIZE = 8  # A smaller window contains no useful contour.
_MIN_TUNED_PIXELS, MAX_TUNED_PIXELS = (
    500 * 375,
    640 * 480,
)  # The sizes that the presets were tuned on.


class Sizes(NamedTuple):
    """The size that is worked on, and the image's own. Each is a width and a height."""

    working: tuple[int, int]
    full: tuple[int, int]

    @property
    def budget_scale(self) -> float:
        """From 1 to 1.64: the factor by which candidate counts grow with the working size."""
        return (
            min(max(math.prod(self.working), _MIN_TUNED_PIXELS), MAX_TUNED_PIXELS)
            / _MIN_TUNED_PIXELS
        )

    def to_full(self, boxes: Ints | Floats) -> NDArray[np.float64]:
        x_scale, y_scale = self.full[0] / self.working[0], self.full[1] / self.working[1]
        return np.asarray(np.rint(boxes * np.array([x_scale, y_scale, x_scale, y_scale])))


def compute_size_range(sizes: Sizes, parameters: Parameters) -> tuple[float, float]:
    """The minimum and maximum square root of a window's area, in working pixels."""
    if parameters.box_size is None:
        return math.sqrt(parameters.min_area), math.inf
    scale = math.sqrt(math.prod(sizes.working) / math.prod(sizes.full))
    min_size, max_size = (size * scale + 2 * parameters.inset for size in parameters.box_size)
    return min(max(min_size, _MIN_WINDOW_SIZE), max_size), max_size


def is_within_limits(boxes: NDArray[np.float64], parameters: Parameters) -> NDArray[np.bool_]:
    width, height = boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1]
    min_size, max_size = parameters.box_size or (0, math.inf)
    short, long = np.minimum(width, height), np.maximum(width, height)
    size, aspect = np.sqrt(short.clip(0) * long), long / short.clip(1e-9)
    max_aspect = parameters.box_aspect or math.inf
    return np.asarray((min_size <= size) & (size <= max_size) & (aspect <= max_aspect))

"""A Gaussian blur whose result is identical on every processor, unlike OpenCV's on floats."""

from functools import cache

import numpy as np

from edgeboxes.core.jit import Floats, kernel, uintp


def blur_plane(plane: Floats, sigma: float, radius: int) -> Floats:
    """Blur an H×W array, repeating its border."""
    return _convolve_separably(np.ascontiguousarray(plane), _compute_weights(sigma, radius))


@cache
def _compute_weights(sigma: float, radius: int) -> tuple[np.float32, ...]:
    """From the centre outward. A tuple's length is a compile-time constant, so loops unroll."""
    weights = np.exp(-0.5 * (np.arange(radius + 1) / sigma) ** 2)
    return tuple(np.float32(weight) for weight in weights / (2 * weights.sum() - weights[0]))


@kernel
def _convolve_separably(plane: Floats, weights: tuple[np.float32, ...]) -> Floats:
    (height, width), radius = plane.shape, len(weights) - 1
    blurred, row = np.empty_like(plane), np.empty(width + 2 * radius, np.float32)
    for y in range(height):
        for x in range(width):
            total = weights[0] * plane[y, x]
            for k in range(1, len(weights)):
                above, below = uintp(max(y - k, 0)), uintp(min(y + k, height - 1))
                total += weights[k] * (plane[above, x] + plane[below, x])
            row[uintp(x + radius)] = total
        for k in range(radius):
            row[k], row[width + radius + k] = row[radius], row[width + radius - 1]
        for x in range(width):
            total = weights[0] * row[uintp(x + radius)]
            for k in range(1, len(weights)):
                total += weights[k] * (row[uintp(x + radius - k)] + row[uintp(x + radius + k)])
            blurred[y, x] = total
    return blurred

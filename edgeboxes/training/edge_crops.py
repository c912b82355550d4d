"""Random training crops: geometry and colour vary, and lines keep their width."""

import math

import cv2
import numpy as np
from numpy.typing import NDArray

from edgeboxes.training.edge_labels import Example

SIDE = 192
SCALES = (0.5, 1.5)  # The `fast` preset and large photographs are downscaled.
LINE_SIGMA = 0.65  # Wide enough to tolerate a label's error, narrow enough to thin well.

Pair = tuple[NDArray[np.float32], NDArray[np.float32]]


def sample_crop(example: Example, rng: np.random.Generator) -> Pair:
    """SIDE×SIDE×3 pixels in [-1, 1], and SIDE×SIDE target probabilities."""
    scale = math.exp(rng.uniform(*np.log(SCALES)))
    rgb, lines = example.rgb, example.boundaries
    height, width = lines.shape
    size = (round(width * scale * rng.uniform(0.85, 1.18)), round(height * scale))
    rgb = cv2.resize(rgb if scale > 0.7 else cv2.GaussianBlur(rgb, (3, 3), 0.3 / scale), size)
    lines = cv2.resize(lines if scale > 0.7 else cv2.GaussianBlur(lines, (3, 3), 0.6), size) / scale

    angle = rng.normal(0, 12) if rng.random() < 0.6 else 0.0
    if rng.random() < 0.25:
        angle += 90 * rng.integers(4)
    centre = [rng.integers(min(SIDE // 3, n // 2), max(n - SIDE // 3, n // 2) + 1) for n in size]
    warp = cv2.getRotationMatrix2D((float(centre[0]), float(centre[1])), angle, 1.0)
    warp[:, 2] += SIDE // 2 - np.array(centre)
    rgb, lines = (
        cv2.warpAffine(plane, warp, (SIDE, SIDE), borderMode=cv2.BORDER_REFLECT)
        for plane in (rgb, lines)
    )
    if rng.random() < 0.5:
        rgb, lines = cv2.flip(rgb, 1), cv2.flip(lines, 1)
    peak = LINE_SIGMA * math.sqrt(2 * math.pi)
    target = np.minimum(cv2.GaussianBlur(lines, (5, 5), LINE_SIGMA) * peak, 1)
    return _perturb_colours(rgb, rng), target


def _perturb_colours(rgb: NDArray[np.uint8], rng: np.random.Generator) -> NDArray[np.float32]:
    """Random gamma, saturation, channel order and contrast."""
    gamma = math.exp(rng.normal(0, 0.3))
    curve = (np.linspace(0, 1, 256) ** gamma).astype(np.float32)
    saturation = 0.0 if rng.random() < 0.05 else rng.uniform(0.5, 1.4)
    mix = saturation * np.eye(3) + (1 - saturation) / 3
    if rng.random() < 0.3:
        mix = mix[rng.permutation(3)]
    contrast = rng.uniform(0.55, 1.3) * rng.uniform(0.9, 1.1, (3, 1))
    offset = rng.normal(0, 0.15) - 1 + (1 - contrast) * rng.random()
    pixels = cv2.transform(cv2.LUT(rgb, curve), np.hstack([2 * contrast * mix, offset]))
    return np.clip(pixels, -1, 1)

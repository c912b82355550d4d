"""Edges from the colour gradient: no model and no training data."""

import cv2
import numpy as np
from numpy.typing import NDArray

from edgeboxes.edges.blur import blur_plane

_SIGMA, _RADIUS = 1.5, 6  # Removes most fine texture.
_SURROUND = 31  # An edge is normalized by the mean gradient in a square of this side.
_SURROUND_WEIGHT = 2.0
_FLOOR = 60.0  # Keeps noise in flat areas from being amplified.
_TEXTURE = 0.18  # About the contrast of ordinary texture, which is subtracted.
_CHANNEL_WEIGHTS = np.array([[1.0, 4.0, 4.0]], np.float32)  # Shadows change L, but not a or b.


def compute_gradient_strength(rgb: NDArray[np.uint8]) -> NDArray[np.float32]:
    planes = cv2.split(cv2.cvtColor(rgb, cv2.COLOR_RGB2Lab))
    lab = cv2.merge([blur_plane(plane.astype(np.float32), _SIGMA, _RADIUS) for plane in planes])
    dx, dy = cv2.Sobel(lab, -1, 1, 0), cv2.Sobel(lab, -1, 0, 1)
    gradient = np.sqrt(cv2.transform(dx * dx + dy * dy, _CHANNEL_WEIGHTS))
    surround = cv2.blur(gradient, (_SURROUND, _SURROUND))
    contrast = gradient / (gradient + _SURROUND_WEIGHT * surround + _FLOOR)
    return np.asarray(np.maximum(contrast - _TEXTURE, 0) / (1 - _TEXTURE), np.float32)

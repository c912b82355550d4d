"""Pasting labelled regions into other images.

Boundary datasets have few small objects in clutter, which proposals miss most.
"""

import math

import cv2
import numpy as np

from edgeboxes.training.edge_labels import Cutout, Example, compute_outline

_CUTOUT_COUNT_RANGE = (2, 8)  # In one image.
_LONGER_SIDE_RANGE = (35, 170)
_MAX_ENLARGEMENT = 1.2
_INNER_LINE_WEIGHT = 0.7  # A smaller object's inner lines would be drawn by fewer labellers.


def paste_cutouts(example: Example, cutouts: list[Cutout], rng: np.random.Generator) -> Example:
    rgb, lines = example.rgb.copy(), example.boundaries.copy()
    height, width = lines.shape
    for _ in range(rng.integers(*_CUTOUT_COUNT_RANGE, endpoint=True)):
        cutout = cutouts[rng.integers(len(cutouts))]
        side = math.exp(rng.uniform(*np.log(_LONGER_SIDE_RANGE)))
        scale = min(side / max(cutout.mask.shape), _MAX_ENLARGEMENT)
        h, w = (max(int(n * scale), 4) for n in cutout.mask.shape)
        if h + 2 >= height or w + 2 >= width:
            continue
        colours, inner_lines, opacity = (
            cv2.resize(plane, (w, h), interpolation=cv2.INTER_AREA)
            for plane in (cutout.rgb, cutout.boundaries, cutout.mask.astype(np.float32))
        )
        # As soft as a real outline, so that the network cannot tell a pasted one by its sharpness.
        opacity = cv2.GaussianBlur(opacity, (3, 3), 0.6, borderType=cv2.BORDER_CONSTANT)
        covered = np.pad(opacity > 0.5, 1).astype(np.uint8)
        interior = cv2.erode(covered, np.ones((5, 5), np.uint8), borderValue=0)

        x, y = rng.integers(1, width - w - 1), rng.integers(1, height - h - 1)
        background, line_patch = (
            rgb[y : y + h, x : x + w],
            lines[y - 1 : y + h + 1, x - 1 : x + w + 1],
        )
        background[:] = cv2.blendLinear(colours, background, opacity, 1 - opacity)
        line_patch *= 1 - covered
        line_patch += np.pad(inner_lines, 1) * interior * (_INNER_LINE_WEIGHT / scale)
        np.maximum(line_patch, compute_outline(covered), out=line_patch)
    return example._replace(rgb=rgb, boundaries=lines)

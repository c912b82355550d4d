"""Annotated objects in memory."""

import numpy as np

from edgeboxes.annotations import Objects


def make_objects(*boxes, ignored=None):
    boxes = np.array(boxes, float).reshape(-1, 4)
    areas = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    return Objects(boxes, areas, np.array(ignored or [False] * len(boxes), bool))

"""Thin edge maps with known geometry."""

import numpy as np

from edgeboxes.core.groups import group_edges
from edgeboxes.core.score import make_scorer
from edgeboxes.core.thin_edges import from_maps
from edgeboxes.parameters import Parameters


def make_blank_maps(width, height):
    return np.zeros((2, height, width), np.float32)


def draw_curve(maps, x, y, strength=1.0):
    """Add the curve through the closely spaced points `x`, `y`."""
    normal = (np.arctan2(np.gradient(y), np.gradient(x)) + np.pi / 2) % np.pi
    x, y = np.rint(x).astype(int), np.rint(y).astype(int)
    is_inside = (x >= 0) & (x < maps.shape[2]) & (y >= 0) & (y < maps.shape[1])
    maps[0, y[is_inside], x[is_inside]] = strength
    maps[1, y[is_inside], x[is_inside]] = normal[is_inside]
    return maps


def draw_arc(maps, x, y, radius, start=0.0, span=2 * np.pi, strength=1.0):
    t = np.linspace(start, start + span, 800)
    return draw_curve(maps, x + radius * np.cos(t), y + radius * np.sin(t), strength)


def make_random_maps(seed, width=90, height=70):
    """Crossing arcs with uneven strengths and angles, and some isolated pixels."""
    rng = np.random.default_rng(seed)
    maps = make_blank_maps(width, height)
    for _ in range(12):
        draw_arc(maps, *rng.uniform([0, 0, 3, 0, 1], [width, height, 25, 6, 7]))
    maps[0][rng.random((height, width)) < 0.005] = 0.6
    maps[0] *= rng.uniform(0.15, 1, (height, width))
    maps[1] = (maps[1] + rng.normal(0, 0.1, (height, width))) % np.pi
    return maps


def prepare_scorer(maps, **settings):
    parameters = Parameters(**settings)
    edges = from_maps(*maps, threshold=0.1)
    groups = group_edges(edges, parameters)
    return edges, groups, make_scorer(edges, groups, parameters.kappa)


def make_random_boxes(seed, count, width=90, height=70):
    rng = np.random.default_rng(seed)
    near = rng.integers(0, [width - 3, height - 3], (count, 2))
    return np.hstack([near, rng.integers(near + 3, [width + 1, height + 1])]).astype(np.int32)

import cv2
import numpy as np
import pytest

from edgeboxes.core.surround import compute_clutter, compute_colour_contrast
from edgeboxes.edges.colours import integrate_colours
from tests.support.edge_maps import make_random_boxes, make_random_maps, prepare_scorer


def make_mask(shape, box, quarters=0):
    """The pixels of `box`, grown on each side by so many quarters of its size."""
    (y, x), (x0, y0, x1, y1) = np.indices(shape), box
    across, down = (quarters * int(side / 4 + 0.5) for side in (x1 - x0, y1 - y0))
    return (x0 - across <= x) & (x < x1 + across) & (y0 - down <= y) & (y < y1 + down)


def test_clutter_equals_edge_density_in_ring():
    edges, groups, scorer = prepare_scorer(make_random_maps(0))
    magnitude = np.zeros((70, 90))
    magnitude[edges.y, edges.x] = edges.magnitude * (groups.pixel_groups >= 0)
    boxes = make_random_boxes(0, 50)
    rings = [magnitude[make_mask((70, 90), box, 1) & ~make_mask((70, 90), box)] for box in boxes]
    expected = [(ring.sum() + 2) / (ring.size + 100) for ring in rings]
    assert compute_clutter(scorer, boxes) == pytest.approx(expected, rel=2e-3)


def test_contrast_equals_distance_between_mean_colours():
    cells = np.random.default_rng(0).integers(0, 256, (35, 45, 3), np.uint8)
    lab = cv2.cvtColor(cells, cv2.COLOR_RGB2Lab)
    boxes = make_random_boxes(0, 50, 45, 35)
    expected = []
    for box in boxes:
        centre, whole, outer = (make_mask((35, 45), box, quarters) for quarters in (-1, 0, 1))
        expected.append(np.linalg.norm(lab[centre].mean(0) - lab[outer & ~whole].mean(0)))
    sums = integrate_colours(cells.repeat(2, axis=0).repeat(2, axis=1))
    assert compute_colour_contrast(sums, 2 * boxes) == pytest.approx(expected, rel=1e-5)

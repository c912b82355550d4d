import numpy as np
import pytest

from edgeboxes.edges.thinning import MARGIN, thin_edge_map
from tests import naive

Y, X = np.indices((80, 100))


def make_ridge(distance):
    return np.exp(-(distance**2) / 3).astype(np.float32)


@pytest.mark.parametrize("degrees", range(0, 180, 15))
def test_thinning_turns_ridge_into_connected_line_with_correct_normal(degrees):
    normal = np.radians(degrees)
    distance = (X - 50.2) * np.cos(normal) + (Y - 40.1) * np.sin(normal)
    edges = thin_edge_map(make_ridge(distance), 0.1, 2)
    inner = (abs(edges.x - 50) < 25) & (abs(edges.y - 40) < 25)
    assert abs(distance[edges.y, edges.x][inner]).max() < 0.8
    assert max(
        naive.compute_angle_difference(angle, normal) for angle in edges.angle[inner]
    ) < np.radians(4)
    along = edges.y - 40 if abs(np.cos(normal)) > 0.7 else edges.x - 50
    assert set(range(-20, 21)) <= set(along.tolist())


def test_thinning_keeps_ring_position_and_row_major_order():
    edges = thin_edge_map(make_ridge(np.hypot(X - 60, Y - 35) - 20), 0.1, 2)
    assert abs(np.hypot(edges.x - 60, edges.y - 35) - 20).max() < 0.8
    assert 110 < len(edges.x) < 170
    assert (np.diff(edges.y * 100 + edges.x) > 0).all()


def test_thinning_drops_weak_pixels_and_margin():
    edges = thin_edge_map(make_ridge(X - 20) + 0.1 * make_ridge(X - 70), 0.1, 2)
    assert set(edges.x.tolist()) == {20}
    assert edges.y.tolist() == list(range(MARGIN, 80 - MARGIN))


@pytest.mark.parametrize(("radius", "columns"), [(1, {40, 44}), (3, {40})])
def test_thinning_suppresses_weaker_ridge_within_radius(radius, columns):
    strength = np.float32((X == 40) + 0.5 * (X == 44))
    assert set(thin_edge_map(strength, 0.1, radius).x.tolist()) == columns

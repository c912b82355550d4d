import numpy as np
import pytest

from tests import naive
from tests.support.edge_maps import (
    draw_arc,
    draw_curve,
    make_blank_maps,
    make_random_maps,
    prepare_scorer,
)


def test_grouping_makes_one_group_of_straight_line():
    _, groups, _ = prepare_scorer(
        draw_curve(make_blank_maps(60, 40), np.linspace(5, 50, 200), np.full(200, 20.0), 0.5)
    )
    assert groups.bounds.tolist() == [[5, 20, 50, 20]]
    assert groups.magnitude.tolist() == [23.0]


def test_grouping_splits_circle_at_each_quarter_turn():
    _, groups, _ = prepare_scorer(draw_arc(make_blank_maps(100, 100), 50, 50, 40))
    assert (groups.magnitude > 10).sum() in (4, 5)


def test_grouping_drops_isolated_weak_group_and_merges_adjacent_one():
    maps = make_blank_maps(40, 20)
    maps[:, 5, 5:15] = [[0.9], [np.pi / 2]]
    maps[:, 5, 15] = 0.9, 0.0  # This turn ends the group, and leaves the next pixel over.
    maps[:, 5, 16] = maps[:, 15, 30] = 0.3, 0.0
    _, groups, _ = prepare_scorer(maps)
    assert groups.pixel_groups.tolist() == [0] * 12 + [-1]


@pytest.mark.parametrize("seed", range(4))
def test_groups_are_connected_with_correct_bounds_and_magnitude(seed):
    edges, groups, _ = prepare_scorer(make_random_maps(seed))
    for g, pixels in enumerate(naive.list_group_pixels(edges, groups.pixel_groups)):
        x, y, m, _ = np.array(pixels).T
        assert groups.bounds[g].tolist() == [x.min(), y.min(), x.max(), y.max()]
        assert groups.magnitude[g] == pytest.approx(m.sum(), rel=1e-5)
        assert m.sum() > 0.5
        touching = (abs(x - x[:, None]) <= 1) & (abs(y - y[:, None]) <= 1)
        assert np.linalg.matrix_power(touching, len(x)).all()


@pytest.mark.parametrize(("seed", "gamma"), [(0, 2.0), (1, 2.0), (2, 3.5), (3, 1.0)])
def test_affinities_follow_equation_1(seed, gamma):
    edges, groups, _ = prepare_scorer(make_random_maps(seed), gamma=gamma)
    owners = np.repeat(np.arange(len(groups.magnitude)), np.diff(groups.first_link))
    pairs = zip(owners.tolist(), groups.neighbour.tolist(), strict=True)
    actual = dict(zip(pairs, groups.affinity.tolist(), strict=True))
    expected = naive.compute_affinities(naive.list_group_pixels(edges, groups.pixel_groups), gamma)
    assert len(expected) > 20
    assert actual == pytest.approx(expected, abs=1e-3)


def test_grouping_keeps_every_pixel_of_solid_area():
    edges, groups, _ = prepare_scorer(make_blank_maps(200, 150) + 1)
    assert groups.magnitude.sum() == len(edges.x) == 200 * 150

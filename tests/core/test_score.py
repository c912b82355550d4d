import numpy as np
import pytest

from edgeboxes.core import score
from edgeboxes.core.rectangles import compute_group_weights
from tests import naive
from tests.support.edge_maps import (
    draw_arc,
    make_blank_maps,
    make_random_boxes,
    make_random_maps,
    prepare_scorer,
)


def compute_scores(scorer, boxes):
    enclosed = np.int32([naive.compute_enclosed_mass(scorer.rectangles, box) for box in boxes])
    return score.score_boxes(scorer, np.array(boxes, np.int32), enclosed)


@pytest.mark.parametrize(("seed", "kappa"), [(0, 1.5), (1, 1.5), (2, 1.5), (3, 1.0), (4, 2.0)])
def test_rectangle_scores_match_per_box_graph_walk(seed, kappa):
    edges, groups, scorer = prepare_scorer(make_random_maps(seed), kappa=kappa)
    members = naive.list_group_pixels(edges, groups.pixel_groups)
    affinity = naive.compute_affinities(members, 2.0)
    boxes = [*make_random_boxes(seed, 400).tolist(), [0, 0, 90, 70]]
    expected = np.array([naive.compute_score(members, affinity, box, kappa) for box in boxes])
    assert (expected > 0).sum() > 10
    # Compared as magnitudes, of which each pixel's is rounded to 1/1024.
    scale = np.array([((x1 - x0 + y1 - y0) / 2) ** kappa for x0, y0, x1, y1 in boxes])
    np.testing.assert_allclose(compute_scores(scorer, boxes) * scale, expected * scale, atol=0.03)


@pytest.mark.parametrize("seed", range(3))
def test_group_weights_follow_equation_2(seed):
    edges, groups, _ = prepare_scorer(make_random_maps(seed))
    members = naive.list_group_pixels(edges, groups.pixel_groups)
    affinity = naive.compute_affinities(members, 2.0)
    for box in make_random_boxes(seed, 40):
        expected = naive.compute_weights(members, affinity, box)
        np.testing.assert_allclose(compute_group_weights(groups, box), expected, atol=1e-3)


def test_score_is_higher_for_enclosed_contour_than_for_crossing_one():
    _, _, scorer = prepare_scorer(draw_arc(make_blank_maps(120, 100), 50, 50, 20))
    around, cutting, touching = compute_scores(
        scorer, [[29, 29, 72, 72], [39, 29, 82, 72], [30, 29, 73, 72]]
    )
    assert around > 0.4
    assert cutting < around / 3
    assert touching < around * 0.75


def test_mass_sums_fit_32_bits_on_huge_map():
    maps = make_blank_maps(2400, 2000)
    maps[:, 2:-2:2, 2:-2] = np.reshape([1, np.pi / 2], (2, 1, 1))
    _, _, scorer = prepare_scorer(maps)
    expected = (maps[0].sum() - maps[0, 500:1500, 600:1800].sum()) / 2200**1.5
    assert compute_scores(scorer, [[0, 0, 2400, 2000]])[0] == pytest.approx(expected, rel=2e-3)

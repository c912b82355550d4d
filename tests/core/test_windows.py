import numpy as np
import pytest

from edgeboxes.core.windows import find_best_windows, list_window_shapes
from tests import naive
from tests.support.edge_maps import make_random_maps, prepare_scorer


def search_windows(scorer, count, peak_preference=0.0, min_score=0.0):
    shapes = list_window_shapes(scorer.width, scorer.height, 0.65, (10, np.inf), 3.0)
    return find_best_windows(
        scorer,
        shapes,
        alpha=0.65,
        min_score=min_score,
        count=count,
        peak_preference=peak_preference,
    )


def test_window_shapes_span_area_and_aspect_ranges():
    w, h = list_window_shapes(500, 375, 0.65, (1000**0.5, np.inf), 3.0).T
    assert (w[0], h[0]) == (500, 375)
    assert (w * h).min() == pytest.approx(1000, rel=0.05)
    assert ((w / h).min(), (w / h).max()) == pytest.approx((1 / 3, 3), rel=0.05)


def test_window_shapes_respect_size_range():
    sizes = np.sqrt(list_window_shapes(500, 375, 0.65, (20, 64), 3.0).prod(axis=1))
    assert (sizes.min(), sizes.max()) == pytest.approx((20, 64), abs=1)


@pytest.mark.parametrize("seed", range(3))
def test_window_masses_match_reference(seed):
    _, _, scorer = prepare_scorer(make_random_maps(seed))
    boxes, enclosed, scores = search_windows(scorer, 100_000, min_score=0.01)
    assert len(boxes) > 300
    assert scores.min() > 0.01
    assert (boxes.min(axis=0)[:2].tolist(), boxes.max(axis=0)[2:].tolist()) == ([0, 0], [90, 70])
    assert enclosed.tolist() == [
        naive.compute_enclosed_mass(scorer.rectangles, box) for box in boxes
    ]


@pytest.mark.parametrize("count", [1, 7, 100])
def test_window_count_limit_keeps_highest_scores(count):
    _, _, scorer = prepare_scorer(make_random_maps(0))
    all_scores = np.sort(search_windows(scorer, 100_000).scores)
    np.testing.assert_allclose(
        np.sort(search_windows(scorer, count).scores), all_scores[-count:], rtol=1e-6
    )


def test_peak_preference_admits_lower_scoring_windows():
    _, _, scorer = prepare_scorer(make_random_maps(0))
    plain, peaks = (
        search_windows(scorer, 100).scores,
        search_windows(scorer, 100, peak_preference=10.0).scores,
    )
    assert peaks.max() == plain.max()
    assert peaks.min() < plain.min()

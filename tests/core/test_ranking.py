"""Each cue's direction, for two boxes that differ in one way, and the logistic model."""

import numpy as np
import pytest
from scipy.special import expit

from edgeboxes.core.ranking import (
    FEATURE_NAMES,
    FIRST_SEED_FEATURE,
    RankingModel,
    calibrate_scores,
    compute_edge_scores,
    compute_probabilities,
)
from edgeboxes.core.score import Candidates
from edgeboxes.core.sweep import sort_sides
from edgeboxes.edges.colours import integrate_colours
from edgeboxes.parameters import Parameters
from tests import naive
from tests.support.edge_maps import draw_arc, make_blank_maps, prepare_scorer

LEFT, RIGHT = [20, 30, 80, 90], [140, 30, 200, 90]


def compute_factors(maps, boxes, colours=None, **cue):
    """The factor that one cue gives each box."""
    _, _, scorer = prepare_scorer(maps)
    enclosed = np.int32([naive.compute_enclosed_mass(scorer.rectangles, box) for box in boxes])
    candidates = Candidates(np.int32(boxes), enclosed, np.ones(len(boxes), np.float32))
    return compute_edge_scores(scorer, sort_sides(scorer), candidates, colours, Parameters(**cue))


def draw_two_circles(right_radius=27):
    return draw_arc(draw_arc(make_blank_maps(220, 120), 50, 60, 27), 170, 60, right_radius)


def test_side_support_favours_contours_that_reach_the_sides():
    reaching, loose = compute_factors(draw_two_circles(12), [LEFT, RIGHT], side_support=1)
    assert reaching > 2 * loose


def test_clutter_demotes_box_with_edges_around_it():
    alone, crowded = compute_factors(
        draw_arc(draw_two_circles(), 170, 60, 44), [LEFT, RIGHT], clutter_penalty=1
    )
    assert alone > 2 * crowded


def test_colour_contrast_favours_box_of_its_own_colour():
    rgb = np.full((120, 220, 3), 128, np.uint8)
    rgb[30:90, 20:80] = 200, 0, 0
    red, grey = compute_factors(
        draw_two_circles(), [LEFT, RIGHT], integrate_colours(rgb), colour_contrast=1
    )
    assert red > 2 * grey


@pytest.mark.parametrize("sign", [1, -1])
def test_size_and_shape_preferences_follow_their_sign(sign):
    large, small = compute_factors(
        draw_two_circles(), [LEFT, [9, 9, 30, 30]], size_preference=sign / 2
    )
    tall, wide = compute_factors(
        draw_two_circles(), [[9, 9, 30, 90], [9, 9, 90, 30]], tall_preference=sign / 2
    )
    assert np.sign([large - small, tall - wide]).tolist() == [sign, sign]


@pytest.mark.parametrize("seed_weight", [0, 1, 1.5])
def test_probabilities_match_logistic_formula(seed_weight):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(len(FEATURE_NAMES), 50)).astype(np.float32)
    coefficients = rng.normal(size=(len(FEATURE_NAMES), 2)).astype(np.float32) / 2
    weights = np.where(np.arange(len(FEATURE_NAMES)) >= FIRST_SEED_FEATURE, seed_weight, 1)
    constants, slopes = coefficients.T * weights
    expected = expit(constants @ features + slopes @ features * features[1])
    actual = compute_probabilities(features, RankingModel(coefficients, None), seed_weight)
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_calibration_matches_formula():
    probabilities = np.float32([0.9, 0.5, 0.1, 1e-4])
    actual = calibrate_scores(probabilities**0.4, 0.4, np.float32([1.5, 0.8, 2]))
    np.testing.assert_allclose(
        actual, expit(1.5 + 0.8 * np.log(probabilities) + 2 * np.sqrt(probabilities)), rtol=1e-4
    )

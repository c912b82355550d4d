import numpy as np
import pytest

from edgeboxes.core.ranking import compute_side_support
from edgeboxes.core.recombination import MIN_NEIGHBOUR_IOU, recombine_boxes
from edgeboxes.core.refinement import refine_boxes
from edgeboxes.core.score import Candidates, score_boxes
from edgeboxes.core.sweep import sort_sides
from tests import naive
from tests.support.edge_maps import make_random_boxes, make_random_maps, prepare_scorer


def make_candidates(scorer, boxes):
    boxes = np.array(boxes, np.int32)
    enclosed = np.int32([naive.compute_enclosed_mass(scorer.rectangles, box) for box in boxes])
    return Candidates(boxes, enclosed, score_boxes(scorer, boxes, enclosed))


@pytest.mark.parametrize(("seed", "step", "last"), [(0, 0.1, 2.0), (1, 0.45, 0.5), (2, 0.2, 1.0)])
def test_refinement_matches_reference_that_rescores_every_move(seed, step, last):
    _, _, scorer = prepare_scorer(make_random_maps(seed))
    starts = make_random_boxes(seed, 80).tolist()
    actual = make_candidates(scorer, starts)
    refine_boxes(scorer, sort_sides(scorer), actual, first_step=step, min_step=last)

    def compute_score(box):
        return make_candidates(scorer, [box]).scores[0]

    boxes = [naive.refine_box(compute_score, box, (90, 70), step, last) for box in starts]
    assert boxes != starts
    for column, expected in zip(actual, make_candidates(scorer, boxes), strict=True):
        np.testing.assert_array_equal(column, expected)


@pytest.mark.parametrize("seed", [1, 2])
def test_recombination_takes_sides_from_neighbours_and_rescores(seed):
    _, _, scorer = prepare_scorer(make_random_maps(seed))
    boxes = np.array([8, 8, 82, 62]) + np.random.default_rng(seed).integers(-8, 9, (12, 4))
    boxes[1] = 1, 2, 30, 20
    recombined = recombine_boxes(scorer, sort_sides(scorer), make_candidates(scorer, boxes), 1)
    near = np.array([box for box in boxes if naive.compute_iou(box, boxes[0]) > MIN_NEIGHBOUR_IOU])
    assert (recombined.boxes[:, None] == near).any(axis=1).all()
    assert len(set(map(tuple, recombined.boxes)) - set(map(tuple, boxes))) > 3
    np.testing.assert_equal(recombined, make_candidates(scorer, recombined.boxes))


def test_side_support_is_minimum_mass_lost_by_moving_one_side_in():
    _, _, scorer = prepare_scorer(make_random_maps(0))
    boxes = [
        b for b in make_random_boxes(0, 400) if naive.compute_enclosed_mass(scorer.rectangles, b)
    ]
    actual = make_candidates(scorer, boxes)
    expected = []
    for box, whole in zip(boxes, actual.enclosed, strict=True):
        moves = np.diag(np.tile(((box[2:] - box[:2]) / 4 + 0.5).astype(int), 2) * [1, 1, -1, -1])
        expected.append(
            1 - max(naive.compute_enclosed_mass(scorer.rectangles, box + m) for m in moves) / whole
        )
    assert max(expected) > 0.1
    np.testing.assert_allclose(
        compute_side_support(scorer, sort_sides(scorer), actual, 0.25), expected, 1e-5
    )

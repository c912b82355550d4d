import numpy as np
import pytest

from edgeboxes.core.candidates import score_seeds
from edgeboxes.core.limits import Sizes
from edgeboxes.core.seeds import average_seeds, compute_seed_support, decode_seeds, select_seeds
from edgeboxes.core.sweep import sort_sides
from edgeboxes.parameters import Parameters
from tests import naive
from tests.support.edge_maps import make_random_boxes, make_random_maps, prepare_scorer

STRIDES = (8, 16, 32, 64)
DISTANCES = np.linspace(0.3, 3, 256, dtype=np.float32)
PROBABILITIES = np.linspace(0.01, 1, 256, dtype=np.float32)


def make_seeds(seed, width, height):
    """The decoded grid, and each level's cells as (x, y, box, score, confidence)."""
    rng = np.random.default_rng(seed)
    outputs = [
        rng.integers(0, 256, (-(-height // n), -(-width // n), 6), np.uint8) for n in STRIDES
    ]
    levels = []
    for output, stride in zip(outputs, STRIDES, strict=True):
        levels.append({})
        for row, column in np.ndindex(output.shape[:2]):
            centre = (np.array([column, row] * 2) + 0.5) * stride
            box = centre + stride * DISTANCES[output[row, column, :4]] * [-1, -1, 1, 1]
            box = [*np.maximum(box[:2], 0), *np.minimum(box[2:], [width, height])]
            levels[-1][column, row] = (box, *PROBABILITIES[output[row, column, 4:]])
    return decode_seeds(outputs, STRIDES, DISTANCES, PROBABILITIES, (width, height)), levels


def list_nearby_seeds(levels, box):
    """The 3×3 cells nearest to the box's centre, on two levels."""
    size = np.sqrt((box[2] - box[0]) * (box[3] - box[1]))
    first = sum(size > 7.5 * stride for stride in STRIDES[:2])
    for cells, stride in list(zip(levels, STRIDES, strict=True))[first : first + 2]:
        centre = np.add(box[:2], box[2:]) / 2 // stride
        low = np.maximum(np.minimum(centre - 1, np.array(max(cells)) - 2), 0)
        yield from (cell for key, cell in cells.items() if all((low <= key) & (key < low + 3)))


@pytest.mark.parametrize(("seed", "width", "height"), [(0, 300, 200), (1, 70, 250), (2, 9, 20)])
def test_support_and_averaging_match_reference(seed, width, height):
    seeds, levels = make_seeds(seed, width, height)
    boxes = make_random_boxes(seed, 25, width, height)
    expected_support, expected_averages = [], []
    for box in boxes:
        nearby, score, confidence = map(np.array, zip(*list_nearby_seeds(levels, box), strict=True))
        iou = np.array([naive.compute_iou(box, each) for each in nearby])
        expected_support.append([score @ iou**8, confidence @ iou**4, score.sum()])
        expected_averages.append(np.average([box, *nearby], 0, [1e-9, *score * iou**8]))
    np.testing.assert_allclose(compute_seed_support(seeds, boxes).T, expected_support, 1e-3, 1e-9)
    np.testing.assert_allclose(average_seeds(seeds, np.float32(boxes)), expected_averages, 1e-3)


def test_select_seeds_returns_highest_allowed_scores():
    seeds, levels = make_seeds(0, 100, 80)
    cells = [cell for level in levels for cell in level.values()]
    is_allowed = np.arange(len(cells)) % 3 == 0
    order = sorted(np.flatnonzero(is_allowed), key=lambda i: (cells[i][1], i), reverse=True)
    expected = [cells[i][0] for i in order]
    np.testing.assert_allclose(select_seeds(seeds, is_allowed, 20), expected[:20], 1e-5)
    assert len(select_seeds(seeds, is_allowed, 10_000)) == is_allowed.sum()


@pytest.mark.parametrize("seed", range(3))
def test_seed_masses_match_reference(seed):
    _, _, scorer = prepare_scorer(make_random_maps(seed))
    sizes, seeds = Sizes((90, 70), (90, 70)), make_seeds(seed, 90, 70)[0]
    boxes, enclosed, _ = score_seeds(scorer, sort_sides(scorer), seeds, sizes, Parameters(inset=1))
    assert np.count_nonzero(enclosed) > 30
    assert enclosed.tolist() == [naive.compute_enclosed_mass(scorer.rectangles, b) for b in boxes]

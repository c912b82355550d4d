import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from edgeboxes import boxes_from_edges, propose
from edgeboxes.errors import UsageError
from edgeboxes.evaluation.recall import compute_iou_matrix
from edgeboxes.parameters import PRESETS
from tests.support.edge_maps import draw_arc, make_blank_maps, make_random_maps
from tests.support.parameters import RANGES

EXAMPLE_IMAGES = sorted((Path(__file__).parents[1] / "examples" / "photographs").glob("*.jpg"))
COFFEE = next(path for path in EXAMPLE_IMAGES if path.stem == "coffee")


def assert_valid(actual, width, height):
    boxes, scores = actual
    assert (boxes.dtype, scores.dtype, boxes.shape) == (np.float32, np.float32, (len(scores), 4))
    assert (boxes == np.rint(boxes)).all()
    assert ((boxes >= 0) & (boxes <= [width, height, width, height])).all()
    assert (boxes[:, 2:] > boxes[:, :2]).all()
    assert len(np.unique(boxes, axis=0)) == len(boxes)
    assert (np.diff(scores) <= 0).all()
    assert (np.isfinite(scores) & (scores > 0)).all()


def propose_as_bytes(image):
    return b"".join(array.tobytes() for array in propose(image))


@pytest.mark.parametrize("preset", PRESETS)
def test_propose_returns_valid_boxes_for_each_preset(preset):
    actual = propose(COFFEE, preset=preset)
    assert_valid(actual, *Image.open(COFFEE).size)
    assert len(actual.boxes) >= min(300, PRESETS[preset].max_boxes)


@pytest.mark.parametrize(
    "settings",
    [{}, {"preset": "fast"}, {"preset": "objects"}, {"descriptors": "none"}, {"edges": "gradient"}],
    ids=str,
)
def test_scores_are_probabilities_outside_paper_presets(settings):
    scores = propose(COFFEE, **settings).scores
    assert 0 < scores[-1] < scores[0] / 2 and 0.1 < scores[0] <= 1


@pytest.mark.parametrize("edges", ["net", "gradient"])
@pytest.mark.parametrize("scale", [1, 3, 7])
def test_boxes_are_x_first_in_full_size_pixels(edges, scale):
    objects = np.array([[210, 30, 330, 100], [40, 90, 90, 200]]) * scale
    rgb = np.full((240 * scale, 400 * scale, 3), 215, np.uint8)
    for x0, y0, x1, y1 in objects:
        rgb[y0:y1, x0:x1] = 150, 30, 40
    boxes = propose(rgb, edges=edges, max_boxes=30).boxes
    assert (compute_iou_matrix(objects, boxes[:2]).max(axis=1) > 0.8).all()
    assert (compute_iou_matrix(objects, boxes).max(axis=1) > 0.87).all()


@pytest.mark.parametrize("count", [2000, 5000])
def test_propose_fills_list_when_max_boxes_exceeds_1000(count):
    assert len(propose(COFFEE, max_boxes=count).boxes) == count


def test_short_list_is_prefix_of_1000_boxes():
    np.testing.assert_array_equal(propose(COFFEE, max_boxes=30).boxes, propose(COFFEE).boxes[:30])


@pytest.mark.parametrize("size", [(1, 1), (2, 7), (32, 32), (33, 65), (20_000, 50), (3, 70_000)])
def test_propose_returns_valid_boxes_for_extreme_sizes(size):
    rgb = np.array(Image.open(COFFEE).resize(size))
    assert_valid(propose(rgb), *size)


@pytest.mark.parametrize("level", [0, 128, 255])
def test_propose_returns_no_boxes_for_blank_image(level):
    assert propose(np.full((100, 130, 3), level, np.uint8)).boxes.shape == (0, 4)


@pytest.mark.parametrize("name", RANGES)
def test_each_parameter_changes_result_and_is_valid_at_both_limits(name):
    image = Image.open(COFFEE).resize((200, 140))
    baseline = {"preset": "paper-70", "windows": 300, "descriptors": "net", "soft_overlap": 0.5}
    if name == "calibrated":  # Seeds imply it.
        baseline["descriptors"] = "none"
    low, high = (propose(image, **baseline | {name: limit}) for limit in RANGES[name])
    assert_valid(low, 200, 140)
    assert_valid(high, 200, 140)
    assert not np.array_equal(np.c_[low], np.c_[high])


@pytest.mark.parametrize("scale", [1, 4.3])
@pytest.mark.parametrize(
    ("size", "aspect"),
    [((16, 64), None), ((200, 220), None), ((0, 20), 1.5), (None, 1), ((100, np.inf), 1.2)],
)
def test_propose_fills_list_within_size_and_aspect_limits(size, aspect, scale):
    image = Image.open(COFFEE).resize((round(600 * scale), round(400 * scale)))
    min_size, max_size = np.multiply(size or (0, np.inf), scale)
    actual = propose(image, box_size=size and (min_size, max_size), box_aspect=aspect)
    assert_valid(actual, *image.size)
    sides = np.float64(actual.boxes[:, 2:] - actual.boxes[:, :2])
    assert len(sides) == 1000
    assert min_size**2 <= sides.prod(axis=1).min() <= sides.prod(axis=1).max() <= max_size**2
    assert (sides.max(axis=1) / sides.min(axis=1)).max() <= (aspect or np.inf)


def test_propose_returns_no_boxes_when_limits_exceed_image():
    assert propose(COFFEE, box_size=(900, 1000)).boxes.shape == (0, 4)


def test_box_size_finds_small_objects_in_large_image():
    rng = np.random.default_rng(0)
    rgb = np.array(Image.open(COFFEE).resize((3000, 3000)))
    corners = np.indices((6, 6)).reshape(2, -1).T * 450 + 300
    objects = np.hstack([corners, corners + rng.integers(20, 46, corners.shape)])
    for x0, y0, x1, y1 in objects:
        rgb[y0:y1, x0:x1] = 40, 130, 220
    by_gradient, by_network = (
        compute_iou_matrix(objects, propose(rgb, box_size=(16, 64), edges=edges).boxes).max(axis=1)
        for edges in ("gradient", "net")
    )
    assert by_gradient.min() > 0.7
    # The network was trained on photographs, and localizes flat squares less well.
    assert (by_network > 0.5).sum() >= len(objects) - 1 and by_network.mean() > 0.75


def test_boxes_are_independent_of_threads_and_call_order():
    expected = [propose_as_bytes(path) for path in EXAMPLE_IMAGES]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(propose_as_bytes, EXAMPLE_IMAGES[::-1] * 3)) == expected[::-1] * 3


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_boxes_are_identical_in_worker_processes(method):
    expected = [propose(path) for path in EXAMPLE_IMAGES]
    with multiprocessing.get_context(method).Pool(2) as pool:
        actual = pool.map_async(propose, EXAMPLE_IMAGES).get(timeout=300)
    np.testing.assert_equal(actual, expected)


def test_boxes_are_identical_with_jit_disabled(tmp_path):
    """As plain Python, an index out of bounds raises."""
    rgb = np.array(Image.open(COFFEE).resize((90, 60)))
    np.save(tmp_path / "rgb.npy", rgb)
    program = (
        "import edgeboxes, numpy as np;"
        "np.save('boxes.npy', edgeboxes.propose(np.load('rgb.npy'), max_boxes=20).boxes)"
    )
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "boxes.npy"), propose(rgb).boxes[:20])


def test_boxes_from_edges_ranks_closed_contour_first():
    maps = draw_arc(make_blank_maps(200, 120), 140, 50, 30)
    draw_arc(maps, 0, 200, 130)
    actual = boxes_from_edges(*maps)
    assert_valid(actual, 200, 120)
    assert compute_iou_matrix(actual.boxes[0], [110, 20, 171, 81]) > 0.85


def test_boxes_from_edges_accepts_any_layout_without_modifying_input():
    magnitude, orientation = make_random_maps(0)
    expected = boxes_from_edges(magnitude, orientation).boxes
    other = np.asfortranarray(magnitude, np.float64), np.where(magnitude > 0, orientation, np.nan)
    np.testing.assert_array_equal(boxes_from_edges(*other).boxes, expected)
    np.testing.assert_array_equal([magnitude, orientation], make_random_maps(0))


@pytest.mark.parametrize(
    ("magnitude", "orientation", "message"),
    [
        (np.ones((5, 6)), np.ones((6, 5)), "one shape"),
        (np.ones((5, 6, 3)), np.ones((5, 6, 3)), "H×W"),
        (np.full((5, 6), 255), np.ones((5, 6)), "0 to 1"),
        (np.full((5, 6), np.nan), np.ones((5, 6)), "0 to 1"),
        (np.ones((5, 6)), np.full((5, 6), 90), "radians"),
        (np.ones((5, 6)), np.full((5, 6), np.nan), "radians"),
        (np.ones((1, 40_000)), np.ones((1, 40_000)), "32,000"),
    ],
)
def test_boxes_from_edges_rejects_invalid_maps(magnitude, orientation, message):
    with pytest.raises(UsageError, match=message):
        boxes_from_edges(magnitude, orientation)

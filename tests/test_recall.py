"""Lower bounds on recall for the example photographs. Their boxes below are model-labelled."""

from pathlib import Path

import numpy as np
import pytest

from edgeboxes import propose
from edgeboxes.evaluation.recall import compute_first_hit_ranks, compute_iou_matrix

EXAMPLE_IMAGES = Path(__file__).parents[1] / "examples" / "photographs"
OBJECTS = {
    "astronaut": {
        "woman": [20, 15, 365, 512],
        "helmet": [280, 343, 512, 512],
        "shuttle": [355, 0, 460, 285],
        "flag": [0, 0, 95, 512],
        "badge": [133, 348, 210, 425],
    },
    "camera": {
        "man": [0, 63, 335, 512],
        "camera": [258, 138, 330, 188],
        "tripod": [230, 185, 405, 512],
    },
    "cat": {"cat": [0, 0, 400, 300], "eye": [135, 86, 206, 146]},
    "coffee": {
        "cup": [172, 18, 411, 305],
        "saucer": [77, 75, 480, 390],
        "spoon": [325, 66, 425, 327],
    },
    "rocket": {"rocket": [306, 127, 338, 408], "tower": [560, 0, 640, 427]},
}


def compute_hit_ranks(**settings):
    """For each image, object and IoU threshold, how many boxes it takes to find it."""
    return [
        compute_first_hit_ranks(
            propose(EXAMPLE_IMAGES / f"{name}.jpg", **settings).boxes, list(objects.values())
        )
        for name, objects in OBJECTS.items()
    ]


@pytest.mark.parametrize(
    ("settings", "minimum"),
    [({}, 0.72), ({"preset": "fast"}, 0.68), ({"edges": "gradient"}, 0.68)],
    ids=["default", "fast", "gradient"],
)
def test_average_recall_reaches_minimum_on_examples(settings, minimum):
    assert (np.vstack(compute_hit_ranks(**settings)) <= 1000).mean() >= minimum


def test_seeds_make_first_box_an_object():
    firsts = [
        sum(each.min() == 1 for each in compute_hit_ranks(descriptors=d)) for d in ("none", "net")
    ]
    assert firsts[1] >= 4
    recalls = [(np.vstack(compute_hit_ranks(descriptors=d)) <= 10).mean() for d in ("none", "net")]
    assert recalls[0] < recalls[1]


def test_objects_preset_returns_30_distinct_boxes():
    assert (np.vstack(compute_hit_ranks(preset="objects"))[:, 0] <= 30).sum() >= 10
    boxes = propose(EXAMPLE_IMAGES / "astronaut.jpg", preset="objects").boxes
    assert len(boxes) == 30
    assert np.triu(compute_iou_matrix(boxes, boxes), 1).max() < 0.5

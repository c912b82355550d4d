"""Rows with seeded random boxes, for tests of the reader."""

import numpy as np

from edgeboxes.store.writer import Row


def make_row(index, box_count=None):
    rng = np.random.default_rng(index)
    box_count = index % 7 * 3 if box_count is None else box_count
    boxes = rng.integers(0, 70_000, (box_count, 4))
    scores = np.sort(rng.random(box_count, np.float32))[::-1]
    key = f"{'zéA'[index % 3]}/{index}.jpg"
    return Row(key, 100 + index, 50, boxes, scores, image_id=str(1000 - index))


def assert_equal_proposals(actual, expected, max_boxes=None):
    assert actual.key == expected.key
    assert (actual.width, actual.height) == (expected.width, expected.height)
    assert actual.boxes.dtype == actual.scores.dtype == np.float32
    np.testing.assert_array_equal(actual.boxes, expected.boxes[:max_boxes])
    np.testing.assert_array_equal(actual.scores, expected.scores[:max_boxes])

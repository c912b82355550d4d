import math

import numpy as np
import pytest

from edgeboxes.evaluation.recall import IOU_THRESHOLDS, compute_iou_matrix, compute_recall
from tests.support.objects import make_objects

DISTANT_BOX = [900, 900, 910, 910]


def test_iou_uses_continuous_coordinates():
    others = [[0, 0, 10, 20], [5, 0, 15, 20], [10, 0, 20, 20], [3, 3, 3, 3]]
    assert compute_iou_matrix([[0, 0, 10, 20]], others).tolist() == [[1, 1 / 3, 0, 0]]


@pytest.mark.parametrize("percent", range(50, 100, 5))
def test_recall_counts_iou_equal_to_threshold(percent):
    recall = compute_recall([([[0, 0, percent, 10]], make_objects([0, 0, 100, 10]))])
    expected = [threshold <= percent for threshold in range(50, 100, 5)]
    assert [recall.get_recall(iou) for iou in IOU_THRESHOLDS] == expected


def test_recall_metrics_equal_manually_computed_values():
    small, medium, large = [0, 0, 10, 10], [100, 0, 150, 50], [0, 100, 200, 300]
    # Box 1 equals the small object, and box 10 has IoU 0.72 with the medium one.
    first = [small, *[DISTANT_BOX] * 8, [100, 0, 136, 50]], make_objects(small, medium, large)
    failed = np.empty((0, 4)), make_objects(large)
    recall = compute_recall([first, failed])

    assert len(recall) == 4
    assert [recall.get_recall(*at) for at in ((0.7, 9), (0.7, 10), (0.75, 10))] == [0.25, 0.5, 0.25]
    assert recall.get_average_recall(10) == (10 + 5) / 40
    assert [recall.get_required_box_count(value) for value in (0.25, 0.5, 0.75)] == [1, 10, None]
    assert recall.get_area_under_curve(0.7, 1000) == pytest.approx((1 + 2 / 3) / 4)
    sizes = "small", "medium", "large"
    assert [recall.select_size(size).get_average_recall() for size in sizes] == [1, 0.5, 0]


def test_recall_excludes_ignored_objects():
    objects = make_objects([0, 0, 10, 10], DISTANT_BOX, ignored=[False, True])
    recall = compute_recall([([[0, 0, 10, 10]], objects)])
    assert (len(recall), recall.get_average_recall()) == (1, 1)


def test_recall_is_undefined_without_objects():
    recall = compute_recall([([DISTANT_BOX], make_objects())])
    assert math.isnan(recall.get_average_recall())
    assert recall.get_required_box_count(0.5) is None


def test_first_box_precision_counts_each_image_with_objects_once():
    box, iou_50, iou_40 = [0, 0, 10, 10], [0, 0, 10, 5], [0, 0, 10, 4]
    images = [
        ([iou_50], make_objects(box, box, DISTANT_BOX)),
        ([iou_40, box], make_objects(box)),
        ([box], make_objects(box, DISTANT_BOX, ignored=[True, False])),
        (np.empty((0, 4)), make_objects(box)),
        ([box], make_objects()),
    ]
    assert compute_recall(images).get_first_box_precision() == 1 / 4

import math

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from edgeboxes.evaluation.precision import compute_precision, match_boxes
from edgeboxes.evaluation.recall import IOU_THRESHOLDS
from tests.support.objects import make_objects

CAT, DOG, BACKGROUND = [0, 0, 10, 10], [20, 0, 30, 10], [50, 50, 60, 60]


def test_object_matches_only_highest_scoring_box():
    matches = match_boxes([CAT, CAT, [0, 0, 10, 6]], [0.2, 0.5, 0.9], make_objects(CAT))
    assert matches.is_hit[:, 0].tolist() == [False, False, True]
    assert matches.is_hit[:, -1].tolist() == [False, True, False]


@pytest.mark.parametrize(("crowds", "expected"), [(False, [1, 1, 0]), (True, [1, 1, 1])])
def test_ignored_object_absorbs_boxes_and_only_crowd_absorbs_parts(crowds, expected):
    objects = make_objects(CAT, ignored=[True])
    matches = match_boxes([CAT, CAT, [0, 0, 2, 2]], [3, 2, 1], objects, crowds)
    assert matches.is_ignored[:, 0].tolist() == expected
    assert not matches.is_hit.any()


def test_precision_metrics_equal_manually_computed_values():
    precision = compute_precision(
        [
            ([CAT, CAT, DOG], [0.9, 0.8, 0.3], make_objects(CAT, DOG)),
            ([BACKGROUND], [0.5], make_objects(CAT, DOG)),
        ]
    )
    assert precision.get_score_threshold(1) == pytest.approx(0.8)
    assert math.isnan(precision.get_score_threshold(3))
    assert [precision.get_precision(0.5, score) for score in (0.9, 0.5, 0)] == [1, 1 / 3, 1 / 2]
    assert [precision.get_recall(0.5, score) for score in (0.9, 0)] == [1 / 4, 1 / 2]
    assert precision.get_average_precision() == pytest.approx((26 + 25 / 2) / 101)


def test_precision_without_boxes_or_objects():
    no_boxes = compute_precision([([], [], make_objects(CAT))])
    assert no_boxes.get_average_precision() == 0 and math.isnan(no_boxes.get_precision())
    no_objects = compute_precision([([CAT], [1], make_objects())])
    assert no_objects.get_precision() == 0 and math.isnan(no_objects.get_average_precision())


def make_coco(images):
    """`images` has a list of (box, other fields) for each image."""
    annotations = [
        {"image_id": index, "category_id": 1, "bbox": [x0, y0, x1 - x0, y1 - y0], "area": 1} | rest
        for index, image in enumerate(images)
        for (x0, y0, x1, y1), rest in image
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in range(len(images))],
        "categories": [{"id": 1}],
        "annotations": [fields | {"id": index} for index, fields in enumerate(annotations, 1)],
    }
    coco.createIndex()
    return coco


@pytest.mark.parametrize("seed", range(3))
def test_average_precision_equals_pycocotools_with_overlaps_crowds_and_ties(seed):
    rng, images = np.random.default_rng(seed), []
    for _ in range(15):
        corners = rng.integers(0, 25, (6, 2))
        objects = np.hstack([corners, corners + rng.integers(20, 40, (6, 2))])
        boxes = objects[rng.integers(0, 6, 40)] + rng.integers(-5, 6, (40, 4))
        ignored = (rng.random(6) < 0.1).tolist()
        images.append(
            (boxes, rng.integers(0, 20, 40) / 20, make_objects(*objects, ignored=ignored))
        )
    truth = make_coco(
        [
            [(box, {"iscrowd": int(flag)}) for box, flag in zip(o.boxes, o.ignored, strict=True)]
            for *_, o in images
        ]
    )
    detections = make_coco(
        [
            [(box, {"score": score}) for box, score in zip(boxes.tolist(), scores, strict=True)]
            for boxes, scores, _ in images
        ]
    )
    evaluation = COCOeval(truth, detections, "bbox")
    evaluation.params.iouThrs = np.array(IOU_THRESHOLDS)
    evaluation.evaluate()
    evaluation.accumulate()
    expected = evaluation.eval["precision"][:, :, 0, 0, -1].mean(axis=1)

    precision = compute_precision(images, crowds=True)
    assert expected[0] > 0.2
    np.testing.assert_allclose(list(map(precision.get_average_precision, IOU_THRESHOLDS)), expected)
    expected_recalls = evaluation.eval["recall"][:, 0, 0, -1]
    np.testing.assert_allclose(list(map(precision.get_recall, IOU_THRESHOLDS)), expected_recalls)

import numpy as np
import pytest

from edgeboxes.core.nms import apply_nms
from tests import naive
from tests.support.edge_maps import make_random_boxes


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("beta", "eta", "soft_overlap", "part_penalty"),
    [
        (0.75, 1.0, 1.0, 0),
        (0.3, 1.0, 1.0, 0),
        (0.9, 0.99, 1.0, 0),
        (1.0, 1.0, 0.4, 0),
        (0.8, 0.995, 0.0, 0),
        (0.5, 1.0, 0.3, 0.6),
        (1.0, 1.0, 1.0, 0.3),
    ],
)
def test_nms_matches_pairwise_reference(seed, beta, eta, soft_overlap, part_penalty):
    boxes = make_random_boxes(seed, 700, 300, 200)
    boxes[-50:] = boxes[:50]
    scores = np.random.default_rng(seed).uniform(0.01, 1, len(boxes)).astype(np.float32)
    rule = {
        "max_boxes": 300,
        "beta": beta,
        "eta": eta,
        "soft_overlap": soft_overlap,
        "part_penalty": part_penalty,
    }
    selected, priorities = apply_nms(boxes, scores, **rule)
    expected = naive.apply_nms(boxes.tolist(), scores.tolist(), **rule)
    assert selected.tolist() == [index for index, _ in expected]
    np.testing.assert_allclose(priorities, [priority for _, priority in expected], rtol=1e-4)


def test_nms_removes_identical_boxes_when_suppression_is_disabled():
    boxes = np.int32([[0, 0, 10, 10]] * 3 + [[0, 0, 10, 11]])
    scores = np.float32([1, 3, 2, 1])
    selected, _ = apply_nms(boxes, scores, max_boxes=9, beta=1.0, eta=1.0, soft_overlap=1.0)
    assert selected.tolist() == [1, 3]

"""Boxes never change unless `ALGORITHM_REVISION` does, or an update would mix two kinds of rows.

After raising it, record the new boxes with `python -m tests.test_revision`.
"""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from edgeboxes import propose
from edgeboxes.parameters import ALGORITHM_REVISION, PRESETS

RECORD = Path(__file__).with_name("revision.json")
EXAMPLE_IMAGES = Path(__file__).parents[1] / "examples" / "photographs"
CASES = {
    **{name: {"preset": name} for name in PRESETS},
    "gradient": {"edges": "gradient"},
    "reduced": {"working_pixels": 100_000},
    "limits": {"box_size": (30, 90), "box_aspect": 2},
}


def iter_rounded_proposals(case):
    for name in ("astronaut", "coffee", "rocket"):
        boxes, scores = propose(EXAMPLE_IMAGES / f"{name}.jpg", **CASES[case])
        pairs = zip(boxes.astype(int).tolist(), scores.tolist(), strict=True)
        yield [(",".join(map(str, box)), float(f"{score:.3g}")) for box, score in pairs]


@pytest.mark.parametrize("case", CASES)
def test_boxes_match_recorded_revision(case):
    record = json.loads(RECORD.read_text())
    assert record["revision"] == ALGORITHM_REVISION, "record this revision's boxes"
    same = [
        actual.get(box) == pytest.approx(score, rel=0.02)
        for actual, recorded in zip(
            map(dict, iter_rounded_proposals(case)), record[case], strict=True
        )
        for box, score in recorded.items()
    ]
    assert np.mean(same) >= 0.99, "the boxes changed: raise ALGORITHM_REVISION"


if __name__ == "__main__":
    if RECORD.exists() and json.loads(RECORD.read_text())["revision"] >= ALGORITHM_REVISION:
        sys.exit("This revision is recorded already: raise ALGORITHM_REVISION first.")
    samples = {
        case: [dict(each[:10] + each[10::50]) for each in iter_rounded_proposals(case)]
        for case in CASES
    }
    RECORD.write_text(json.dumps({"revision": ALGORITHM_REVISION, **samples}) + "\n")

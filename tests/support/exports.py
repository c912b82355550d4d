"""Rows for the export tests. Expected values are derived from a 60×40 image."""

import numpy as np

from edgeboxes.store.writer import Row
from tests.support.annotations import write_coco, write_voc

# The whole image; columns 10 to 29 of rows 5 to 24; the bottom right pixel.
BOXES = np.array([[0, 0, 60, 40], [10, 5, 30, 25], [59, 39, 60, 40]])
SCORES = np.array([0.75, 0.5, 0.125], np.float32)
# BOXES after the 90-degree clockwise rotation of EXIF orientation 6.
ROTATED_BOXES = [[0, 0, 40, 60], [15, 10, 35, 30], [0, 59, 1, 60]]
OTHER_BOXES = np.array([[1, 2, 3, 4], [1, 2, 5, 6], [1, 2, 7, 8], [1, 2, 9, 10]])
ROWS = [
    Row("000005.jpg", 80, 90, OTHER_BOXES, np.ones(4)),
    Row("000012.jpg", 60, 40, BOXES, SCORES),
]
FAILED_ROW = Row("3.jpg", error="truncated", error_kind="corrupt")
# In the reverse order of ROWS.
LABELS = {"000012": (60, 40, [(10, 5, 30, 25)]), "000005": (80, 90, [])}


def make_row(key, boxes=BOXES, **fields):
    return Row(key, 60, 40, np.array(boxes), SCORES[: len(boxes)])._replace(**fields)


def write_coco_annotations(directory, labels=LABELS):
    """Return the options that name the annotations, whose ids are 77 and 31."""
    images = {f"{stem}.jpg": image for stem, image in labels.items()}
    return "--annotations", write_coco(directory / "coco.json", images, [77, 31][: len(labels)])


def write_voc_annotations(directory, labels=LABELS):
    return "--annotations", write_voc(directory / "voc", labels), "--split", "train"


def read_tree(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}

import numpy as np
import pytest
from PIL import Image, ImageOps

from edgeboxes.image.orientation import (
    transform_boxes,
    transform_to_annotated_size,
)
from edgeboxes.store.reader import ImageProposals


@pytest.mark.parametrize("tag", range(1, 9))
def test_transform_boxes_matches_pillow_transposition(tag):
    stored = Image.new("L", (60, 40))
    stored.paste(255, (5, 8, 21, 15))
    stored.getexif()[0x0112] = tag
    upright = ImageOps.exif_transpose(stored)
    for first in (stored, upright):
        boxes = np.float32([first.getbbox()])
        start = ImageProposals("a", boxes, np.ones(1), *first.size, None, tag, first is upright)
        for orientation, image in ((1, stored), (tag, upright)):
            moved = transform_boxes(start, orientation)
            assert (*moved.boxes[0], moved.width, moved.height) == (*image.getbbox(), *image.size)
        assert transform_to_annotated_size(start, (start.width, start.height)) is start
        assert (transform_to_annotated_size(start, (start.height, start.width)) is None) == (
            tag < 5
        )

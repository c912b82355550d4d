"""Loader frames, compared with what OpenCV and Pillow load."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from edgeboxes.exporting.orientation import FrameError, get_loader_frame
from edgeboxes.image.decode import decode_image
from tests.support.images import encode_image, make_image, make_xmp


def make_index_row(data, exif="apply"):
    return decode_image(data, working_pixels=1 << 20, exif=exif)._asdict() | {"key": "a"}


def encode_tagged_image(format, tag_location, tag=6):
    options = {"orientation": tag} if tag_location == "exif" else {"xmp": make_xmp(tag)}
    return encode_image(make_image(0, 60, 40), format, **options)


LOADERS = {
    "opencv": lambda data: cv2.imdecode(np.frombuffer(data, np.uint8), 1).shape[1::-1],
    "pillow": lambda data: Image.open(io.BytesIO(data)).convert("RGB").size,
    "detectron2": lambda data: ImageOps.exif_transpose(Image.open(io.BytesIO(data))).size,
}


@pytest.mark.parametrize(
    ("format", "tag_location", "supported_loaders"),
    [
        ("JPEG", "exif", "opencv pillow detectron2 any"),
        ("PNG", "exif", "pillow detectron2"),
        ("WEBP", "exif", "pillow detectron2"),
        ("AVIF", "exif", "opencv pillow detectron2"),
        ("TIFF", "exif", "pillow"),
        ("JPEG", "xmp", "opencv pillow mixed"),
        ("WEBP", "xmp", "opencv pillow mixed"),
    ],
)
@pytest.mark.parametrize("exif", ["apply", "ignore"])
def test_frame_matches_loader_or_raises(format, tag_location, supported_loaders, exif):
    data = encode_tagged_image(format, tag_location)
    row = make_index_row(data, exif)
    for loader in (*LOADERS, "any", "mixed"):
        if loader not in supported_loaders.split():
            with pytest.raises(FrameError, match=f"is rotated .*{tag_location.upper()}"):
                get_loader_frame(loader, row, None)
        else:
            size = LOADERS.get(loader, LOADERS["opencv"])(data)
            assert get_loader_frame(loader, row, None) == (1 if size == (60, 40) else 6, *size)


def test_annotated_size_resolves_ambiguity_but_does_not_override_loader():
    webp = make_index_row(encode_tagged_image("WEBP", "exif"))
    assert get_loader_frame("opencv", webp, (60, 40)) == (1, 60, 40)
    assert get_loader_frame("opencv", webp, (40, 60)) == (6, 40, 60)
    assert get_loader_frame(
        "detectron2", make_index_row(encode_tagged_image("JPEG", "xmp", 8)), (40, 60)
    ) == (8, 40, 60)
    assert get_loader_frame("annotations", webp, None) == (6, 40, 60)
    assert get_loader_frame("annotations", webp, (60, 40)) == (1, 60, 40)
    for loader, row, size, expected in [
        ("pillow", webp, (40, 60), "is 60×40, but 40×60 in the annotations: the trainer ignores"),
        ("detectron2", webp, (60, 40), "is 40×60, but 60×40 in the annotations: .* applies"),
        ("opencv", webp, (80, 60), "is 40×60, but 80×60 in the annotations$"),
        ("opencv", make_index_row(encode_tagged_image("WEBP", "exif", 3)), (60, 40), "is rotated"),
        # Rotated twice, it has the stored size but is upside down.
        ("detectron2", make_index_row(encode_tagged_image("TIFF", "exif")), (60, 40), "is rotated"),
    ]:
        with pytest.raises(FrameError, match=expected):
            get_loader_frame(loader, row, size)


def test_format_defaults_to_suffix_of_key():
    row = {"width": 40, "height": 60, "exif_orientation": 6, "exif_applied": True}
    assert get_loader_frame("pillow", row | {"key": "a.TIF"}, None).orientation == 6
    assert get_loader_frame("pillow", row | {"key": "a.jpg"}, None).orientation == 1

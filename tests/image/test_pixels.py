"""Arrays are read like files, and downscaling does not shift their content."""

import zlib

import numpy as np
import pytest

from edgeboxes.errors import UsageError
from edgeboxes.image import pixels
from edgeboxes.image.decode import decode_image, load_image
from tests.support.images import encode_image, make_image

RGB = make_image(1, 64, 48)
GREY = RGB[..., 0]
OPAQUE = np.full_like(GREY, 255)


@pytest.mark.parametrize(
    ("array", "expected"),
    [
        (RGB[::-1, ::-1], RGB[::-1, ::-1]),
        (np.asfortranarray(RGB), RGB),
        (RGB / 255, RGB),
        (RGB.astype(np.uint16) * 257, RGB),
        (RGB.tolist(), RGB),
        (np.dstack([RGB, OPAQUE]), RGB),
        (np.dstack([RGB.astype(np.uint16) * 16, OPAQUE.astype(np.uint16) * 257]), RGB),
        (GREY, GREY[..., None]),
        (GREY[..., None], GREY[..., None]),
        (np.dstack([GREY, OPAQUE]), GREY[..., None]),
        (GREY > 128, 255 * (GREY[..., None] > 128)),
    ],
)
def test_unambiguous_array_is_converted_to_rgb(array, expected):
    decoded = load_image(array, working_pixels=10_000)
    assert decoded.rgb.shape == (48, 64, 3) and decoded.rgb.dtype == np.uint8
    assert decoded.rgb.flags.c_contiguous and (decoded.rgb == expected).all()


@pytest.mark.parametrize(
    ("array", "hint"),
    [
        (RGB.transpose(2, 0, 1), "moveaxis"),
        (RGB.astype(np.float32), "divide by 255"),
        (RGB / 127.5 - 1, "normalisation"),
        (np.where(RGB > 128, np.nan, 0.5), "NaN"),
        (RGB.astype(int) * 300, "pass uint8"),
        (RGB[None], "not one image"),
        (RGB[:0], "not one image"),
        (np.zeros((9, 9, 5), np.uint8), "not one image"),
        (None, "NoneType is not an image"),
    ],
)
def test_ambiguous_array_raises_with_hint(array, hint):
    with pytest.raises(UsageError, match=hint):
        load_image(array, working_pixels=10_000)


def test_plan_downscale_bounds_size_and_keeps_aspect_ratio():
    rng = np.random.default_rng(0)
    for width, height, working in np.exp(rng.uniform(0, 12.5, (3000, 3))).astype(int).tolist():
        working += 1024
        _, (w, h) = pixels.plan_downscale((width, height), working)
        assert 1 <= w <= width and 1 <= h <= height and w * h <= working
        if min(w, h) > 30 and width * height > working:
            assert w * h >= 0.6 * working and w / h == pytest.approx(width / height, rel=0.04)


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
@pytest.mark.parametrize("size", [(331, 257), (640, 480), (1001, 777), (2500, 1900), (4001, 150)])
def test_downscaling_shifts_object_by_less_than_one_pixel(format, size, monkeypatch):
    monkeypatch.setattr(pixels, "STRIP_PIXELS", 50_000)
    width, height = size
    canvas = np.zeros((height, width), np.uint8)
    x0, y0, x1, y1 = width * 6 // 10, height // 2, width * 9 // 10, height * 8 // 10
    canvas[y0:y1, x0:x1] = 255
    decoded = (
        decode_image(encode_image(canvas, format), working_pixels=19_200).rgb[..., 0].astype(float)
    )
    for axis, centre in ((0, (x0 + x1) / 2 / width), (1, (y0 + y1) / 2 / height)):
        profile = decoded.sum(axis=axis)
        centroid = np.average(np.arange(len(profile)) + 0.5, weights=profile)
        assert centroid == pytest.approx(centre * len(profile), abs=1)


def test_interpolation_gives_same_bytes_on_every_processor():
    rgb = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)
    assert zlib.crc32(load_image(rgb, working_pixels=200_000).rgb) == 4026763625

"""Files of every format and orientation decode to the upright RGB image."""

import io
import struct
from types import ModuleType

import cv2
import numpy as np
import pytest
from PIL import Image

import edgeboxes
from edgeboxes.errors import ImageError
from edgeboxes.image.decode import MAX_PIXELS, decode_image, load_image
from tests.support.images import encode_image, make_image, make_jpeg, make_png_header

RGB = make_image(3, 160, 120)
IMAGE = Image.fromarray(RGB)
GREY = np.asarray(IMAGE.convert("L"))
OTHER = Image.fromarray(make_image(4, 160, 120))
BILEVEL = IMAGE.convert("1", dither=Image.Dither.NONE)
PALETTE = IMAGE.quantize(dither=Image.Dither.NONE)
LARGE_WORKING_PIXELS = 1 << 20


def encode_16_bit(suffix, scale):
    return cv2.imencode(suffix, RGB[..., ::-1].astype(np.uint16) * scale)[1].tobytes()


def to_rgb_array(image):
    image = image if isinstance(image, Image.Image) else Image.fromarray(image)
    return np.asarray(image.convert("RGB"))


def compute_mean_difference(first, second):
    assert first.shape == second.shape
    return np.abs(first.astype(int) - second).mean()


FORMATS = {
    "progressive JPEG": (encode_image(RGB, quality=95, progressive=True), RGB),
    "CMYK JPEG": (encode_image(IMAGE.convert("CMYK"), quality=95), RGB),
    "grey JPEG": (encode_image(GREY, quality=95), GREY),
    "multi-image JPEG": (
        encode_image(RGB, "MPO", save_all=True, append_images=[OTHER], quality=95),
        RGB,
    ),
    "palette PNG": (encode_image(PALETTE, "PNG"), RGB),
    "opaque alpha PNG": (encode_image(IMAGE.convert("RGBA"), "PNG"), RGB),
    "grey alpha PNG": (encode_image(IMAGE.convert("LA"), "PNG"), GREY),
    "1-bit PNG": (encode_image(BILEVEL, "PNG"), BILEVEL),
    "16-bit grey PNG": (encode_image(GREY.astype(np.uint16) * 257, "PNG"), GREY),
    "12-bit grey PNG": (encode_image(GREY.astype(np.uint16) * 16, "PNG"), GREY),
    "16-bit PNG": (encode_16_bit(".png", 257), RGB),
    "10-bit PNG": (encode_16_bit(".png", 4), RGB),
    "8 bits in a 16-bit PNG": (encode_16_bit(".png", 1), RGB),
    "WebP": (encode_image(RGB, "WEBP", quality=95), RGB),
    "animated WebP": (
        encode_image(RGB, "WEBP", save_all=True, append_images=[OTHER], lossless=True),
        RGB,
    ),
    "AVIF": (encode_image(RGB, "AVIF", quality=95), RGB),
    "BMP": (encode_image(RGB, "BMP"), RGB),
    "TIFF": (encode_image(RGB, "TIFF", compression="tiff_lzw"), RGB),
    "CMYK TIFF": (encode_image(IMAGE.convert("CMYK"), "TIFF"), RGB),
    "12-bit TIFF": (encode_16_bit(".tiff", 16), RGB),
    "big-endian TIFF": (encode_image((GREY.astype(np.uint16) * 257).astype(">u2"), "TIFF"), GREY),
    "float TIFF": (encode_image(GREY / np.float32(255), "TIFF"), GREY),
    "GIF": (encode_image(PALETTE, "GIF", save_all=True, append_images=[OTHER]), RGB),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_decodes_to_same_rgb(name):
    data, source = FORMATS[name]
    for working_pixels, tolerance in ((LARGE_WORKING_PIXELS, 3), (160 * 120 // 4, 4), (3000, 4)):
        decoded = decode_image(data, working_pixels=working_pixels)
        expected = load_image(to_rgb_array(source), working_pixels=working_pixels)
        assert (decoded.width, decoded.height) == (160, 120)
        assert decoded.rgb.dtype == np.uint8 and decoded.rgb.flags.c_contiguous
        assert compute_mean_difference(decoded.rgb, expected.rgb) < tolerance


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF", "GIF"])
def test_transparent_pixels_become_white(format):
    if format == "GIF":
        hidden = Image.fromarray((GREY < 128).astype(np.uint8))
        hidden.putpalette([255, 255, 255, 0, 0, 0])
        data = encode_image(hidden, format, transparency=1)
    else:
        data = encode_image(
            np.dstack([RGB, np.zeros_like(GREY)]), format, lossless=True, exact=True
        )
    for working_pixels in (LARGE_WORKING_PIXELS, 1200):
        assert decode_image(data, working_pixels=working_pixels).rgb.min() == 255


# How a camera stores an upright image under each tag, from the EXIF standard's table of which
# side the first row and the first column show.
STORED = {
    1: RGB,
    2: RGB[:, ::-1],
    3: RGB[::-1, ::-1],
    4: RGB[::-1],
    5: RGB.swapaxes(0, 1),
    6: RGB[:, ::-1].swapaxes(0, 1),
    7: RGB[::-1, ::-1].swapaxes(0, 1),
    8: RGB[::-1].swapaxes(0, 1),
}


@pytest.mark.parametrize("tag", STORED)
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_every_exif_orientation_decodes_upright(format, tag):
    stored = np.ascontiguousarray(STORED[tag])
    data = encode_image(
        stored, format, orientation=tag, **({} if format == "TIFF" else {"quality": 95})
    )
    upright = decode_image(data, working_pixels=LARGE_WORKING_PIXELS)
    assert upright[1:5] == (160, 120, tag, tag != 1)
    assert compute_mean_difference(upright.rgb, RGB) < 3
    raw = decode_image(data, working_pixels=LARGE_WORKING_PIXELS, exif="ignore")
    assert raw[1:5] == (*stored.shape[1::-1], tag, False)
    assert compute_mean_difference(raw.rgb, stored) < 3
    assert decode_image(data, working_pixels=4800).rgb.shape == (60, 80, 3)
    assert (
        compute_mean_difference(
            load_image(Image.open(io.BytesIO(data)), working_pixels=LARGE_WORKING_PIXELS).rgb, RGB
        )
        < 3
    )
    if format == "JPEG":
        loaded = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR)[..., ::-1]
        assert compute_mean_difference(upright.rgb, loaded) < 1


@pytest.mark.parametrize("exif", ["apply", "ignore"])
def test_annotated_size_overrides_exif_mode(exif):
    def decode_frame(data, size):
        decoded = decode_image(
            data, working_pixels=LARGE_WORKING_PIXELS, exif=exif, annotated_size=size
        )
        return decoded.width, decoded.height, decoded.exif_applied

    rotated = make_jpeg(0, 40, 30, orientation=6)
    assert decode_frame(rotated, (40, 30)) == (40, 30, False)
    assert decode_frame(rotated, (30, 40)) == (30, 40, True)
    assert decode_frame(make_jpeg(0, 40, 30, orientation=3), (40, 30)) == (40, 30, exif == "apply")
    with pytest.raises(ImageError, match=r"30×40 \(40×30 before.*say 80×60") as caught:
        decode_frame(rotated, (80, 60))
    assert caught.value.kind == "size-mismatch"
    with pytest.raises(ImageError, match="40×30 but its annotations say 30×40"):
        decode_frame(make_jpeg(0, 40, 30), (30, 40))


@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_invalid_orientation_tag_is_ignored():
    for data in (
        make_jpeg(orientation=0),
        make_jpeg(orientation=9),
        make_jpeg(exif=b"Exif\0\0II*\0\xff\xff"),
    ):
        assert decode_image(data, working_pixels=LARGE_WORKING_PIXELS)[1:5] == (160, 120, 1, False)


def get_error_kind(data):
    with pytest.raises(ImageError) as caught:
        decode_image(data, working_pixels=1200)
    return caught.value.kind


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name", ["progressive JPEG", "grey JPEG", "palette PNG", "WebP", "AVIF", "BMP", "CMYK TIFF"]
)
def test_truncated_file_is_corrupt(name):
    data = FORMATS[name][0]
    assert {get_error_kind(data[:size]) for size in (0, 40, len(data) * 4 // 5)} == {"corrupt"}


@pytest.mark.parametrize("format", ["PPM", "ICO", "EPS", "JPEG2000", "TGA"])
def test_unlisted_format_is_unsupported(format):
    assert get_error_kind(encode_image(RGB, format)) == "unsupported"


def test_pixel_limit_is_checked_from_header():
    data = make_jpeg()
    offset = data.index(b"\xff\xc0") + 5
    assert (
        get_error_kind(data[:offset] + struct.pack(">HH", 60_000, 60_000) + data[offset + 4 :])
        == "too-large"
    )
    assert get_error_kind(make_png_header(MAX_PIXELS + 1, 1)) == "too-large"
    for format, offset, layout in (("GIF", 6, "<HH"), ("BMP", 18, "<II")):
        data = bytearray(encode_image(RGB, format))
        struct.pack_into(layout, data, offset, 60_000, 60_000)
        assert get_error_kind(bytes(data)) == "too-large"


@pytest.mark.filterwarnings("error")
def test_200_megapixel_image_is_within_limit():
    image = Image.new("L", (16384, 12288), 200)
    for data in (encode_image(image), encode_image(image, "TIFF", compression="packbits")):
        decoded = decode_image(data, working_pixels=640 * 480)
        assert (decoded.width, decoded.height, decoded.rgb.shape) == (16384, 12288, (384, 512, 3))
        assert decoded.rgb.min() == 200


def test_decoding_leaves_pillow_settings_unchanged():
    class Frozen(ModuleType):
        def __setattr__(self, name, value):
            assert not name.isupper(), name
            super().__setattr__(name, value)

    Image.__class__ = Frozen
    try:
        for data, _ in FORMATS.values():
            assert decode_image(data, working_pixels=LARGE_WORKING_PIXELS).width == 160
    finally:
        Image.__class__ = ModuleType


def test_working_pixels_accepts_function_of_size():
    for image in (make_jpeg(), RGB, IMAGE):
        decoded = load_image(image, working_pixels=lambda size: size[0] * size[1] // 4)
        assert decoded.rgb.shape == (60, 80, 3)


def compute_iou_matrix(first, second):
    low, high = (
        np.maximum(first[:, None, :2], second[:, :2]),
        np.minimum(first[:, None, 2:], second[:, 2:]),
    )
    intersection = np.clip(high - low, 0, None).prod(axis=2)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (first, second)]
    return intersection / (areas[0][:, None] + areas[1] - intersection)


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_similar_boxes(name, tmp_path):
    data, source = FORMATS[name]
    (tmp_path / "wrongly-named.jpg").write_bytes(data)
    boxes = edgeboxes.propose(tmp_path / "wrongly-named.jpg", max_boxes=30).boxes
    expected = edgeboxes.propose(to_rgb_array(source), max_boxes=4).boxes
    assert len(expected) == 4 and compute_iou_matrix(expected, boxes).max(axis=1).min() > 0.8


@pytest.mark.parametrize("size", [(1, 1), (32, 32), (33, 71), (20_000, 50), (1, 5000)])
def test_any_size_gives_valid_boxes(size):
    boxes, scores = edgeboxes.propose(encode_image(make_image(0, *size), "PNG"))
    assert boxes.shape == (len(scores), 4)
    assert (boxes[:, :2] >= 0).all() and (boxes[:, 2:] <= size).all()
    assert (boxes[:, 2:] > boxes[:, :2]).all()


def test_blank_or_transparent_image_gives_no_boxes():
    assert len(edgeboxes.propose(np.full((120, 160), 90, np.uint8)).boxes) == 0
    assert len(edgeboxes.propose(np.dstack([RGB, np.zeros_like(GREY)])).boxes) == 0

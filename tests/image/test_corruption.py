"""Corrupt metadata is tolerated, and a file that lacks pixel data is an error."""

import io
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from edgeboxes.errors import ImageError
from edgeboxes.image.decode import decode_image, load_image
from tests.support.images import encode_image, make_image, make_xmp

RGB = make_image(3, 160, 120) + np.random.default_rng(0).integers(0, 20, (120, 160, 3), np.uint8)
IMAGE = Image.fromarray(RGB)
END = b"\xff\xd9"
JPEGS = {
    "baseline": encode_image(RGB),
    "optimised": encode_image(RGB, optimize=True, quality=95, subsampling=0),
    "restarts": encode_image(RGB, restart_marker_blocks=1),
    "progressive": encode_image(RGB, progressive=True),
    "grey": encode_image(IMAGE.convert("L")),
    "CMYK": encode_image(IMAGE.convert("CMYK")),
}
JPEG, PNG, WEBP = (
    JPEGS["baseline"],
    encode_image(RGB, "PNG"),
    encode_image(RGB, "WEBP", exif=b"Exif\0\0II"),
)
ROTATED_EXIF = Image.Exif()
ROTATED_EXIF[0x0112], ROTATED_EXIF[0x010F] = 6, "a camera maker"


def decode_pixels(data, working_pixels=1 << 20):
    return decode_image(data, working_pixels=working_pixels).rgb


def is_corrupt(data):
    try:
        decode_pixels(data, 300)
    except ImageError as error:
        return error.kind == "corrupt"
    return False


def insert_jpeg_segment(marker, body, length=None):
    return JPEG[:2] + struct.pack(">BBH", 0xFF, marker, length or len(body) + 2) + body + JPEG[2:]


def insert_png_chunk(name, body, length=None, checksum=None, offset=33):
    checksum = checksum or zlib.crc32(name + body)
    chunk = (length or len(body)).to_bytes(4) + name + body + checksum.to_bytes(4)
    return PNG[:offset] + chunk + PNG[offset:]


LARGE = b"Comment\0\0" + zlib.compress(bytes(5 << 20))
THUMBNAIL = b"Exif\0\0" + encode_image(make_image(1, 16, 16))
AVIF = encode_image(RGB, "AVIF", exif=ROTATED_EXIF.tobytes().replace(b"\0\6", b"\0\1"))
HARMLESS_DEFECTS = {
    "garbage EXIF": (insert_jpeg_segment(0xE1, b"Exif\0\0" + bytes(range(200))), JPEG),
    "truncated ICC profile": (insert_jpeg_segment(0xE2, b"ICC_PROFILE\0"), JPEG),
    "truncated Photoshop block": (insert_jpeg_segment(0xED, b"Photoshop 3.0\08BIM\4"), JPEG),
    "truncated JFIF": (insert_jpeg_segment(0xE0, b"JFIF\0"), JPEG),
    "length too short": (insert_jpeg_segment(0xE1, THUMBNAIL, 5), JPEG),
    "length too long": (insert_jpeg_segment(0xE1, THUMBNAIL, len(THUMBNAIL) + 101), JPEG),
    "stray bytes": (JPEG[:20] + b"abc" + JPEG[20:-2] + b"def" + END + b"trailer", JPEG),
    "padding": (JPEG[:-2] + bytes(300) + END, JPEG),
    "invalid scan parameters": (JPEG.replace(b"\3\x11\0\x3f\0", b"\3\x11\0\0\0"), JPEG),
    "large text": (insert_png_chunk(b"zTXt", LARGE), PNG),
    "large text offset the end": (insert_png_chunk(b"zTXt", LARGE, offset=-12), PNG),
    "large profile": (insert_png_chunk(b"iCCP", LARGE), PNG),
    "wrong checksum": (insert_png_chunk(b"tEXt", b"a\0b", checksum=1), PNG),
    "wrong text length": (insert_png_chunk(b"tEXt", b"a\0b", length=1 << 30), PNG),
    "truncated text": (insert_png_chunk(b"tEXt", bytes(100), offset=-12)[:-50], PNG),
    "no IEND": (PNG[:-12], PNG),
    "no checksums": (PNG[:-20], PNG),
    "truncated WebP EXIF": (WEBP[:-3], WEBP),
    "wrong RIFF length": (WEBP[:4] + b"\xff\xff\xff\0" + WEBP[8:], WEBP),
    "garbage AVIF EXIF": (AVIF.replace(b"MM\0*", b"junk"), AVIF),
    "no GIF trailer": (encode_image(RGB, "GIF")[:-2], encode_image(RGB, "GIF")),
}


@pytest.mark.parametrize("name", HARMLESS_DEFECTS)
def test_corrupt_metadata_or_missing_end_marker_leaves_pixels_unchanged(name):
    defective, clean = HARMLESS_DEFECTS[name]
    assert defective != clean and np.array_equal(decode_pixels(defective), decode_pixels(clean))


@pytest.mark.parametrize("name", JPEGS)
def test_jpeg_is_corrupt_only_when_pixel_data_is_missing(name):
    data = JPEGS[name]
    for missing_count in (1, 2):
        assert np.array_equal(decode_pixels(data[:-missing_count], 4800), decode_pixels(data, 4800))
    markers = [
        offset for offset in range(len(data) - 2) if data[offset] == 0xFF and data[offset + 1]
    ]
    for size in (*markers[2:], *range(50, len(data) - 8, 97), len(data) - 8):
        assert is_corrupt(data[:size]) and is_corrupt(data[:size] + END), size
    half = data[: len(data) // 2]
    assert is_corrupt(half + bytes(len(data) * 4))
    assert is_corrupt(half + END)


@pytest.mark.parametrize("name", ["baseline", "restarts", "progressive"])
def test_harmless_jpeg_warning_does_not_hide_truncation(name):
    data = JPEGS[name].replace(b"JFIF\0\1", b"JFIF\0\2")  # An unknown revision.
    assert data != JPEGS[name]
    assert np.array_equal(decode_pixels(data, 4800), decode_pixels(JPEGS[name], 4800))
    for size in (len(data) * 3 // 100, len(data) // 2, len(data) - 20):
        assert is_corrupt(data[:size] + END), size


def test_jpeg_with_zeroed_range_is_not_taken_for_padded_file():
    """The zeros complete the image early, so libjpeg only warns of extraneous bytes."""
    start = len(JPEG) // 2
    assert is_corrupt(JPEG[:start] + bytes(len(JPEG) * 4) + JPEG[start + 512 :])


def test_jpeg_with_grey_corner_is_valid():
    padded = np.pad(RGB, ((0, 40), (0, 0), (0, 0)), constant_values=128)
    assert (decode_pixels(encode_image(padded))[-1] == 128).all()


@pytest.mark.parametrize("data", [PNG, WEBP, encode_image(RGB, "WEBP", lossless=True)])
def test_truncated_png_or_webp_is_corrupt(data):
    assert all(is_corrupt(data[:size]) for size in range(13, len(data) - 40, len(data) // 50))


def test_orientation_is_read_when_other_exif_tags_are_corrupt():
    exif = ROTATED_EXIF.tobytes()[:-12]
    assert decode_image(insert_jpeg_segment(0xE1, exif), working_pixels=300)[1:5] == (
        120,
        160,
        6,
        True,
    )
    profile = f"Raw profile type exif\0\nexif\n{len(exif)}\n{exif.hex()}\n".encode()
    assert (
        decode_image(insert_png_chunk(b"tEXt", profile), working_pixels=300).exif_orientation == 6
    )


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF"])
def test_xmp_orientation_is_recorded_but_not_applied(format):
    data = encode_image(
        RGB,
        format,
        **({"tiffinfo": {700: make_xmp(6)}} if format == "TIFF" else {"xmp": make_xmp(6)}),
    )
    if format == "PNG":
        data = insert_png_chunk(
            b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0" + zlib.compress(make_xmp(6))
        )
    assert decode_image(data, working_pixels=300)[1:] == (160, 120, 1, False, format.lower(), 6, 1)
    if format != "TIFF":  # Pillow has already rotated that one.
        assert load_image(Image.open(io.BytesIO(data)), working_pixels=300).width == 160


def test_jpeg_with_unusual_chroma_subsampling_is_decoded():
    for sampling in (cv2.IMWRITE_JPEG_SAMPLING_FACTOR_411, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_440):
        data = cv2.imencode(".jpg", RGB[..., ::-1], [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, sampling])[1]
        assert np.abs(decode_pixels(data.tobytes()).astype(int) - RGB).mean() < 8

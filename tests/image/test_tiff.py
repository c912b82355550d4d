"""Scientific and aerial TIFFs decode to a faithful 8-bit image."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from edgeboxes.errors import ImageError
from edgeboxes.image.decode import decode_image
from tests.support.images import encode_image, make_image

RGB = make_image(3, 160, 120)
IMAGE = Image.fromarray(RGB)
GREY = RGB[..., 1]
NOISE = np.random.default_rng(0).integers(0, 256, (120, 160, 9), np.uint8)
BILEVEL = IMAGE.convert("1", dither=Image.Dither.NONE)
LOWEST = np.finfo(np.float32).min


def encode_tiff(values, no_data=None, **options):
    file = io.BytesIO()
    tags = [] if no_data is None else [(42113, "s", 0, str(no_data), True)]
    options = {"photometric": "minisblack", "planarconfig": "contig"} | options
    tifffile.imwrite(file, values, extratags=tags, **options)
    return file.getvalue()


def decode_tiff(data):
    return decode_image(data, working_pixels=1 << 20)


def assert_correlates(data, expected, mask=...):
    """Each band follows the expected one, with at least half of its contrast."""
    decoded, expected = decode_tiff(data).rgb, np.broadcast_to(np.atleast_3d(expected), RGB.shape)
    for band in range(3):
        actual_band, expected_band = (
            decoded[..., band][mask].ravel(),
            expected[..., band][mask].ravel(),
        )
        assert (
            np.corrcoef(actual_band, expected_band)[0, 1] > 0.98
            and actual_band.std() > expected_band.std() / 2
        )


@pytest.mark.parametrize(
    ("dtype", "gain", "offset"),
    [
        ("int8", 1, -128),
        ("uint16", 16, 0),
        (">u2", 1, 29_000),
        ("int16", 30, -2000),
        ("uint32", 1 << 23, 0),
        ("int32", 1, -(10**9)),
        ("int64", 1000, 0),
        ("float16", 1 / 255, 0),
        ("float32", 1e-7, 0),
        ("float32", 1 / 200, 0),
        ("float32", 0.05, 273),
        ("float64", 1e-3, 1e7),
        ("complex64", 3, 0),
    ],
)
@pytest.mark.parametrize("source", [GREY, RGB], ids=["grey", "colour"])
def test_any_sample_type_and_range_keeps_contrast(source, dtype, gain, offset):
    assert_correlates(encode_tiff((source * float(gain) + offset).astype(dtype)), source)


@pytest.mark.parametrize(
    ("dtype", "outlier", "declared", "fraction"),
    [
        ("float32", LOWEST, float(LOWEST), 0.001),
        ("float32", LOWEST, "-3.402823e+38", 0.3),
        ("float32", np.nan, "nan", 0.3),
        ("float32", np.inf, None, 0.01),
        ("float32", -9999, -9999, 0.9),
        ("float32", -9999, None, 0.3),
        ("float64", [1e9, 5e4, -7e3, -1e300], None, 0.01),
        ("float32", [-9999, -32768], None, 0.1),
        ("int16", -32768, -32768, 0.3),
        ("uint16", 65535, 65535, 0.3),
        ("uint16", 65535, -9999, 0.05),
        ("uint16", [65535, 40_000, 9000], None, 0.005),
    ],
)
@pytest.mark.parametrize("source", [GREY, RGB], ids=["grey", "colour"])
def test_no_data_and_outliers_keep_contrast(source, dtype, outlier, declared, fraction):
    rng = np.random.default_rng(0)
    values, is_outlier = source.astype(dtype) * 4, rng.random(GREY.shape) < fraction
    values[is_outlier] = rng.choice(np.ravel(outlier), values[is_outlier].shape)
    assert_correlates(encode_tiff(values, declared), source, ~is_outlier)


@pytest.mark.parametrize("outlier", [1e6, -9999])
def test_mask_with_outlier_keeps_contrast(outlier):
    values = np.float32(GREY > 128)
    values[0, :16] = outlier
    assert_correlates(encode_tiff(values), 255 * (GREY > 128), np.s_[1:])


def test_small_object_on_flat_background_is_not_clipped():
    values = np.zeros((1200, 1600), np.float32)
    values[601:604, 801:804] = 5000
    assert decode_image(encode_tiff(values), working_pixels=values.size).rgb[602, 802, 0] > 128
    assert not decode_tiff(encode_tiff(np.full((9, 9), np.nan, np.float32))).rgb.any()


LAYOUTS = {
    "infrared": (
        encode_tiff(np.dstack([RGB, NOISE[..., 0]]), photometric="rgb", extrasamples=[0]),
        RGB,
    ),
    "four bands": (encode_tiff(np.dstack([RGB, NOISE[..., 0]])), RGB),
    "twelve bands": (encode_tiff(np.dstack([RGB, NOISE]), tile=(32, 32), compression="zstd"), RGB),
    "blank first band": (encode_tiff(np.dstack([0 * GREY, RGB, NOISE])), RGB),
    "two bands": (encode_tiff(np.dstack([GREY, NOISE[..., 0]])), GREY),
    "planes": (encode_tiff(np.moveaxis(RGB, -1, 0), planarconfig="separate", bigtiff=True), RGB),
    "predictor": (encode_tiff(RGB / np.float32(255), compression="lzw", predictor=True), RGB),
    "white is zero": (encode_tiff(~GREY, photometric="miniswhite"), GREY),
    "JPEG": (encode_tiff(RGB, photometric="rgb", compression="jpeg"), RGB),
    "Pillow's JPEG": (encode_image(RGB, "TIFF", compression="jpeg", quality=95), RGB),
    "palette": (encode_image(IMAGE.quantize(dither=Image.Dither.NONE), "TIFF"), RGB),
    "YCbCr": (encode_image(IMAGE.convert("YCbCr"), "TIFF"), RGB),
    "Lab": (encode_image(IMAGE.convert("LAB"), "TIFF"), RGB),
    **{
        name: (encode_image(BILEVEL, "TIFF", compression=name), BILEVEL.convert("L"))
        for name in ("raw", "group3", "group4", "tiff_ccitt")
        if name == "raw" or hasattr(imagecodecs, "ccittfax4_decode")  # New in March 2026.
    },
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout_and_color_model_decodes_to_same_rgb(name):
    data, expected = LAYOUTS[name]
    assert np.abs(decode_tiff(data).rgb.astype(int) - np.atleast_3d(expected)).mean() < 3


@pytest.mark.parametrize(("kind", "colour"), [("unassalpha", 100), ("assocalpha", 20)])
@pytest.mark.parametrize("unit", [np.uint8(1), np.uint16(257), np.float32(1 / 255)])
def test_band_marked_as_alpha_is_composited(kind, colour, unit):
    values = np.uint8([[[colour] * 3 + [51], [0, 0, 0, 0], [0, 128, 255, 255]]]) * unit
    decoded = decode_tiff(encode_tiff(values, photometric="rgb", extrasamples=[kind])).rgb
    assert decoded.tolist() == [[[224] * 3, [255] * 3, [0, 128, 255]]]


def test_page_count_excludes_overviews():
    file = io.BytesIO()
    with tifffile.TiffWriter(file) as writer:
        writer.write(RGB)
        writer.write(RGB[::2, ::2], subfiletype=1)
    assert decode_tiff(file.getvalue()).pages == 1
    others = {"save_all": True, "append_images": [IMAGE.rotate(90), IMAGE.rotate(180)]}
    for format in ("TIFF", "GIF", "WEBP", "PNG"):
        assert decode_tiff(encode_image(RGB, format, **others)).pages == 3
    stack = encode_image(RGB, "TIFF", **others)
    assert np.array_equal(decode_tiff(stack[: len(stack) // 2]).rgb, RGB)


@pytest.mark.parametrize("compression", [None, "lzw", "jpeg", "zlib"])
def test_truncated_tiff_is_corrupt(compression):
    data = encode_tiff(GREY, compression=compression, rowsperstrip=16)
    with pytest.raises(ImageError) as caught:
        decode_tiff(data[:-100])
    assert caught.value.kind == "corrupt"


def test_decoded_size_limit_counts_all_bands():
    file = io.BytesIO(encode_tiff(np.zeros((1, 1, 200), np.float32)))
    with tifffile.TiffFile(file) as opened:
        for name in ("ImageWidth", "ImageLength"):
            opened.pages[0].tags[name].overwrite(10_000)
    with pytest.raises(ImageError, match="200 bands") as caught:
        decode_tiff(file.getvalue())
    assert caught.value.kind == "too-large"

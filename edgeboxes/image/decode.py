"""Bytes, a path or an array to upright RGB at the working size."""

import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from edgeboxes.errors import ImageError, UsageError
from edgeboxes.fs import Location, ObjectNotFoundError, parse_location
from edgeboxes.image import decoders, pixels
from edgeboxes.image.header import Header
from edgeboxes.image.jpeg import read_jpeg
from edgeboxes.image.orientation import (
    Size,
    apply_orientation,
    normalize_orientation,
    parse_exif_orientation,
    select_frame,
)
from edgeboxes.options import EXIF_MODES

MAX_PIXELS = 250_000_000  # A 200-megapixel camera gives 16384×12288.
MAX_BYTES = 1 << 30

# The maximum number of pixels to work on, or a function from the image's full size to that number.
WorkingPixels = int | Callable[[Size], int]


def _read_tiff(data: bytes) -> Header:
    from edgeboxes.image.tiff import read_tiff  # tifffile is slow to import, and seldom needed.

    return read_tiff(data)


# Each format's signature, and the only reader that is given a file with that signature.
READERS = {
    "jpeg": (re.compile(rb"\xff\xd8\xff"), read_jpeg),
    "png": (re.compile(rb"\x89PNG\r\n\x1a\n"), decoders.read_png),
    "webp": (re.compile(rb"RIFF....WEBP", re.DOTALL), decoders.read_webp),
    "avif": (re.compile(rb"....ftyp(....){0,12}avi[fs]", re.DOTALL), decoders.read_avif),
    "bmp": (re.compile(rb"BM"), decoders.read_bmp),
    "tiff": (re.compile(rb"II[*+]\0|MM\0[*+]"), _read_tiff),
    "gif": (re.compile(rb"GIF8[79]a"), decoders.read_gif),
}


class DecodedImage(NamedTuple):
    """H×W×3 pixels at the working size, and the full-size frame that boxes are given in."""

    rgb: NDArray[np.uint8]
    width: int
    height: int
    exif_orientation: int = 1  # The file's tag, or 1 if it has none.
    exif_applied: bool = False  # Whether the frame differs from the stored one.
    format: str | None = None  # A key of `READERS`, if the image came from a file.
    xmp_orientation: int = 1  # Not applied here, but some trainers' loaders apply it.
    pages: int = 1  # Pages or frames in the file, of which this is the first.


def decode_image(
    data: bytes,
    *,
    working_pixels: WorkingPixels,
    exif: str = "apply",
    annotated_size: Size | None = None,
) -> DecodedImage:
    """The first image in a file, with at most `working_pixels` pixels.

    An `annotated_size` (width, height) that fits only one of the two frames overrides `exif`.
    Raises `ImageError` of kind unsupported, corrupt, too-large or size-mismatch.
    """
    format, header = _read_header(data)
    return _make_decoded_image(format, header, working_pixels, exif, annotated_size)


def load_image(image: Any, *, working_pixels: WorkingPixels, exif: str = "apply") -> DecodedImage:
    """An image from an array, a PIL image, a path or URI, or a file's bytes."""
    if isinstance(image, str | os.PathLike | Location):
        location = parse_location(image)
        try:
            return decode_image(
                location.get(limit=MAX_BYTES).data, working_pixels=working_pixels, exif=exif
            )
        except ObjectNotFoundError:
            if location.is_local:
                raise FileNotFoundError(f"there is no image file at {location}") from None
            raise
        except ImageError as error:
            raise ImageError(error.kind, f"{location}: {error}") from None
    if isinstance(image, bytes | bytearray):
        return decode_image(bytes(image), working_pixels=working_pixels, exif=exif)
    if isinstance(image, Image.Image):
        _check_pixel_count(*image.size)
        with _wrap_decode_errors():
            image.load()  # This rotates a TIFF, and a PNG's tag may follow its pixels.
        header = Header(image.size, lambda _: image, _get_pillow_orientation(image))
    else:
        array = pixels.validate_array(image)
        header = Header((array.shape[1], array.shape[0]), lambda _: array)
        _check_pixel_count(*header.size)
    return _make_decoded_image(None, header, working_pixels, exif, None)


def check_header(head: bytes) -> None:
    """Reject a large file from its first bytes, if they already show that `decode` would."""
    try:
        _read_header(head)
    except ImageError as error:
        if error.kind != "corrupt":  # The header may extend beyond `head`.
            raise


def _make_decoded_image(
    format: str | None,
    header: Header,
    working_pixels: WorkingPixels,
    exif: str,
    annotated_size: Size | None,
) -> DecodedImage:
    if exif not in EXIF_MODES:
        raise UsageError(f"exif must be 'apply' or 'ignore': {exif!r}")
    tag = header.exif_orientation
    orientation, width, height = select_frame(header.size, tag, exif == "apply", annotated_size)
    max_pixels = working_pixels((width, height)) if callable(working_pixels) else working_pixels
    factor, size = pixels.plan_downscale(header.size, max_pixels)
    with _wrap_decode_errors():
        source = header.load_pixels(factor)
        if isinstance(source, np.ndarray):  # The decoder may have done part of the downscaling.
            factor //= 2 ** round(math.log2(max(header.size) / max(source.shape[:2])))
        rgb = apply_orientation(pixels.downscale_image(source, factor, size), orientation)
    return DecodedImage(
        rgb, width, height, tag, orientation != 1, format, header.xmp_orientation, header.page_count
    )


def _read_header(data: bytes) -> tuple[str, Header]:
    if not data:
        raise ImageError("corrupt", "the file is empty")
    for format, (signature, read) in READERS.items():
        if signature.match(data):
            with _wrap_decode_errors():
                header = read(data)
            _check_pixel_count(*header.size)
            return format, header
    raise ImageError(
        "unsupported",
        f"not a JPEG, PNG, WebP, AVIF, BMP, TIFF or GIF file: it starts with {data[:12]!r}",
    )


def _get_pillow_orientation(image: Image.Image) -> int:
    if "exif" in image.info:
        return parse_exif_orientation(image.info["exif"])
    if not {"xmp", "XML:com.adobe.xmp"} & image.info.keys():  # `getexif` would apply these.
        with suppress(Exception):  # Corrupt metadata does not affect the pixels.
            return normalize_orientation(image.getexif().get(ExifTags.Base.Orientation))
    return 1


def _check_pixel_count(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ImageError(
            "too-large", f"{width}×{height} exceeds the limit of {MAX_PIXELS:,} pixels"
        )
    if width * height == 0:
        raise ImageError("corrupt", f"an image of {width}×{height} has no pixels")


@contextmanager
def _wrap_decode_errors() -> Iterator[None]:
    try:
        yield
    except (ImageError, ImportError, MemoryError):
        raise
    except Image.DecompressionBombError as error:
        raise ImageError("too-large", str(error)) from None
    except Exception as error:  # Corrupt files make decoders raise nearly every exception type.
        raise ImageError("corrupt", f"cannot decode: {str(error) or repr(error)}") from None

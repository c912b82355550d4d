"""The first page of a TIFF, with any sample type and number of bands, through tifffile."""

import io
import math
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TIFF, TiffFile

from edgeboxes.errors import ImageError
from edgeboxes.image.bit_depth import rescale_to_uint8, scale_to_full_range
from edgeboxes.image.header import Header
from edgeboxes.image.orientation import normalize_orientation, parse_xmp_orientation

MAX_DECODED_BYTES = 4 << 30  # Four float32 bands at the limit of pixels.
_PILLOW_MODES = {
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.YCBCR: "YCbCr",
    PHOTOMETRIC.CIELAB: "LAB",
}
_JPEG_COMPRESSIONS = (
    COMPRESSION.JPEG,
    COMPRESSION.OJPEG,
)  # Their decoder converts YCbCr to RGB itself.
_PHOTOMETRIC_TAG = 262
_ALPHA_TYPES = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)


def read_tiff(data: bytes) -> Header:
    # Without these flags, a microscope's metadata is parsed at once and may fail the file.
    file = TiffFile(io.BytesIO(data), is_lsm=False, is_ndpi=False, is_scanimage=False)
    page: Any = file.pages.first
    if max(page.nbytes, math.prod(page.chunks) * page.dtype.itemsize) > MAX_DECODED_BYTES:
        raise ImageError(
            "too-large",
            f"{page.imagewidth}×{page.imagelength} in {page.samplesperpixel} bands of {page.dtype} "
            f"exceeds the limit of {MAX_DECODED_BYTES:,} decoded bytes",
        )
    tag, xmp, page_count = 1, 1, page.imagedepth
    with suppress(Exception):  # Corrupt tags and later pages do not affect the first page's pixels.
        tag = normalize_orientation(page.tags.valueof("Orientation"))
        xmp = parse_xmp_orientation(page.tags.valueof("XMP", b""))
        later_page: Any
        for later_page in (file.pages[index] for index in range(1, len(file.pages))):
            page_count += not (
                later_page.is_reduced or later_page.is_mask
            )  # Overviews show the same image.
    size = page.imagewidth, page.imagelength
    return Header(
        size, lambda _: _compose_image(page, _read_bands(page, len(data))), tag, xmp, page_count
    )


def _read_bands(page: Any, file_size: int) -> NDArray[Any]:
    """The samples as H×W×bands."""
    if page.compression not in TIFF.DECOMPRESSORS:
        name = getattr(page.compression, "name", page.compression)
        raise ImageError(
            "unsupported", f"the installed imagecodecs cannot decode TIFF compression {name}"
        )
    # tifffile fills absent strips with black, and some codecs pad a truncated one.
    ends = list(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False)))
    if not page.is_contiguous and (len(ends) < math.prod(page.chunked) or max(ends) > file_size):
        raise ImageError("corrupt", "the TIFF is truncated: some pixels are missing")
    try:
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    except NotImplementedError as error:
        raise ImageError("unsupported", f"this kind of TIFF: {error}") from None
    return planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, -1)


def _compose_image(page: Any, bands: NDArray[Any]) -> NDArray[np.uint8]:
    """8-bit grey or RGB, with alpha if the file marks a band as alpha."""
    extras = dict(enumerate(page.extrasamples, bands.shape[2] - len(page.extrasamples)))
    alpha = next((band for band, kind in extras.items() if kind in _ALPHA_TYPES and band > 0), None)
    colors = _extract_colors(page, bands, [band for band in range(bands.shape[2]) if band != alpha])
    if alpha is None:
        return colors
    opacity = scale_to_full_range(bands[..., alpha : alpha + 1])
    if extras[alpha] == EXTRASAMPLE.ASSOCALPHA:  # Already multiplied, so white need only be added.
        return np.minimum(colors, opacity) + (255 - opacity)
    return np.dstack([colors, opacity])


def _extract_colors(page: Any, bands: NDArray[Any], band_indexes: list[int]) -> NDArray[np.uint8]:
    if page.photometric == PHOTOMETRIC.PALETTE:
        return scale_to_full_range(page.colormap.T)[bands[..., 0].astype(np.uint16, copy=False)]
    mode = _PILLOW_MODES.get(page.photometric)
    if (
        mode
        and not (mode == "YCbCr" and page.compression in _JPEG_COMPRESSIONS)
        and len(band_indexes) >= 3
    ):
        values = scale_to_full_range(bands[..., : Image.getmodebands(mode)])
        image = Image.frombytes(mode, values.shape[1::-1], values.tobytes())
        return np.asarray(image.convert("RGB"))

    if len(band_indexes) > 3 and page.photometric != PHOTOMETRIC.RGB:
        # Sensors with many bands leave the unusable ones blank.
        varied = (band for band in band_indexes if _is_varying(bands[..., band]))
        band_indexes = [band for _, band in zip(range(3), varied, strict=False)] or band_indexes
    band_indexes = band_indexes[: 3 if len(band_indexes) >= 3 else 1]
    is_adjacent = band_indexes[-1] - band_indexes[0] < len(band_indexes)  # Then they need no copy.
    values = (
        bands[..., band_indexes[0] : band_indexes[-1] + 1]
        if is_adjacent
        else bands[..., band_indexes]
    )
    if values.dtype == np.uint8 and page.bitspersample in (2, 4):
        values = values * np.uint8(255 // (2**page.bitspersample - 1))
    colors = rescale_to_uint8(
        np.abs(values) if values.dtype.kind == "c" else values, _get_no_data_value(page)
    )
    # tifffile also reports MINISWHITE for a file that lacks the tag.
    is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE and _PHOTOMETRIC_TAG in page.tags
    return ~colors if is_inverted else colors


def _is_varying(band: NDArray[Any]) -> bool:
    return bool(np.fmin.reduce(band, axis=None) < np.fmax.reduce(band, axis=None))


def _get_no_data_value(page: Any) -> float | None:
    """tifffile's own `nodata` is 0 where the tag is absent, and for float32's lowest value."""
    with suppress(TypeError, ValueError):
        return float(page.tags.valueof("GDAL_NODATA"))
    return None

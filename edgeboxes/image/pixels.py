"""Pixels of any colour mode and size to 8-bit RGB at the working size."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgeboxes.errors import UsageError
from edgeboxes.image.bit_depth import STRIP_PIXELS, rescale_to_uint8, scale_to_full_range

# Halving is free in a JPEG decoder, so it may undershoot the working size down to this fraction.
MIN_SIZE_FRACTION = 0.6
WHITE = (255, 255, 255)
HIGH_DEPTH_MODES = ("I", "F", "I;16", "I;16B", "I;16L", "I;16N")
INPUT_HINT = "pass an H×W×3 uint8 RGB array"


class DownscalePlan(NamedTuple):
    """Average blocks of `factor`×`factor` pixels, then interpolate to `size` if that differs."""

    factor: int
    size: tuple[int, int]


def plan_downscale(size: tuple[int, int], working_pixels: int) -> DownscalePlan:
    """How to reach the working size. It is the same for all formats, so their boxes agree."""
    width, height = size
    factor = 1
    while (pixel_count := math.ceil(width / factor) * math.ceil(height / factor)) > working_pixels:
        factor *= 2
    if factor == 1 or pixel_count >= MIN_SIZE_FRACTION * working_pixels:
        return DownscalePlan(factor, (math.ceil(width / factor), math.ceil(height / factor)))
    scale = math.sqrt(working_pixels / (width * height))
    width, height = (min(max(int(side * scale), 1), working_pixels) for side in size)
    return DownscalePlan(factor // 2, (width, height))


def validate_array(image: Any) -> NDArray[Any]:
    """`image` as an H×W or H×W×C array whose scale and layout are unambiguous."""
    array = np.asarray(image)
    if array.dtype.kind not in "buif" or array.ndim == 0:
        description = f"an array of {array.dtype}" if array.ndim else type(image).__name__
        raise UsageError(f"{description} is not an image: {INPUT_HINT}, a PIL image or a path")
    if array.ndim == 3 and array.shape[2] > 4 and array.shape[0] <= 4:
        raise UsageError(
            f"shape {array.shape} has its channels first: pass np.moveaxis(image, 0, -1)"
        )
    if array.ndim not in (2, 3) or array.size == 0 or (array.ndim == 3 and array.shape[2] > 4):
        raise UsageError(f"shape {array.shape} is not one image: {INPUT_HINT}")
    if array.dtype.kind == "f":
        low, high = array.min(), array.max()
        if np.isnan(high):
            raise UsageError("the image contains NaN: replace it first, as np.nan_to_num does")
        if low < -1e-3 or high > 1 + 1e-3:  # Less is rounding, as after a resize.
            raise UsageError(
                f"a float image must have values in 0 to 1, not {low:g} to {high:g}: "
                "divide by 255, undo any normalisation, or pass uint8"
            )
        return scale_to_full_range(array)
    if array.dtype.name not in ("bool", "uint8", "uint16"):
        low, high = array.min(), array.max()
        if low < 0 or high > 255:
            raise UsageError(
                f"{array.dtype} values from {low} to {high} have no clear scale: "
                "pass uint8, uint16, or floats in 0 to 1"
            )
        return array.astype(np.uint8)
    return array


def downscale_image(
    source: NDArray[Any] | Image.Image, factor: int, size: tuple[int, int]
) -> NDArray[np.uint8]:
    """A PIL image, or a grey or RGB array with or without alpha, after a `DownscalePlan`."""
    if isinstance(source, Image.Image) and source.mode in HIGH_DEPTH_MODES:
        values, transparent_value = np.asarray(source), source.info.get("transparency")
        source = (
            values
            if transparent_value is None
            else np.dstack([values, values != transparent_value])
        )
    if isinstance(source, Image.Image):
        width, height = source.size
    else:
        source = _to_uint8(np.atleast_3d(source))
        height, width, channels = source.shape
        if factor == 1 and channels == 3:
            return _resize_image(np.require(source, requirements=["C", "W"]), size)

    def crop_strip(top: int, bottom: int) -> Image.Image:
        if isinstance(source, Image.Image):
            return source.crop((0, top, width, bottom))
        return Image.fromarray(source[top:bottom, :, 0] if channels == 1 else source[top:bottom])

    strip_height = factor * max(STRIP_PIXELS // (factor * width), 1)
    strips = (
        crop_strip(top, min(top + strip_height, height)) for top in range(0, height, strip_height)
    )
    return _resize_image(
        np.vstack([np.asarray(_flatten_alpha(s).reduce(factor)) for s in strips]), size
    )


def _to_uint8(array: NDArray[Any]) -> NDArray[np.uint8]:
    if array.dtype == np.uint8 or array.shape[2] in (1, 3):
        return rescale_to_uint8(array)
    return np.dstack([rescale_to_uint8(array[..., :-1]), scale_to_full_range(array[..., -1])])


def _flatten_alpha(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    layer = image.convert("RGBA")
    background = Image.new("RGB", image.size, WHITE)
    background.paste(layer, mask=layer)
    return background


def _resize_image(rgb: NDArray[np.uint8], size: tuple[int, int]) -> NDArray[np.uint8]:
    if rgb.shape[1::-1] == size:
        return rgb
    import cv2

    # The remaining factor is below 2, so bilinear interpolation skips no pixel. INTER_LINEAR
    # rounds differently on x86 and ARM.
    return cv2.resize(rgb, size, interpolation=cv2.INTER_LINEAR_EXACT)

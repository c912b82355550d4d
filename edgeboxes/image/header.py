"""The result of parsing an image file up to its pixels."""

from collections.abc import Callable
from typing import Any, NamedTuple

from edgeboxes.image.orientation import Size


class Header(NamedTuple):
    size: Size
    # Decodes the stored frame to an array or a PIL image. Its argument is the power of two by
    # which the image will be downscaled, and it may do part of that itself.
    load_pixels: Callable[[int], Any]
    exif_orientation: int = 1
    xmp_orientation: int = 1
    page_count: int = 1

"""EXIF and XMP orientation tags, and the transposition of pixels and boxes.

A frame is identified by the EXIF orientation that leads to it from the stored pixels, so 1 is the
stored frame.
"""

import re
import struct
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from edgeboxes.errors import ImageError

Size = tuple[int, int]  # width, height
ProposalsT = TypeVar("ProposalsT", bound=Any)  # The reader's `ImageProposals`.

# By orientation: whether the axes swap, and then whether x and y are mirrored.
_TRANSFORMS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (False, True, True),
    4: (False, False, True),
    5: (True, False, False),
    6: (True, True, False),
    7: (True, True, True),
    8: (True, False, True),
}
INVERSE_ORIENTATIONS = {6: 8, 8: 6}  # Every other orientation is its own inverse.

_EXIF_ORIENTATION_TAG, _EXIF_LONG_TYPE = 0x0112, 4
_XMP_ORIENTATION_PATTERN = re.compile(rb'tiff:Orientation(?:="|>)([1-8])')


class Frame(NamedTuple):
    orientation: int
    width: int
    height: int


def parse_exif_orientation(exif: bytes) -> int:
    """The tag in an EXIF block, or 1. No other tag is parsed, so a corrupt one has no effect."""
    exif = exif.removeprefix(b"Exif\0\0")
    byte_order = "<" if exif.startswith(b"II") else ">"
    with suppress(struct.error):
        (start,) = struct.unpack_from(byte_order + "I", exif, 4)
        (entry_count,) = struct.unpack_from(byte_order + "H", exif, start)
        for offset in range(start + 2, start + 2 + 12 * entry_count, 12):
            tag, value_type = struct.unpack_from(byte_order + "HH", exif, offset)
            if tag == _EXIF_ORIENTATION_TAG:
                layout = byte_order + ("I" if value_type == _EXIF_LONG_TYPE else "H")
                return normalize_orientation(struct.unpack_from(layout, exif, offset + 8)[0])
    return 1


def parse_xmp_orientation(xmp: bytes | str) -> int:
    match = _XMP_ORIENTATION_PATTERN.search(xmp.encode() if isinstance(xmp, str) else xmp)
    return int(match[1]) if match else 1


def normalize_orientation(value: Any) -> int:
    """`value` if it is a valid orientation, and otherwise 1."""
    return int(value) if isinstance(value, int) and value in _TRANSFORMS else 1


def get_oriented_size(size: Size, orientation: int) -> Size:
    return (size[1], size[0]) if _TRANSFORMS[orientation][0] else size


def apply_orientation(pixels: NDArray[np.uint8], orientation: int) -> NDArray[np.uint8]:
    swap, mirror_x, mirror_y = _TRANSFORMS[orientation]
    pixels = pixels.swapaxes(0, 1) if swap else pixels
    return np.ascontiguousarray(pixels[:: -1 if mirror_y else 1, :: -1 if mirror_x else 1])


def find_frames(
    stored_size: Size, orientations: Iterable[int], annotated_size: Size | None
) -> list[Frame]:
    """The frames of `orientations` that have `annotated_size`, or all of them for None."""
    frames = (Frame(value, *get_oriented_size(stored_size, value)) for value in orientations)
    return [frame for frame in frames if not annotated_size or frame[1:] == tuple(annotated_size)]


def select_frame(
    stored_size: Size, tag: int, prefer_upright: bool, annotated_size: Size | None
) -> Frame:
    """The frame to compute in. `annotated_size` takes precedence over `prefer_upright`."""
    frames = find_frames(stored_size, (tag, 1) if prefer_upright else (1, tag), annotated_size)
    if annotated_size and not frames:
        upright_size = get_oriented_size(stored_size, tag)
        actual = "{}×{}".format(*upright_size)
        if stored_size != upright_size:
            actual += " ({}×{} before EXIF rotation)".format(*stored_size)
        raise ImageError(
            "size-mismatch",
            "the image is {} but its annotations say {}×{}".format(actual, *annotated_size),
        )
    return frames[0]


def transform_boxes(proposals: ProposalsT, orientation: int) -> ProposalsT:
    """The same proposals in the frame of `orientation`."""
    current = proposals.exif_orientation if proposals.exif_applied else 1
    if current == orientation:
        return proposals
    boxes, width, height = proposals.boxes.copy(), proposals.width, proposals.height
    for step in (INVERSE_ORIENTATIONS.get(current, current), orientation):
        swap, mirror_x, mirror_y = _TRANSFORMS[step]
        if swap:
            boxes, width, height = boxes.take([1, 0, 3, 2], axis=1), height, width
        if mirror_x:
            boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
        if mirror_y:
            boxes[:, [1, 3]] = height - boxes[:, [3, 1]]
    return proposals._replace(
        boxes=boxes,
        width=width,
        height=height,
        exif_orientation=current if orientation == 1 else orientation,
        exif_applied=orientation != 1,
    )


def transform_to_annotated_size(proposals: ProposalsT, size: Size | None) -> ProposalsT | None:
    """The proposals in the frame that has `size`, preferring their own. None if neither has it."""
    if size in (None, (proposals.width, proposals.height)):
        return proposals
    other = transform_boxes(proposals, 1 if proposals.exif_applied else proposals.exif_orientation)
    return other if size == (other.width, other.height) else None

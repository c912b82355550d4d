"""The records that the COCO and VOC readers share."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeboxes.errors import UsageError
from edgeboxes.fs import Location


class Objects(NamedTuple):
    """One image's annotated objects."""

    boxes: NDArray[np.float64]  # (n, 4) x0, y0, x1, y1, in an image of 0, 0, width, height
    areas: NDArray[np.float64]  # The mask's area if COCO gives it, otherwise the box's.
    ignored: NDArray[np.bool_]  # VOC's difficult objects and COCO's crowds
    inverted_box_count: int = 0  # Boxes with swapped corners, which are corrected in `boxes`.
    invalid_box_count: int = 0  # Boxes omitted as unreadable, empty or outside the image.


class AnnotatedImage(NamedTuple):
    id: int | str  # COCO's id with the type that it has in the file, or VOC's stem
    file_name: str  # The key that a run gives the image: relative to the image root, redacted.
    size: tuple[int, int] | None  # width, height
    objects: Objects | None  # None if the image has no labels, or objects=False.
    xml_name: str | None = None  # VOC's XML file, relative to the VOC directory.
    secret_url: str | None = None  # COCO's complete file_name, if it differs from the key.


class Annotations(NamedTuple):
    location: Location
    kind: Literal["coco", "voc"]
    images: list[AnnotatedImage]  # In the order of the JSON file or the split
    category_ids: list[int]  # COCO's only
    split: str | None = None
    orphan_annotation_count: int = 0  # COCO objects omitted because their image is not listed.


class RawBox(NamedTuple):
    """Two opposite corners as a file gives them. NaN represents an absent value."""

    x0: float
    y0: float
    x1: float
    y1: float
    area: float
    ignored: bool


def to_objects(raw_boxes: list[RawBox], size: tuple[int, int] | None, first_pixel: int) -> Objects:
    """`first_pixel` is 1 where a file counts pixels from 1 and includes the last, or else 0."""
    width, height = size or (math.inf, math.inf)
    rows, inverted_count = [], 0
    for box in raw_boxes:
        x0, x1 = min(box.x0, box.x1) - first_pixel, max(box.x0, box.x1)
        y0, y1 = min(box.y0, box.y1) - first_pixel, max(box.y0, box.y1)
        is_inside = max(x0, 0) < min(x1, width) and max(y0, 0) < min(y1, height)
        if is_inside and math.isfinite(sum(box[:4])):
            area = box.area if box.area > 0 else (x1 - x0) * (y1 - y0)
            rows.append((x0, y0, x1, y1, area, box.ignored))
            inverted_count += box.x0 > box.x1 or box.y0 > box.y1
    table = np.array(rows, np.float64).reshape(-1, 6)
    return Objects(
        table[:, :4], table[:, 4], table[:, 5] != 0, inverted_count, len(raw_boxes) - len(rows)
    )


def to_number(value: Any) -> float:
    try:
        return float(value)
    except (OverflowError, TypeError, ValueError):
        return math.nan


def to_flag(value: Any) -> bool:
    return to_number(value) > 0 or str(value).strip().lower() in ("true", "yes")


def to_size(width: Any, height: Any) -> tuple[int, int] | None:
    """Labelling tools write 0, a word or nothing for a size that they did not measure."""
    width, height = to_number(width), to_number(height)
    return (round(width), round(height)) if 1 <= width < 2**31 and 1 <= height < 2**31 else None


def check_unique_ids(location: Location, ids: Iterable[int | str]) -> None:
    for image_id, count in Counter(map(str, ids)).most_common(1):
        if count > 1:
            raise UsageError(f"{location} lists image {image_id} {count} times")

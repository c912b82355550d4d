"""COCO JSON files."""

import json
from collections import defaultdict
from typing import Any

from edgeboxes.annotations.names import KeyAssigner, is_url, normalize_path, split_query
from edgeboxes.annotations.records import (
    AnnotatedImage,
    Annotations,
    RawBox,
    check_unique_ids,
    to_flag,
    to_number,
    to_objects,
    to_size,
)
from edgeboxes.errors import UsageError
from edgeboxes.fs import Location, redact_url


def read_coco(
    location: Location, *, objects: bool = True, literal_names: bool = False
) -> Annotations:
    """Read a COCO file. `read_annotations` describes the keywords."""
    try:
        document = json.loads(location.read(), object_hook=_drop_segmentation)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{location} is not JSON: {error}") from None
    if not isinstance(document, dict) or not isinstance(document.get("images"), list):
        raise UsageError(f'{location} is not a COCO annotation file: it has no "images" list')

    images = []
    for item_number, record in enumerate(document["images"], 1):
        try:
            images.append(_parse_image(record))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise UsageError(
                f'{location}: cannot read item {item_number} of "images": {cause}'
            ) from None
    check_unique_ids(location, (image.id for image in images))
    names = [image.file_name for image in images]
    assigner = KeyAssigner(lambda: names, _split_absolute_query if literal_names else split_query)
    images = [
        image
        if key == image.file_name
        else image._replace(file_name=key, secret_url=image.file_name)
        for image, key in zip(images, map(assigner.get_key, names), strict=True)
    ]

    # Keyed by text, since some tools write an id as 7 in one list and "7" in the other.
    raw_boxes = defaultdict(list)
    if objects and document.get("annotations") is not None:
        for record in _get_records(location, document, "annotations"):
            raw_boxes[str(_parse_id(record.get("image_id")))].append(_parse_box(record))
        images = [
            image._replace(objects=to_objects(raw_boxes.pop(str(image.id), []), image.size, 0))
            for image in images
        ]
    ids = (to_number(record.get("id")) for record in _get_records(location, document, "categories"))
    category_ids = [int(number) for number in ids if number.is_integer()]
    return Annotations(
        location,
        "coco",
        images,
        category_ids,
        orphan_annotation_count=sum(map(len, raw_boxes.values())),
    )


def _split_absolute_query(name: str) -> tuple[str, str]:
    return split_query(name) if is_url(name) or name.startswith("//") else (name, "")


def _drop_segmentation(record: dict[str, Any]) -> dict[str, Any]:
    # Polygons are most of a COCO file. Dropped as they are parsed, they never accumulate in memory.
    record.pop("segmentation", None)
    return record


def _get_records(location: Location, document: dict[str, Any], name: str) -> list[dict[str, Any]]:
    records = document.get(name) or []
    if not isinstance(records, list):
        raise UsageError(f'{location} is not a COCO annotation file: "{name}" is not a list')
    return [record if isinstance(record, dict) else {} for record in records]


def _parse_id(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _parse_image(record: dict[str, Any]) -> AnnotatedImage:
    # LVIS has no file names: its trainers take the last directory and the name from coco_url.
    if "file_name" not in record and "coco_url" in record:
        record["file_name"] = "/".join(redact_url(str(record["coco_url"])).split("/")[-2:])
    if not isinstance(record["file_name"], str) or not record["file_name"]:
        raise ValueError("file_name must name a file")
    if not isinstance(image_id := _parse_id(record["id"]), int | str):
        raise ValueError("an image id must be an integer or a string")
    size = to_size(record.get("width"), record.get("height"))
    return AnnotatedImage(image_id, normalize_path(record["file_name"]), size, None)


def _parse_box(record: dict[str, Any]) -> RawBox:
    bbox = record.get("bbox")
    sides = bbox if isinstance(bbox, list) and len(bbox) == 4 else [None] * 4
    x, y, width, height = map(to_number, sides)
    area, crowd = to_number(record.get("area")), to_flag(record.get("iscrowd"))
    return RawBox(x, y, x + width, y + height, area, crowd)

"""One VOC XML file."""

import json
import math
from typing import NamedTuple

from lxml import etree

from edgeboxes.annotations.records import Objects, RawBox, to_flag, to_number, to_objects, to_size
from edgeboxes.errors import UsageError
from edgeboxes.fs import Location

# Recovery is for a stray `&` or code page in a name. These errors mean that elements may be lost.
_STRUCTURAL_ERRORS = frozenset({"ERR_TAG_NOT_FINISHED", "ERR_TAG_NAME_MISMATCH", "ERR_GT_REQUIRED"})


class OtherXmlError(UsageError):
    """The file is valid XML of another schema."""


class VocRecord(NamedTuple):
    file_name: str  # The text of <filename>, which is often stale.
    size: tuple[int, int] | None
    objects: Objects | None


def read_xml(location: Location, objects: bool = False) -> VocRecord:
    data = location.read()
    # The declared encoding is ignored, because tools declare UTF-16 or GB2312 and write UTF-8.
    text = data.decode(json.detect_encoding(data), "replace").strip().rstrip("\0")
    parser = etree.XMLParser(recover=True, encoding="utf-8", resolve_entities=False)
    root = etree.fromstring(text.encode() or b" ", parser) if "\0" not in text else None
    errors = [e.message for e in parser.error_log if e.type_name in _STRUCTURAL_ERRORS]  # type: ignore[attr-defined]
    if root is None or errors:
        cause = errors[0] if errors else "it is empty, zeroed or not XML"
        raise UsageError(f"{location} is not a VOC annotation: {cause}")
    if root.tag.lower() != "annotation":
        raise OtherXmlError(f"{location} is not a VOC annotation: its root is <{root.tag}>")
    # After one recovered error, libxml2 no longer reports a premature end.
    if f"</{root.tag}" not in text and (len(root) or not text.endswith("/>")):
        raise UsageError(f"{location} is not a VOC annotation: it is truncated")
    size = to_size(root.findtext("size/width"), root.findtext("size/height"))
    boxes = to_objects(list(map(_parse_box, root.findall("object"))), size, 1) if objects else None
    return VocRecord((root.findtext("filename") or "").strip(), size, boxes)


def _parse_box(element: etree._Element) -> RawBox:
    sides = (element.findtext(f"bndbox/{name}") for name in ("xmin", "ymin", "xmax", "ymax"))
    x0, y0, x1, y1 = map(to_number, sides)
    return RawBox(x0, y0, x1, y1, math.nan, to_flag(element.findtext("difficult")))

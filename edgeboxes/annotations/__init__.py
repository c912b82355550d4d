"""COCO JSON files and VOC directories: their images, in order, and the annotated objects."""

from edgeboxes.annotations.coco import read_coco
from edgeboxes.annotations.names import redact_name
from edgeboxes.annotations.records import AnnotatedImage, Annotations, Objects
from edgeboxes.annotations.voc import read_voc
from edgeboxes.errors import UsageError
from edgeboxes.fs import LocationLike, parse_location

__all__ = ["AnnotatedImage", "Annotations", "Objects", "read_annotations", "redact_name"]


def read_annotations(
    path: LocationLike,
    split: str | None = None,
    *,
    objects: bool = True,
    literal_names: bool = False,
) -> Annotations:
    """Read a COCO JSON file, or a split of a VOC directory.

    `objects=False` skips the boxes. `literal_names=True` reads a relative `a.jpg?w=1` in COCO as a
    file name, as wget saves it, rather than as a URL with a query to redact.
    """
    location = parse_location(path)
    if not location.exists():
        return read_voc(location, split, objects=objects)
    if split is not None:
        raise UsageError(f"--split applies to VOC directories, but {location} is a file")
    return read_coco(location, objects=objects, literal_names=literal_names)

"""Image ids and file names that several formats derive in the same way."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator

from edgeboxes.annotations import Annotations
from edgeboxes.exporting.records import ExportRecord, ImageId
from edgeboxes.fs import URL_SCHEME_PATTERN

INTEGER_PATTERN = re.compile(r"[0-9]+(_[0-9]+)*")  # int() parses VOC's 2008_000001 as 2008000001.


def get_stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def get_name_before_first_dot(path: str) -> str:
    return posixpath.basename(path).partition(".")[0]


def iter_annotation_ids(
    records: Iterable[ExportRecord], annotations: Annotations | None
) -> Iterator[ImageId]:
    """The ids in `annotations`, or the file stems if there are none."""
    if annotations:
        return (image.id for image in annotations.images)
    return (get_stem(record.file_name) for record in records)


def to_relative_path(name: str) -> str:
    """`name` without its scheme, root and `..` components, so that it cannot leave a directory."""
    _, path = os.path.splitdrive(URL_SCHEME_PATTERN.sub("", name, count=1).replace(os.sep, "/"))
    return "/".join([part for part in path.split("/") if part not in ("", ".", "..")])

"""wetectron's proposal file, in the pickled layout of the first Detectron."""

from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np

from edgeboxes.errors import UsageError
from edgeboxes.exporting.base import ExportedImage, Exporter
from edgeboxes.exporting.ids import INTEGER_PATTERN, iter_annotation_ids
from edgeboxes.exporting.orientation import Loader
from edgeboxes.exporting.records import ImageId, RecordTable
from edgeboxes.exporting.serialization import collect_columns, write_pickle

_TO_INCLUSIVE = np.array([0, 0, -1, -1], np.float32)  # The first and last pixel, 0-based.


class WetectronExporter(Exporter):
    loader: ClassVar[Loader] = "pillow"
    min_boxes = 1

    def get_ids(self, records: RecordTable) -> Iterator[ImageId]:
        # For VOC 2012 test, upstream takes only the digits after `_`, which are not unique. Its
        # maintained forks, OD-WSCL and WeakSAM, convert the whole stem in every split.
        for image_id in iter_annotation_ids(records, self.annotations):
            if self.annotations and self.annotations.kind == "coco":
                yield image_id
            elif INTEGER_PATTERN.fullmatch(str(image_id)):
                yield int(image_id)
            else:
                raise UsageError(
                    f"{self.format} converts each file stem to an integer, but {image_id!r} "
                    f"is not one: {self.duplicate_id_hint}"
                )

    def write(self, path: Path, records: RecordTable, images: Iterator[ExportedImage]) -> None:
        ids, boxes, scores = collect_columns(records, images, lambda boxes: boxes + _TO_INCLUSIVE)
        write_pickle(path, {"indexes": ids, "boxes": boxes, "scores": scores})


EXPORTER = WetectronExporter

"""Detectron2's proposal file: a pickled dictionary of parallel lists."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from edgeboxes.exporting.base import ExportedImage, Exporter
from edgeboxes.exporting.ids import iter_annotation_ids
from edgeboxes.exporting.records import ImageId, RecordTable
from edgeboxes.exporting.serialization import collect_columns, write_pickle

_XYXY_ABS = 0  # Detectron2's BoxMode.


class Detectron2Exporter(Exporter):
    loader = "detectron2"

    def get_ids(self, records: RecordTable) -> Iterable[ImageId]:
        return iter_annotation_ids(records, self.annotations)

    def write(self, path: Path, records: RecordTable, images: Iterator[ExportedImage]) -> None:
        ids, boxes, scores = collect_columns(records, images)
        content = {"ids": ids, "boxes": boxes, "objectness_logits": scores, "bbox_mode": _XYXY_ABS}
        write_pickle(path, content)


EXPORTER = Detectron2Exporter

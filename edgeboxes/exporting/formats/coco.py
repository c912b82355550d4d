"""A COCO results file, for pycocotools: a JSON list with one object per box."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from edgeboxes.exporting.base import ExportedImage, Exporter
from edgeboxes.exporting.ids import INTEGER_PATTERN, iter_annotation_ids
from edgeboxes.exporting.records import ImageId, RecordTable
from edgeboxes.exporting.serialization import format_rows, to_xywh, write_json_items


class CocoExporter(Exporter):
    loader = "annotations"

    def get_ids(self, records: RecordTable) -> Iterable[ImageId]:
        ids = iter_annotation_ids(records, self.annotations)
        if self.annotations and self.annotations.kind == "coco":
            return ids
        stems = map(str, iter_annotation_ids(records, self.annotations))
        return map(int, ids) if all(map(INTEGER_PATTERN.fullmatch, stems)) else ids

    def write(self, path: Path, records: RecordTable, images: Iterator[ExportedImage]) -> None:
        # pycocotools drops boxes whose category is not in the annotations, even with useCats=0.
        category_id = min(self.annotations.category_ids if self.annotations else (), default=1)

        def format_results(image: ExportedImage) -> str:
            prefix = f'\n{{"image_id":{json.dumps(image.record.id)},"category_id":{category_id},'
            template = prefix.replace("%", "%%") + '"bbox":[%d,%d,%d,%d],"score":%.9g}'
            boxes, scores = image.proposals.boxes, image.proposals.scores
            return format_rows(template, ",", *to_xywh(boxes), scores)

        with path.open("w", encoding="ascii") as file:
            write_json_items(file, map(format_results, images))
            file.write("\n")


EXPORTER = CocoExporter

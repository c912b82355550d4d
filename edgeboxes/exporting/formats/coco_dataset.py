"""A COCO annotation file, in which each box is a pseudo-label of the category `object`."""

import json
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from edgeboxes.exporting.base import ExportedImage, Exporter
from edgeboxes.exporting.ids import INTEGER_PATTERN, iter_annotation_ids
from edgeboxes.exporting.records import ExportRecord, RecordTable, store_records
from edgeboxes.exporting.serialization import format_rows, to_xywh, write_json_items

_MAX_ID_DIGITS = 15  # JSON readers that parse numbers as doubles represent these exactly.


class CocoDatasetExporter(Exporter):
    loader = "any"
    is_dataset = True
    uses_source_ids = True

    def get_ids(self, records: RecordTable) -> Iterable[int]:
        """The existing ids if they are distinct integers, or else 1, 2, 3 and so on."""
        # With the source's own ids, the exported file still matches the output.
        use_source_ids = not self.annotations and all(r.source_id is not None for r in records)

        def iter_existing_ids() -> Iterator[str]:
            if use_source_ids:
                return (str(record.source_id) for record in records)
            return map(str, iter_annotation_ids(records, self.annotations))

        if all(map(_is_integer, iter_existing_ids())) and _are_unique(iter_existing_ids()):
            return map(int, iter_existing_ids())
        return range(1, len(records) + 1)

    def write(self, path: Path, records: RecordTable, images: Iterator[ExportedImage]) -> None:
        with path.open("w", encoding="ascii") as file:
            file.write('{"info":{"description":"Object proposals from edgeboxes"},"licenses":[],\n')
            file.write('"categories":[{"id":1,"name":"object","supercategory":"object"}],\n')
            file.write('"images":')
            write_json_items(file, map(_format_image, records))
            file.write(',\n"annotations":')
            write_json_items(file, _format_annotations(images))
            file.write("}\n")


def _is_integer(text: str) -> bool:
    return len(text) <= _MAX_ID_DIGITS and INTEGER_PATTERN.fullmatch(text) is not None


def _are_unique(ids: Iterable[str]) -> bool:
    table = store_records((ExportRecord("", id=int(text)) for text in ids), lambda r: r.id)
    return all(first.id != second.id for first, second in pairwise(table))


def _format_image(record: ExportRecord) -> str:
    return (
        f'\n{{"id":{record.id},"file_name":{json.dumps(record.file_name)},'
        f'"width":{record.width},"height":{record.height}}}'
    )


def _format_annotations(images: Iterable[ExportedImage]) -> Iterator[str]:
    next_id = 1
    for record, proposals, _ in images:
        template = (
            f'\n{{"id":%d,"image_id":{record.id},"category_id":1,'
            '"bbox":[%d,%d,%d,%d],"area":%d,"iscrowd":0,"score":%.9g}'
        )
        x, y, width, height = to_xywh(proposals.boxes)
        ids = np.arange(next_id, next_id + len(x))
        yield format_rows(template, ",", ids, x, y, width, height, width * height, proposals.scores)
        next_id += len(ids)


EXPORTER = CocoDatasetExporter

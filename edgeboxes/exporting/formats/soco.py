"""SoCo's proposal file: a JSON object from each image's name to its x, y, w, h boxes."""

import json
from collections.abc import Iterator
from pathlib import Path

from edgeboxes.exporting.base import ExportedImage, Exporter
from edgeboxes.exporting.ids import get_name_before_first_dot
from edgeboxes.exporting.records import RecordTable
from edgeboxes.exporting.serialization import format_rows, to_xywh, write_json_items


class SocoExporter(Exporter):
    loader = "pillow"
    duplicate_id_hint = (
        "soco identifies an image by its file name up to the first dot, so rename one and run again"
    )

    def get_ids(self, records: RecordTable) -> Iterator[str]:
        return (get_name_before_first_dot(record.file_name) for record in records)

    def write(self, path: Path, records: RecordTable, images: Iterator[ExportedImage]) -> None:
        items = (
            f"\n{json.dumps(record.id)}:[{format_rows('[%d,%d,%d,%d]', ',', *to_xywh(p.boxes))}]"
            for record, p, _ in images
        )
        with path.open("w", encoding="ascii") as file:
            write_json_items(file, items, "{}")
            file.write("\n")


EXPORTER = SocoExporter

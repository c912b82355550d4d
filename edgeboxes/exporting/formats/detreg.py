"""DETReg's cache directory: one n×4 .npy file per image."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from edgeboxes.exporting.base import ExportedImage, Exporter
from edgeboxes.exporting.ids import get_name_before_first_dot
from edgeboxes.exporting.records import RecordTable


class DetregExporter(Exporter):
    loader = "pillow"
    min_boxes = 2  # DETReg replaces an image that has fewer with a random other image.
    is_directory = True
    duplicate_id_hint = (
        "detreg identifies an image by its file name up to the first dot, "
        "so rename one and run again"
    )

    def get_ids(self, records: RecordTable) -> Iterator[str]:
        return (get_name_before_first_dot(record.file_name) for record in records)

    def write(self, path: Path, records: RecordTable, images: Iterator[ExportedImage]) -> None:
        path.mkdir()
        for record, proposals, _ in images:
            # Exclusive creation detects ids that collide on a case-insensitive file system.
            with (path / f"{record.id}.npy").open("xb") as file:
                np.save(file, proposals.boxes)
        if self.skipped:
            self.notes.append("DETReg runs Selective Search on each image that has no file.")


EXPORTER = DetregExporter

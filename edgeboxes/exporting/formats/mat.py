"""The MATLAB version 5 file of Fast R-CNN, OICR and WSDDN."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.io import savemat

from edgeboxes.errors import UsageError
from edgeboxes.exporting.base import ExportedImage, Exporter
from edgeboxes.exporting.ids import iter_annotation_ids
from edgeboxes.exporting.records import ImageId, RecordTable
from edgeboxes.exporting.serialization import collect_columns

_MAX_VARIABLE_BYTES, _BOX_BYTES, _CELL_HEADER_BYTES = 2**31, 16, 56
_TO_ONE_BASED = np.array([1, 1, 0, 0], np.float32)


class MatExporter(Exporter):
    loader = "mixed"
    min_boxes = 2  # WSDDN indexes `max(boxes)`, which is a scalar for a single box.
    is_positional = True
    duplicate_id_hint = (
        "give --annotations a VOC directory whose split lists each image with its directory"
    )

    def get_ids(self, records: RecordTable) -> Iterable[ImageId]:
        is_voc = self.annotations and self.annotations.kind == "voc"
        return iter_annotation_ids(records, self.annotations if is_voc else None)

    def validate(self, records: RecordTable) -> None:
        size = sum(_CELL_HEADER_BYTES + _BOX_BYTES * record.box_count for record in records)
        if size >= _MAX_VARIABLE_BYTES:
            raise UsageError(
                "nothing written: the boxes exceed a mat file's limit of 2 GiB: lower --max-boxes"
            )

    def write(self, path: Path, records: RecordTable, images: Iterator[ExportedImage]) -> None:
        ids, boxes, scores = collect_columns(records, images, _to_matlab_boxes)
        columns = {"images": ids, "boxes": boxes, "boxScores": [s[:, None] for s in scores]}
        cells = {name: np.fromiter(c, object, len(c))[None] for name, c in columns.items()}
        with path.open("wb") as file:
            savemat(file, cells)


def _to_matlab_boxes(boxes: NDArray[np.float32]) -> NDArray[np.float32]:
    """The top, left, bottom and right pixel, 1-based."""
    return (boxes + _TO_ONE_BASED)[:, [1, 0, 3, 2]]


EXPORTER = MatExporter

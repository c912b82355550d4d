"""The proposal file of MMDetection 2 and WSOD2: a pickled list of n×5 arrays, by position."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from edgeboxes.exporting.base import ExportedImage, Exporter
from edgeboxes.exporting.formats.mmdet import PICKLE_SUFFIXES, SUFFIX_NOTE
from edgeboxes.exporting.ids import iter_annotation_ids
from edgeboxes.exporting.records import ImageId, RecordTable
from edgeboxes.exporting.serialization import write_pickle


class Mmdet2Exporter(Exporter):
    loader = "opencv"
    is_positional = True

    def get_ids(self, records: RecordTable) -> Iterable[ImageId]:
        return iter_annotation_ids(records, self.annotations)

    def write(self, path: Path, records: RecordTable, images: Iterator[ExportedImage]) -> None:
        arrays = {r.position: np.column_stack([p.boxes, p.scores]) for r, p, _ in images}
        write_pickle(path, [arrays[position] for position in range(len(records))])
        if not self.destination.name.endswith(PICKLE_SUFFIXES):
            self.notes.append(SUFFIX_NOTE)


EXPORTER = Mmdet2Exporter

"""MMDetection 3's proposal file: a pickled dictionary, keyed by `directory/file.jpg`."""

import posixpath
from collections.abc import Iterator
from pathlib import Path

from edgeboxes.errors import UsageError
from edgeboxes.exporting.base import ExportedImage, Exporter
from edgeboxes.exporting.records import ExportRecord, RecordTable
from edgeboxes.exporting.serialization import collect_columns, write_pickle
from edgeboxes.matching import get_full_path, is_in_container

PICKLE_SUFFIXES = (".pkl", ".pickle")
SUFFIX_NOTE = "MMDetection loads this file only if its name ends in .pkl."


class MmdetExporter(Exporter):
    loader = "opencv"
    uses_image_folder = True
    duplicate_id_hint = (
        "mmdet identifies an image by its last directory and file name, so rename one and run again"
    )

    def get_ids(self, records: RecordTable) -> Iterator[str]:
        row_indexes = set()
        for position, record in enumerate(records):
            name = self._get_lookup_name(record)
            # The loader asserts that there are as many entries as images. A file that is listed
            # twice is found under its first entry, so the second only completes the count.
            yield f"{name}#{position}" if record.row_index in row_indexes else name
            row_indexes.add(record.row_index)

    def _get_lookup_name(self, record: ExportRecord) -> str:
        directory = self.image_folder
        if not directory and self.annotations and self.annotations.kind == "voc":
            directory = "JPEGImages"
        if not directory:
            full_path = get_full_path(record.key or record.file_name, self.get_source(record))
            directory = posixpath.dirname(full_path)
        path = f"{directory.rstrip('/')}/{record.file_name}"
        if is_in_container(path):
            raise UsageError(
                f"mmdet looks an image up by its directory, but {record.key} is at the top level "
                "of a container: name the trainer's image directory with --image-folder"
            )
        return "/".join(path.split("/")[-2:])

    def write(self, path: Path, records: RecordTable, images: Iterator[ExportedImage]) -> None:
        rows = zip(*collect_columns(records, images), strict=True)
        write_pickle(path, {name: {"bboxes": b, "scores": s} for name, b, s in rows})
        if not self.destination.name.endswith(PICKLE_SUFFIXES):
            self.notes.append(SUFFIX_NOTE)


EXPORTER = MmdetExporter

"""A directory with one PNG file per box, and a JSON Lines file that describes the crops."""

import json
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgeboxes.errors import ImageError, UsageError
from edgeboxes.exporting.base import ExportedImage, Exporter
from edgeboxes.exporting.ids import to_relative_path
from edgeboxes.exporting.records import RecordTable
from edgeboxes.image.decode import decode_image
from edgeboxes.image.orientation import apply_orientation
from edgeboxes.source_images import fetch_images
from edgeboxes.utils.formatting import escape_control_characters

_METADATA_NAME = "metadata.jsonl"  # Hugging Face's `imagefolder` loader reads this name.
_FETCH_BATCH_SIZE = 2048


class CropsExporter(Exporter):
    loader = "annotations"
    is_dataset = True
    is_directory = True
    duplicate_id_hint = "crops are named after their image's path, so rename one and run again"

    def get_ids(self, records: RecordTable) -> Iterator[str]:
        return (to_relative_path(record.file_name) for record in records)

    def write(self, path: Path, records: RecordTable, images: Iterator[ExportedImage]) -> None:
        path.mkdir()
        with (path / _METADATA_NAME).open("w", encoding="ascii") as metadata_file:
            for image, data in self._fetch_source_images(images):
                try:
                    pixels = _decode_pixels(data, image.record.orientation)
                except ImageError as error:
                    self._skip_unreadable_image(image, error)
                else:
                    _write_crops(path, image, pixels, metadata_file)

    def _fetch_source_images(
        self, images: Iterator[ExportedImage]
    ) -> Iterator[tuple[ExportedImage, bytes | ImageError]]:
        images_with_boxes = (image for image in images if len(image.proposals.boxes))
        while batch := list(islice(images_with_boxes, _FETCH_BATCH_SIZE)):
            image_by_row = {image.record.row_index: image for image in batch}
            rows = [image.row for image in batch]
            for row, data in fetch_images(self.dataset, rows, self.source_options):
                yield image_by_row[row["row_index"]], data

    def _skip_unreadable_image(self, image: ExportedImage, error: ImageError) -> None:
        key, reason = image.record.key, f"cannot be read from the source: {error}"
        if not self.partial:
            hint = "" if self.annotations else ", or pass --partial to omit such images"
            message = f"nothing written: {key} {reason}. Run the job again{hint}"
            raise UsageError(escape_control_characters(message))
        self.skipped[key] = reason
        self.totals.image_count -= 1
        self.totals.box_count -= len(image.proposals.boxes)


def _decode_pixels(data: bytes | ImageError, orientation: int) -> NDArray[np.uint8]:
    if isinstance(data, ImageError):
        raise data
    stored = decode_image(data, working_pixels=sys.maxsize, exif="ignore")
    return apply_orientation(stored.rgb, orientation)


def _write_crops(
    directory: Path, image: ExportedImage, pixels: NDArray[np.uint8], metadata_file: IO[str]
) -> None:
    record, proposals, _ = image
    (directory / str(record.id)).parent.mkdir(parents=True, exist_ok=True)
    for rank, box in enumerate(proposals.boxes.astype(int).tolist()):
        x0, y0, x1, y1 = box
        name = f"{record.id}-{rank:04}.png"
        with (directory / name).open("xb") as file:
            Image.fromarray(pixels[y0:y1, x0:x1]).save(file, "PNG", compress_level=1)
        score = float(proposals.scores[rank])
        entry = {"file_name": name, "key": record.key, "rank": rank, "box": box, "score": score}
        metadata_file.write(json.dumps(entry) + "\n")


EXPORTER = CropsExporter

"""The interface that each export format implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from edgeboxes.annotations import Annotations
from edgeboxes.exporting.orientation import Loader
from edgeboxes.exporting.records import ExportRecord, ImageId, RecordTable
from edgeboxes.fs import Location, StorageOptions
from edgeboxes.store.reader import Dataset, ImageProposals


class ExportedImage(NamedTuple):
    record: ExportRecord
    proposals: ImageProposals  # In the record's frame. The whole image is 0, 0, width, height.
    row: dict[str, Any]  # The image's row in the output's index.


@dataclass
class ExportTotals:
    image_count: int = 0
    box_count: int = 0
    empty_keys: list[str] = field(default_factory=list)


@dataclass
class Exporter(ABC):
    """One export. The class attributes state what the format's loader requires."""

    loader: ClassVar[Loader]  # Determines the frame of a rotated image.
    min_boxes: ClassVar[int] = 0
    # A dataset lists its own images, so failed ones can be omitted. A proposal file must contain
    # every image that the trainer looks up.
    is_dataset: ClassVar[bool] = False
    is_positional: ClassVar[bool] = False  # The trainer matches images by position in the file.
    is_directory: ClassVar[bool] = False
    uses_image_folder: ClassVar[bool] = False
    uses_source_ids: ClassVar[bool] = False  # A row then has one record per id in its source.
    duplicate_id_hint: ClassVar[str] = (
        "give --annotations a COCO JSON file that numbers the images, "
        "as --format coco-dataset writes"
    )

    format: str
    dataset: Dataset
    destination: Location
    annotations: Annotations | None
    image_folder: str | None
    partial: bool
    source_options: StorageOptions
    totals: ExportTotals = field(default_factory=ExportTotals)
    skipped: dict[str, str] = field(default_factory=dict)  # The reason for each omitted key.
    notes: list[str] = field(default_factory=list)  # Lines for the summary.

    @abstractmethod
    def get_ids(self, records: RecordTable) -> Iterable[ImageId]:
        """The name under which the trainer looks up each record, including those with a problem."""

    def validate(self, records: RecordTable) -> None:  # noqa: B027
        """Raise `UsageError` if the format cannot represent `records` as a whole."""

    @abstractmethod
    def write(self, path: Path, records: RecordTable, images: Iterator[ExportedImage]) -> None:
        """Create the local `path`. `records` is in file order, and `images` in storage order."""

    def get_source(self, record: ExportRecord) -> dict[str, str]:
        """The manifest's description of the source that contains the record's image."""
        return self.dataset.manifests[record.output_index].settings.source

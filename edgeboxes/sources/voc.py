"""The images of a split of a VOC directory."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from edgeboxes.annotations import AnnotatedImage
from edgeboxes.annotations.voc import list_images
from edgeboxes.annotations.voc_layout import read_layout
from edgeboxes.annotations.voc_xml import read_xml
from edgeboxes.errors import ImageError, UsageError
from edgeboxes.fs import Location, ObjectError
from edgeboxes.sources.base import make_entry_batch
from edgeboxes.sources.canaries import Canaries
from edgeboxes.sources.entries import MISSING, add_labels
from edgeboxes.sources.objects import FetchRequest, ObjectSource
from edgeboxes.sources.paths import escape_invalid_utf8, get_version, iter_pages


@dataclass(frozen=True)
class VocSource(ObjectSource):
    directory: Location
    split: str | None

    @classmethod
    def open(cls, directory: Location, split: str | None) -> "VocSource":
        layout = read_layout(directory, split)
        if not (images := list_images(layout)):
            raise UsageError(f"{layout.split_file or directory} lists no images")
        root = directory / layout.image_directory if layout.image_directory else directory
        canaries = Canaries.select([images], lambda image: root / image.file_name)
        return cls(root, canaries, directory, layout.split)

    def describe(self) -> dict[str, str]:
        description = {"kind": "voc", "uri": self.directory.uri}
        if self.root == self.directory:  # Otherwise the root is JPEGImages.
            description["image_root"] = self.root.uri
        return description | ({"split": self.split} if self.split else {})

    def get_local_paths(self) -> list[str]:
        return [self.directory.path] if self.directory.is_local else []

    def iter_entries(self, skipped: Counter[str]) -> Iterator[pa.RecordBatch]:
        layout = read_layout(self.directory, self.split)

        def make_entry(image: AnnotatedImage) -> tuple[str, str, str]:
            version = layout.image_versions.get(image.file_name)
            if version is None:  # A local listing gives a linked directory only one of its names.
                location = self.root / image.file_name
                version = get_version(location) if location.is_local else MISSING
            # The XML gives the size, which decides the frame, so a change to it is a new version.
            version = add_labels(version, layout.xml_versions.get(image.xml_name or "", ""))
            metadata = json.dumps([image.file_name, image.id, image.xml_name])
            return escape_invalid_utf8(image.file_name), version, metadata

        for page in iter_pages(list_images(layout)):
            keys, versions, metadata = zip(*map(make_entry, page), strict=True)
            yield make_entry_batch(keys, versions, read_metadata=metadata)

    def resolve_entry(self, name: str, read_metadata: str | None) -> FetchRequest:
        """Workers read the XML files, which saves each resumed run a request per image."""
        if read_metadata is None:
            return FetchRequest(self.root / name)
        file_name, image_id, xml_name = json.loads(read_metadata)
        request = FetchRequest(self.root / file_name, escape_invalid_utf8(image_id))
        if xml_name is None:
            return request
        try:
            record = self.canaries.read_with_outage_check(self.directory / xml_name, read_xml)
        except (UsageError, ObjectError) as error:
            return request._replace(error=ImageError("annotation", str(error)))
        return request._replace(annotated_size=record.size)

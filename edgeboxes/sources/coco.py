"""The images of a COCO JSON file."""

import json
import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import pyarrow as pa

from edgeboxes.annotations import AnnotatedImage, redact_name
from edgeboxes.annotations.coco import read_coco
from edgeboxes.annotations.names import KeyAssigner, is_url
from edgeboxes.errors import UsageError
from edgeboxes.fs import Location, StorageOptions
from edgeboxes.sources.base import make_entry_batch
from edgeboxes.sources.canaries import Canaries, sample_evenly
from edgeboxes.sources.entries import MISSING, add_labels
from edgeboxes.sources.objects import PathSource
from edgeboxes.sources.paths import PathResolver, is_web, iter_pages

_MAX_ROOT_SUBDIRECTORIES = 20


@dataclass(frozen=True)
class CocoSource(PathSource):
    file: Location
    # Parsed once, for the driver. Workers find what they need in their entries.
    images: list[AnnotatedImage] | None = field(default=None, repr=False)

    @classmethod
    def open(
        cls, file: Location, image_root: Location | None, storage_options: StorageOptions
    ) -> "CocoSource":
        images = read_coco(file, objects=False).images
        if not images:
            raise UsageError(f"{file} lists no images")
        paths = list(map(_get_path, images))
        root = image_root or _find_image_root(file, paths, storage_options)
        resolver = PathResolver(root, storage_options, is_explicit=image_root is not None)
        canaries = Canaries.select([paths], resolver.resolve, f". Check --image-root={root}")
        return cls(root, canaries, resolver, file, images)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"images": None}

    def describe(self) -> dict[str, str]:
        return {"kind": "coco", "uri": self.file.uri, "image_root": self.root.uri}

    def iter_entries(self, skipped: Counter[str]) -> Iterator[pa.RecordBatch]:
        records = defaultdict(list)  # One file may be listed under several ids.
        for image in self.images or read_coco(self.file, objects=False).images:
            records[_get_path(image)].append(image)
        assigner = KeyAssigner(lambda: records, self.resolver.split_query)
        remote_versions = self._list_remote_versions(list(records))

        def make_entry(path: str) -> tuple[str, str, str | None]:
            key, image_ids = assigner.get_key(path), [str(image.id) for image in records[path]]
            size = next((image.size for image in records[path] if image.size), None)
            version = self.resolver.get_local_version(path) or remote_versions.get(path, "")
            # The ids and the size are part of the row, so a change to either is a new version.
            labels = json.dumps([image_ids[0], size, *image_ids[1:]])
            metadata = self.encode_read_metadata(None if key == path else path, image_ids, size)
            return key, add_labels(version, labels), metadata

        for page in iter_pages(records):
            keys, versions, metadata = zip(*map(make_entry, page), strict=True)
            yield make_entry_batch(keys, versions, read_metadata=metadata)

    def _list_remote_versions(self, paths: list[str]) -> dict[str, str]:
        """Return the versions of the paths below a remote root, from one listing.

        Workers request the versions of other remote images, including all on the web.
        """
        if self.root.is_local or is_web(self.root):
            return {}
        prefix = self.root.uri.rstrip("/") + "/"
        uris = {path: self.resolver.resolve(path).uri for path in paths if not is_url(path)}
        names = {path: uri[len(prefix) :] for path, uri in uris.items() if uri.startswith(prefix)}
        if not names:
            return {}
        requested = set(names.values())
        directory = posixpath.commonpath([posixpath.dirname(name) for name in requested])
        versions = {
            name: file.version
            for file in (self.root / directory if directory else self.root).walk()
            if (name := posixpath.join(directory, file.name)) in requested
        }
        return {path: versions.get(name, MISSING) for path, name in names.items()}


def _get_path(image: AnnotatedImage) -> str:
    return image.secret_url or image.file_name


def _find_image_root(file: Location, paths: list[str], storage_options: StorageOptions) -> Location:
    """Return the one conventional directory that contains the images, such as `../train2017`."""
    parent, grandparent = file.parent, file.parent.parent
    sample = sample_evenly([path for path in paths if not is_url(path)], 3)
    if not sample:
        return parent
    split = file.name.rpartition(".")[0].rpartition("_")[2]
    candidates = [parent, parent / "images", parent / "data", parent / split, grandparent]
    candidates += [grandparent / "images", grandparent / split, grandparent / "images" / split]
    directories = (child.name for child in parent.list_children() if child.name.endswith("/"))
    candidates += [parent / name[:-1] for name in islice(directories, _MAX_ROOT_SUBDIRECTORIES)]

    # Absolute paths resolve alike under every root, so those roots count as one.
    roots = {
        resolver.resolve(sample[0]).uri: resolver.root
        for resolver in (PathResolver(root, storage_options) for root in reversed(candidates))
        if any(map(resolver.exists, sample))
    }
    if len(roots) != 1:
        matches = " and ".join(sorted(roots))
        cause = f"{matches} both exist" if roots else f"{redact_name(sample[0])} is not beside it"
        raise UsageError(f"{file} needs --image-root, the directory of its images: {cause}")
    return roots.popitem()[1]

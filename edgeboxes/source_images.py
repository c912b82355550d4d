"""Fetching the images that a dataset's rows were computed from, verified against the rows."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from edgeboxes.errors import AmbiguousKeyError, ImageError
from edgeboxes.fs import StorageOptions, get_portable_version
from edgeboxes.sources.base import FetchedImage
from edgeboxes.sources.entries import get_storage_version, is_known_version
from edgeboxes.sources.lookup import fetch_keys
from edgeboxes.store.reader import Dataset

Row = Mapping[str, Any]


def fetch_images(
    dataset: Dataset, rows: Iterable[Row], storage_options: StorageOptions | None = None
) -> Iterator[tuple[Row, bytes | ImageError]]:
    """Yield each of `rows`, which come from `Dataset.iter_rows`, with its image, in any order.

    An image that is missing or unreadable, or differs from the one that the run read, is an
    `ImageError`. An error of the source as a whole is raised.
    """
    rows_by_output: dict[int, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        rows_by_output[row["output_index"]][row["key"]].append(row)
    for output_index, pending in rows_by_output.items():
        manifest = dataset.manifests[output_index]
        entries = {row["entry"] for group in pending.values() for row in group if row["entry"]}
        source = manifest.settings.source
        for image in fetch_keys(source, list(pending), sorted(entries), storage_options):
            for row in pending.pop(image.key, ()):
                if manifest.duplicate_keys and _is_ambiguous_key(dataset, image.key):
                    yield row, ImageError("changed", "several images in the source have this key")
                else:
                    yield row, _verify_image(image, row)
        for group in pending.values():
            for row in group:
                yield row, ImageError("missing", "the image is no longer in the source")


def _is_ambiguous_key(dataset: Dataset, key: str) -> bool:
    """Only format version 1 has duplicate keys, and it has no checksum to distinguish them."""
    try:
        dataset.by_key(key)
    except AmbiguousKeyError:
        return True
    return False


def _verify_image(image: FetchedImage, row: Row) -> bytes | ImageError:
    if isinstance(image.data, ImageError):
        return image.data
    if row["source_sha256"]:
        if hashlib.sha256(image.data).hexdigest() == row["source_sha256"]:
            return image.data
        return ImageError("changed", "the image has changed since the run")
    # Format version 1 records a storage version instead of a checksum.
    version = get_portable_version(get_storage_version(row["source_version"] or ""))
    if is_known_version(version) and version == get_portable_version(image.version):
        return image.data
    return ImageError(
        "changed", "the image may have changed since the run, which recorded no checksum"
    )

"""Checking that an export would replace none of its inputs."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow.compute as pc

from edgeboxes.annotations.names import IMAGE_SUFFIXES, get_suffix
from edgeboxes.errors import UsageError
from edgeboxes.exporting.base import Exporter
from edgeboxes.fs import Location
from edgeboxes.matching import get_full_path
from edgeboxes.sources.entries import PARQUET_SUFFIXES, TAR_SUFFIXES
from edgeboxes.store.layout import RESERVED_NAMES

_IMAGE_AND_CONTAINER_SUFFIXES = IMAGE_SUFFIXES | TAR_SUFFIXES | PARQUET_SUFFIXES
_VOC_SUFFIXES = (".xml", ".txt")  # Its annotation files and its splits.


def validate_destination(exporter: Exporter) -> None:
    destination = exporter.destination
    if role := _find_input_role(exporter):
        raise UsageError(f"{destination} is {role}: choose another destination")
    if exporter.is_directory:
        # Existing files, such as labels, may have been edited by hand.
        if destination.exists() or not _is_empty(destination):
            raise UsageError(f"{destination} is not an empty directory: delete it, or name another")
    elif destination.is_local:
        path = Path(destination.path)
        if path.is_dir():
            raise UsageError(f"{destination} is a directory: name the file to write")
        if path.exists() and not path.is_file():
            raise UsageError(f"{destination} is a device or a pipe: name a regular file")
    elif not destination.path or not _is_empty(destination):
        raise UsageError(f"{destination} is a directory: name the file to write")


def _is_empty(directory: Location) -> bool:
    return next(directory.list_children(), None) is None


def _find_input_role(exporter: Exporter) -> str | None:
    """Which input the destination is, as a predicate for its name. None if it is no input."""
    destination, dataset = exporter.destination, exporter.dataset
    for output in dataset.outputs:
        if any(_is_within(destination, (output / name).uri) for name in RESERVED_NAMES):
            return f"part of the output {output}"
    if not destination.exists():
        return None

    suffix = get_suffix(_resolve_links(destination.uri))
    for uri, role in _iter_input_uris(exporter):
        if _is_same_file(destination, uri):
            return role
        if suffix in _VOC_SUFFIXES and _is_within(destination, uri):
            return f"part of {role}"
    # The suffix also protects the images that have no row, and the targets of symbolic links.
    if suffix in _IMAGE_AND_CONTAINER_SUFFIXES or _is_source_image(exporter):
        return "an image or a container of images"
    return None


def _iter_input_uris(exporter: Exporter) -> Iterator[tuple[str, str]]:
    if exporter.annotations:
        yield exporter.annotations.location.uri, "the annotations"
    for manifest in exporter.dataset.manifests:
        yield manifest.settings.source["uri"], "the run's source"


def _is_source_image(exporter: Exporter) -> bool:
    """Whether the destination is the file of a row, which may have any suffix."""
    destination = exporter.destination
    names = {destination.name, _resolve_links(destination.uri).rpartition("/")[2]}
    pattern = "(^|/)({})(/|$)".format("|".join(map(re.escape, names)))
    for table in exporter.dataset.iter_index(["key"]):
        for row in table.filter(pc.match_substring_regex(table["key"], pattern)).to_pylist():
            source = exporter.dataset.manifests[row["output_index"]].settings.source
            if _is_within(get_full_path(row["key"], source), destination.uri):
                return True
    return False


# These compare URIs and ignore S3 endpoints, since a manifest does not record the source's.


def _resolve_links(uri: str) -> str:
    return uri if "://" in uri else os.path.realpath(uri)


def _is_within(inner: Location | str, outer_uri: str) -> bool:
    return f"{_resolve_links(str(inner))}/".startswith(f"{_resolve_links(outer_uri).rstrip('/')}/")


def _is_same_file(destination: Location, uri: str) -> bool:
    if destination.is_local and Path(uri).exists():
        return Path(uri).samefile(destination.path)  # Also on a case-insensitive file system.
    return destination.uri == uri

"""Fetching a few images of a finished output again, from the source that its manifest records."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from edgeboxes.annotations.names import is_url
from edgeboxes.errors import EdgeBoxesError
from edgeboxes.fs import StorageOptions, parse_location
from edgeboxes.sources.base import FetchedImage, Source, iter_rows, make_entry_batch
from edgeboxes.sources.canaries import Canaries
from edgeboxes.sources.containers import ContainerSource
from edgeboxes.sources.detect import open_source
from edgeboxes.sources.entries import get_base_name, get_container_name, qualify_key
from edgeboxes.sources.objects import PathSource
from edgeboxes.sources.paths import PathResolver, escape_invalid_utf8, is_web


@dataclass(frozen=True)
class _KeySource(PathSource):
    """Reads keys as paths, so that their list need not be read again, or even exist."""

    def describe(self) -> dict[str, str]:
        return {"kind": "list", "image_root": self.root.uri}

    def iter_entries(self, skipped: Counter[str]) -> Iterator[pa.RecordBatch]:
        return iter(())


def fetch_keys(
    description: Mapping[str, str],
    keys: Collection[str],
    entries: Collection[str] = (),
    storage_options: StorageOptions | None = None,
) -> Iterator[FetchedImage]:
    """Yield the images of `keys`, in any order. Of containers, only the named `entries` are read.

    A key that its container no longer has is omitted.
    """
    storage_options, remaining = storage_options or StorageOptions(), set(keys)
    source: Source
    if description["kind"] in ("list", "coco"):
        source, batch = _open_listed_keys(description, list(keys), storage_options)
    else:
        source = _reopen_source(description, storage_options)
        batch = make_entry_batch(list(keys), [""] * len(keys))
    table = pa.Table.from_batches([batch])
    if isinstance(source, ContainerSource):
        table = _find_splits(source, entries)
    for image in (image for images, _ in source.read_entries(table) for image in images):
        spellings = [image.key]
        if source.has_containers:  # A repeated name has its position, or its split's in format 2.
            spellings[:0] = [qualify_key(image.entry, image.key, p) for p in (image.position, None)]
        if key := next((key for key in spellings if key in remaining), None):
            remaining.remove(key)
            yield image._replace(key=key)
        if not remaining:
            return


def _reopen_source(description: Mapping[str, str], storage_options: StorageOptions) -> Source:
    kind = description["kind"]
    names = ("split",) if kind == "voc" else ("column", "image_root")
    options = {name: description[name] for name in names if name in description}
    return open_source(description["uri"], storage_options, None, source_kind=kind, **options)


def _find_splits(source: ContainerSource, entries: Collection[str]) -> pa.Table:
    containers = set(map(get_container_name, entries))
    pages = source.files.iter_files(source.suffixes, Counter())
    files = [
        file for page in pages for file in page if escape_invalid_utf8(file.name) in containers
    ]
    splits = pa.Table.from_batches([source.make_entries(files, Counter())])
    is_requested = [name in entries for name in splits["name"].to_pylist()]
    return splits.filter(pa.array(is_requested, pa.bool_()))


def _open_listed_keys(
    description: Mapping[str, str], keys: list[str], storage_options: StorageOptions
) -> tuple[Source, pa.RecordBatch]:
    root = parse_location(description["image_root"], storage_options)
    if is_web(root) or any(is_url(key) and key.lower().startswith("http") for key in keys):
        # Only the list has the queries. If it is unreadable, the URLs may work without them.
        with suppress(EdgeBoxesError):
            source = _reopen_source(description, storage_options)
            metadata = _find_read_metadata(source, keys)
            return source, make_entry_batch(keys, [""] * len(keys), None, metadata)
    # The manifest does not record whether the root was given, and so applies to absolute paths.
    resolver = PathResolver(root, storage_options, is_explicit=True)
    absolute_keys = [key for key in keys if key.startswith(("/", "~/"))]
    if not any(map(resolver.exists, absolute_keys)):
        resolver = PathResolver(root, storage_options)
    source = _KeySource(root, Canaries.select([keys], resolver.resolve), resolver)
    return source, make_entry_batch(keys, [""] * len(keys))


def _find_read_metadata(source: Source, keys: list[str]) -> list[str | None]:
    """Return each key's read metadata. Format 2 had no digests, so a key may be a base name."""
    exact: dict[str, str | None] = {}
    by_base_name: dict[str, str | None] = {}
    requested = set(keys)
    for batch in source.iter_entries(Counter()):
        for name, _, metadata in iter_rows(batch):
            if name in requested:
                exact[name] = metadata
            elif (base_name := get_base_name(name)) in requested:
                by_base_name.setdefault(base_name, metadata)
        if len(exact) == len(requested):
            break
    return list(map((by_base_name | exact).get, keys))

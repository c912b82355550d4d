"""Images named by a list of paths or URLs."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain

import pyarrow as pa

from edgeboxes.annotations.names import KeyAssigner, is_url, normalize_path, redact_name
from edgeboxes.errors import UsageError
from edgeboxes.fs import Location, StorageOptions
from edgeboxes.sources.base import make_entry_batch
from edgeboxes.sources.canaries import Canaries
from edgeboxes.sources.entries import GIVEN, MISSING, add_labels
from edgeboxes.sources.list_parser import ListedImage, ListLayout, ListOptions, detect_layout
from edgeboxes.sources.objects import PathSource
from edgeboxes.sources.paths import (
    PathResolver,
    classify_ignored_file,
    get_version,
    is_web,
    iter_pages,
    make_empty_source_error,
)

# A URL that follows other text would be taken for a path.
_EMBEDDED_URL_PATTERN = re.compile(r"[^?]*[^\w/+.?-]\w+://")


@dataclass(frozen=True)
class ListSource(PathSource):
    layout: ListLayout

    @classmethod
    def open(
        cls, options: ListOptions, image_root: Location | None, storage_options: StorageOptions
    ) -> "ListSource":
        root = image_root or options.file.parent
        resolver = PathResolver(root, storage_options, is_explicit=image_root is not None)
        layout = detect_layout(options, partial(_exists, resolver))
        skipped: Counter[str] = Counter()
        pages = iter_pages(image.path for image in _iter_images(layout, resolver, skipped))
        if not (first_page := next(pages, None)):
            raise make_empty_source_error(options.file.uri, skipped)
        hint = "" if is_url(first_page[0]) else f". Check --image-root={root}"
        canaries = Canaries.select(chain([first_page], pages), resolver.resolve, hint)
        return cls(root, canaries, resolver, layout)

    def describe(self) -> dict[str, str]:
        options = self.layout.options
        column = {"column": options.column} if options.column else {}
        return {"kind": "list", "uri": options.file.uri, "image_root": self.root.uri} | column

    def get_local_paths(self) -> list[str]:
        files = [location for location in self.canaries.locations if location.is_local]
        return sorted({file.parent.path for file in files if get_version(file) != MISSING})

    def iter_entries(self, skipped: Counter[str]) -> Iterator[pa.RecordBatch]:
        assigner = KeyAssigner(
            lambda: (image.path for image in _iter_images(self.layout, self.resolver, Counter())),
            self.resolver.split_query,
        )

        def make_entry(image: ListedImage) -> tuple[str, str, str | None]:
            path, given_version, image_id = image
            key = assigner.get_key(path)
            # A request per remote image would delay the start, so workers make those.
            version = self.resolver.get_local_version(path) or (
                given_version and GIVEN + given_version
            )
            image_ids = [] if image_id is None else [image_id]
            metadata = self.encode_read_metadata(None if key == path else path, image_ids)
            return key, add_labels(version, image_id or ""), metadata

        for page in iter_pages(_iter_images(self.layout, self.resolver, skipped)):
            keys, versions, metadata = zip(*map(make_entry, page), strict=True)
            yield make_entry_batch(keys, versions, read_metadata=metadata)


def _has_embedded_url(path: str) -> bool:
    return "://" in path and not is_url(path) and bool(_EMBEDDED_URL_PATTERN.match(path))


def _exists(resolver: PathResolver, path: str) -> bool:
    return not _has_embedded_url(path) and resolver.exists(normalize_path(path))


def _iter_images(
    layout: ListLayout, resolver: PathResolver, skipped: Counter[str]
) -> Iterator[ListedImage]:
    """Yield the listed images with normalized paths, without system files."""
    is_web_root = is_web(resolver.root)
    for path, version, image_id in layout.iter_images(partial(_exists, resolver), skipped):
        if _has_embedded_url(path):
            raise UsageError(
                f"{layout.options.file} has a URL within other text, after "
                f"{path.partition('://')[0]!r}: give each URL a line or a cell of its own"
            )
        path = normalize_path(path)
        # On the web a name says nothing about the content: `/photo/1/` may be an image.
        is_on_web = path[:8].lower().startswith(("http://", "https://")) or is_web_root
        if not is_on_web and classify_ignored_file(path) and (reason := _get_skip_reason(path)):
            skipped[reason] += 1
        else:
            yield ListedImage(path, version, image_id)


def _get_skip_reason(path: str) -> str | None:
    """A listed file is not skipped for being in a hidden directory, such as ~/.cache."""
    reason = classify_ignored_file(path := redact_name(path))
    return classify_ignored_file(path.rpartition("/")[2] or "/") if reason == "hidden" else reason

"""Turns one task into one shard: fetch, reuse or compute each row, and write."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, cached_property, lru_cache
from importlib.metadata import PackageNotFoundError, distribution
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from edgeboxes.job.spec import Action, Job, Task, TaskResult
from edgeboxes.sources.base import ENTRY_SCHEMA, FetchedImage
from edgeboxes.sources.entries import is_known_version, qualify_key, resolve_version
from edgeboxes.store.index import PARTIAL_SUFFIX, Index, SplitRecord
from edgeboxes.store.layout import is_retained
from edgeboxes.store.manifest import LibraryVersions, merge_library_versions
from edgeboxes.store.output import DecodedShard, Output
from edgeboxes.store.schema import INDEX_SCHEMA
from edgeboxes.store.transaction import write_shard
from edgeboxes.store.writer import EncodedShard, Row, ShardWriter, encode_index

Propose = Callable[[FetchedImage], Row]
# Together with the settings, these determine a row: `source_sha256` and `annotated_size`.
ContentKey = tuple[str | None, str | None]

# The distributions that decode, resize or search an image.
_LIBRARIES = (
    *("imagecodecs", "llvmlite", "numba", "numpy", "onnxruntime", "pillow", "simplejpeg"),
    *("opencv-contrib-python", "opencv-contrib-python-headless", "tifffile"),
)
# If only these columns change, the index is replaced and the shard file is kept.
_INDEX_ONLY_COLUMNS = ("source_version", "entry_version", "timeout", "other_image_ids")


def build_shard(job: Job, task: Task, propose: Propose) -> TaskResult:
    """Build the task's shard, and write those of its two files that have changed."""
    replaced = job.output.read_shard(task.replaced_index) if task.replaced_index else None
    builder = ShardBuilder(job, task, propose, replaced)
    shard = builder.encode_shard()
    if replaced:
        shard = _deduplicate_files(shard, replaced, task.generation)
    if shard.metadata.index != task.replaced_index or not replaced:
        write_shard(job.output, shard, task.base_version)
    counts = (builder.counts[name] for name in ("computed", "checked", "restored"))
    return TaskResult(task.label, shard.metadata, builder.library_versions, *counts)


class RowCache:
    """The rows of existing shards by content. Corrupt or missing shards contribute none."""

    def __init__(self, output: Output, rows: Iterable[Row], index_paths: Iterable[str]) -> None:
        self._output, self._index_paths = output, index_paths
        self._loaded_rows = _group_by_content(rows)
        # Images arrive in key or container order, so few shards are needed at a time.
        self._get_shard_rows = lru_cache(maxsize=2)(self._read_shard_rows)

    def find_row(self, content: ContentKey) -> tuple[Row | None, bool]:
        """Return the row that was computed from `content`, and whether it is a retained row."""
        if content in self._loaded_rows or not (path := self._index_path_by_content.get(content)):
            return self._loaded_rows.get(content), False
        return self._get_shard_rows(path).get(content), is_retained(path)

    @cached_property
    def _index_path_by_content(self) -> dict[ContentKey, str]:
        columns = ("source_sha256", "annotated_size")
        paths: dict[ContentKey, str] = {}
        for shard, index in filter(None, self._output.read_indexes(self._index_paths, columns)):
            contents = zip(*(index.rows[name].to_pylist() for name in columns), strict=True)
            paths |= dict.fromkeys(contents, shard.index)
        return paths

    def _read_shard_rows(self, index_path: str) -> dict[ContentKey, Row]:
        shard = self._output.read_shard(index_path)
        return _group_by_content(shard.rows if shard else ())


class ShardBuilder:
    """`replaced` is the shard of `task.replaced_index`, or None if that is absent or corrupt."""

    def __init__(
        self, job: Job, task: Task, propose: Propose, replaced: DecodedShard | None = None
    ) -> None:
        self._job, self._task, self._propose, self._replaced = job, task, propose, replaced
        self._entries = task.entries.to_pylist()
        rows = replaced.rows if replaced else []
        self._cache = RowCache(job.output, rows, task.cache_indexes)
        self._existing_keys = {(row.entry, row.key) for row in rows}
        self._existing_rows: dict[str | None, list[Row]] = defaultdict(list)
        for row in rows:
            self._existing_rows[row.entry].append(row)
        self.counts: Counter[str] = Counter()

    @property
    def library_versions(self) -> LibraryVersions:
        inherited = self._replaced.index.library_versions if self._replaced else None
        uses_libraries = self.counts["computed"] or not inherited
        return merge_library_versions([inherited, get_library_versions() if uses_libraries else {}])

    def encode_shard(self) -> EncodedShard:
        self._resolve_actions()
        existing_splits = {s.name: s for s in self._replaced.index.splits} if self._replaced else {}
        writer, splits = ShardWriter(), []
        streams = self._job.source.read_entries(self._select_entries(Action.READ))
        for entry in self._entries:
            name, max_images = entry["name"], entry["max_images"]
            if entry["action"] == Action.READ:
                images, skipped = next(streams)
                writer.extend(self._make_row(entry, image) for image in islice(images, max_images))
                if self._job.source.has_containers:
                    version = entry["version"] + (PARTIAL_SUFFIX if max_images else "")
                    splits.append(SplitRecord(name, version, dict(skipped)))
            else:
                writer.extend(self._existing_rows[name])
                splits += [existing_splits[name]] if name in existing_splits else []
        settings = self._job.settings
        return writer.finish(self._task.generation, settings, splits, self.library_versions)

    def _resolve_actions(self) -> None:
        """Change STAT to COPY or READ, and COPY to READ if there is no shard to copy from."""
        if self._replaced is None:
            for entry in self._entries:
                if entry["action"] != Action.CARRY:
                    entry["action"] = Action.READ
        unverified = [entry for entry in self._entries if entry["action"] == Action.STAT]
        versions = self._job.source.fetch_versions(self._select_entries(Action.STAT))
        for entry, version in zip(unverified, versions, strict=True):
            rows = self._existing_rows[entry["name"]]
            is_unchanged = is_known_version(version) and {r.source_version for r in rows} == {
                version
            }
            entry["action"] = Action.COPY if is_unchanged else Action.READ
            self.counts["checked"] += is_unchanged

    def _select_entries(self, action: Action) -> pa.Table:
        entries = [entry for entry in self._entries if entry["action"] == action]
        return pa.Table.from_pylist(entries, ENTRY_SCHEMA)

    def _make_row(self, entry: dict[str, Any], image: FetchedImage) -> Row:
        sha256 = hashlib.sha256(image.data).hexdigest() if isinstance(image.data, bytes) else None
        size = image.annotated_size and "{}x{}".format(*image.annotated_size)
        row, is_restored = self._cache.find_row((sha256, size)) if sha256 else (None, False)
        if row is None or (row.error_kind and self._job.should_retry(row.error_kind, row.timeout)):
            row = self._propose(image)
            if row.error_kind == "timeout":
                row = row._replace(timeout=self._job.image_timeout)
            self.counts["computed"] += 1
        else:
            self.counts["restored" if is_restored else "checked"] += 1
        return row._replace(
            key=self._get_key(image),
            image_id=image.image_id,
            other_image_ids=image.other_image_ids,
            source_version=image.version or None,
            source_sha256=sha256,
            annotated_size=size,
            entry=entry["name"],
            entry_version=resolve_version(entry["version"], image.version),
            position=image.position,
            unread_bytes=image.unread_bytes,
        )

    def _get_key(self, image: FetchedImage) -> str:
        """Keep a key that an earlier commit qualified. The next commit checks it again."""
        if image.position is not None and self._existing_keys:
            qualified_key = qualify_key(image.entry, image.key, image.position)
            if (image.entry, qualified_key) in self._existing_keys:
                return qualified_key
        return image.key


@cache
def get_library_versions() -> LibraryVersions:
    """Return this process's versions of the libraries that affect boxes."""
    versions = {}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = [distribution(name).version]
    return versions


def _group_by_content(rows: Iterable[Row]) -> dict[ContentKey, Row]:
    return {(row.source_sha256, row.annotated_size): row for row in rows}


def _deduplicate_files(
    shard: EncodedShard, existing: DecodedShard, generation: int
) -> EncodedShard:
    """Return `shard`, or only a new index for `existing`, or the metadata of `existing` alone."""
    index = Index.from_parquet(shard.index_data)
    if len(index.rows) != len(existing.rows):
        return shard
    # Compaction may have stored the rows in another order, which an index must follow.
    new_order, existing_order = (
        pc.sort_indices(rows, [("entry", "ascending"), ("key", "ascending")])
        for rows in (index.rows, existing.index.rows)
    )
    rows = index.rows.take(new_order.take(pc.sort_indices(existing_order)))
    # Equal checksums imply equal boxes, since such a row is copied.
    columns = [name for name in INDEX_SCHEMA.names if name not in _INDEX_ONLY_COLUMNS]
    if not rows.select(columns).equals(existing.index.rows.select(columns)):
        return shard
    if (
        rows.equals(existing.index.rows)
        and sorted(index.splits) == sorted(existing.index.splits)
        and index.settings == existing.index.settings
    ):
        return EncodedShard(existing.metadata, None, b"")
    updated_index = existing.index._replace(
        rows=rows, splits=index.splits, settings=index.settings, shard_path=existing.metadata.path
    )
    return encode_index(updated_index, generation)

"""Datasets in their published formats, and a source's contents read back."""

import io
import pickle
import tarfile
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from edgeboxes.errors import ImageError
from edgeboxes.fs import parse_location
from edgeboxes.sources.base import ENTRY_SCHEMA, FetchedImage, Source


class Contents(NamedTuple):
    fetched: list[FetchedImage]
    skipped: Counter[str]

    @property
    def data(self) -> dict[str, bytes | str]:
        """By key, each image's bytes or the kind of its error."""
        result = {
            f.key: f.data.kind if isinstance(f.data, ImageError) else f.data for f in self.fetched
        }
        assert len(result) == len(self.fetched), "a key is duplicated"
        return result


def list_entries(source: Source, skipped: Counter[str] | None = None) -> pa.Table:
    batches = source.iter_entries(Counter() if skipped is None else skipped)
    return pa.Table.from_batches(batches, ENTRY_SCHEMA)


def list_versions(source: Source) -> dict[str, str]:
    return {entry["name"]: entry["version"] for entry in list_entries(source).to_pylist()}


def read_contents(source: Source, entries: pa.Table | None = None) -> Contents:
    """List the source as a driver does, and read from its pickle as a worker does."""
    skipped: Counter[str] = Counter()
    entries = list_entries(source, skipped) if entries is None else entries
    fetched: list[FetchedImage] = []
    for images, split_skips in pickle.loads(pickle.dumps(source)).read_entries(entries):
        fetched += images
        skipped += split_skips
    return Contents(fetched, skipped)


def write_files(root: Any, files: dict[str, bytes]) -> None:
    for name, data in files.items():
        (parse_location(root) / name).write(data)


def make_tar(members: Iterable[tuple[str, bytes]], mode: Any = "w", **options: Any) -> bytes:
    """A fractional time gives each member an extended header, as in WebDataset's shards."""
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode, **options) as tar:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(data), 1e9 + 0.5
            tar.addfile(member, io.BytesIO(data))
    return file.getvalue()


def make_parquet(columns: dict[str, Any], **options: Any) -> bytes:
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, **options)
    return file.getvalue()

"""Finished outputs written directly from rows, without a job."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from edgeboxes.parameters import ALGORITHM_REVISION, Parameters
from edgeboxes.store.layout import INDEX, MANIFEST, SHARDS
from edgeboxes.store.manifest import Manifest, Settings, Totals
from edgeboxes.store.writer import Row, ShardWriter


def write_output(
    directory: Path,
    rows: Sequence[Row],
    *,
    shard_size: int = 1000,
    source: dict[str, str] | None = None,
    exif: str = "apply",
    algorithm_revision: int = ALGORITHM_REVISION,
    **manifest_fields,
) -> Manifest:
    """Write `rows` as an output. A second call on the same directory simulates an update."""
    source = source or {"kind": "folder", "uri": "/images"}
    settings = Settings(source, asdict(Parameters()), exif, None, algorithm_revision)
    manifest_path, generation = directory / MANIFEST, 1
    if manifest_path.exists():
        generation += Manifest.from_json(manifest_path.read_bytes(), str(directory)).generation
    for name in (SHARDS, INDEX):
        (directory / name).mkdir(parents=True, exist_ok=True)
    replaced_paths = list(directory.glob("*/[0-9]*-*.*"))

    shards = []
    for start in range(0, len(rows), shard_size):
        writer = ShardWriter()
        writer.extend(rows[start : start + shard_size])
        metadata, data, index_data = writer.finish(generation, settings)
        assert data is not None
        (directory / metadata.path).write_bytes(data)
        (directory / metadata.index).write_bytes(index_data)
        shards.append(metadata)
    manifest_fields.setdefault("duplicate_keys", len(rows) - len({row.key for row in rows}))
    manifest = Manifest(settings, shards, Totals.from_shards(shards), generation, **manifest_fields)
    manifest_path.write_bytes(manifest.to_json())
    for path in replaced_paths:
        path.unlink()
    return manifest

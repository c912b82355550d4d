"""One generation of each of a dataset's outputs. Files are immutable, but updates delete them."""

from collections.abc import Sequence
from typing import NamedTuple

from edgeboxes.fs import Location
from edgeboxes.store.key_index import KeyIndex
from edgeboxes.store.manifest import Manifest, Settings
from edgeboxes.store.output import Output
from edgeboxes.store.shard_reader import ShardReader


class Provenance(NamedTuple):
    """What an output's boxes were computed from. An update preserves it; an overwrite may not."""

    settings: Settings
    original_source: dict[str, str]

    @classmethod
    def from_manifest(cls, manifest: Manifest) -> "Provenance":
        return cls(manifest.settings, manifest.original_source or manifest.settings.source)

    def is_continued_by(self, later: "Provenance") -> bool:
        """Whether `later` has the same settings, and the same source or a moved copy of it."""
        return self.settings.is_compatible_with(later.settings) and (
            self.settings.source == later.settings.source
            or self.original_source == later.original_source
        )


class Snapshot(NamedTuple):
    manifests: list[Manifest]  # One per output.
    shards: list[ShardReader]  # In storage order: by output, then as in its manifest.
    key_index: KeyIndex

    @property
    def provenances(self) -> list[Provenance]:
        return [Provenance.from_manifest(manifest) for manifest in self.manifests]

    def has_same_shards(self, other: "Snapshot") -> bool:
        return [m.shards for m in self.manifests] == [m.shards for m in other.manifests]


def read_snapshot(outputs: Sequence[Location]) -> Snapshot:
    manifests = [Output(output).read_manifest() for output in outputs]
    shards = [
        ShardReader(output, output_index, manifest.settings, metadata)
        for output_index, (output, manifest) in enumerate(zip(outputs, manifests, strict=True))
        for metadata in manifest.shards
    ]
    return Snapshot(manifests, shards, KeyIndex(shards))

"""`manifest.json`: what an output was computed from, and the shards that make it up."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import UTC, datetime
from typing import Any, TypeVar

from edgeboxes import __version__
from edgeboxes.errors import NewerFormatError, UsageError
from edgeboxes.parameters import PRESETS
from edgeboxes.store.schema import FORMAT_VERSION

COORDINATES = (
    "x0, y0, x1, y1 in whole pixels of the width by height frame; "
    "the whole image is 0, 0, width, height"
)

Dataclass = TypeVar("Dataclass")
# By distribution name, every version that computed rows.
LibraryVersions = dict[str, list[str]]


@dataclass(frozen=True)
class Settings:
    """Everything that determines the rows."""

    source: dict[str, str]
    parameters: dict[str, Any]
    exif: str
    edge_model_sha256: str | None
    algorithm_revision: int
    descriptor_model_sha256: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "parameters", _to_json_values(self.parameters))

    @property
    def models(self) -> dict[str, str | None]:
        """The models' checksums, by parameter."""
        return {"edges": self.edge_model_sha256, "descriptors": self.descriptor_model_sha256}

    def diff_settings(self, requested: "Settings") -> list[str]:
        """Return a message for each setting in which `requested` differs."""
        existing, new = self._to_comparable(), requested._to_comparable()
        return [
            f"{name}: the existing output has {existing.get(name)!r}, "
            f"but this run requested {new.get(name)!r}"
            for name in existing | new
            if existing.get(name) != new.get(name)
        ]

    def is_compatible_with(self, requested: "Settings") -> bool:
        """Whether `requested` gives the same boxes, that is, differs at most in `source`."""
        moved = replace(self, source=requested.source)
        return moved == requested or not moved.diff_settings(requested)

    def _to_comparable(self) -> dict[str, Any]:
        # A parameter that `self.parameters` predates takes its value from the nearest preset.
        presets = (_to_json_values(asdict(preset)) for preset in PRESETS.values())
        nearest = max(presets, key=lambda p: sum(p.get(k) == v for k, v in self.parameters.items()))
        parameters = nearest | self.parameters
        # A model is identified by its checksum, not by its path.
        parameters |= {
            name: f"the model {sha256}" for name, sha256 in self.models.items() if sha256
        }
        return {
            "algorithm revision": self.algorithm_revision,
            **{f"source {name}": value for name, value in self.source.items()},
            **parameters,
            "exif": self.exif,
        }


def _to_json_values(parameters: dict[str, Any]) -> dict[str, Any]:
    """Convert tuples to lists, as a JSON round trip does."""
    return {k: list(v) if isinstance(v, tuple) else v for k, v in parameters.items()}


@dataclass
class Totals:
    """Counts that merge by addition."""

    images: int = 0
    boxes: int = 0
    bytes: int = 0
    rotated: int = 0
    failures: dict[str, int] = field(default_factory=dict)  # By `error_kind`.
    skipped: dict[str, int] = field(default_factory=dict)  # Files that are not images, by kind.
    multipage: int = 0  # Files of which only the first page was read.
    retained: int = 0  # Rows in `Manifest.retained`, which no other count includes.

    @property
    def failed(self) -> int:
        return sum(self.failures.values())

    def add(self, shard: "ShardMetadata") -> None:
        self.images += shard.rows
        self.boxes += shard.boxes
        self.bytes += shard.bytes
        self.rotated += shard.rotated
        self.multipage += shard.multipage
        for counts, added in (self.failures, shard.failures), (self.skipped, shard.skipped):
            for kind, count in added.items():
                counts[kind] = counts.get(kind, 0) + count

    @classmethod
    def from_shards(
        cls, shards: Iterable["ShardMetadata"], skipped: dict[str, int] | None = None
    ) -> "Totals":
        totals = cls(skipped=dict(skipped or {}))
        for shard in shards:
            totals.add(shard)
        return totals


@dataclass(frozen=True)
class ShardMetadata:
    """One Parquet file and its index. Paths are relative to the output."""

    path: str
    rows: int
    sha256: str
    bytes: int
    index: str
    index_sha256: str
    boxes: int
    rotated: int
    failures: dict[str, int]
    skipped: dict[str, int]
    multipage: int = 0

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


@dataclass(frozen=True)
class Manifest:
    settings: Settings
    shards: list[ShardMetadata]
    totals: Totals
    generation: int = 1  # Each update adds one.
    limited: bool = False  # `--limit` excluded part of the source.
    duplicate_keys: int = 0  # Rows after the first of their key. Only format version 1 has any.
    # Rows of images that left the source or became unreadable, kept until `--prune`.
    retained: list[ShardMetadata] = field(default_factory=list)
    # If the source has moved, the source of the first run or of the last `--overwrite`.
    original_source: dict[str, str] | None = None
    library_versions: LibraryVersions = field(default_factory=dict)
    package_version: str = __version__
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))

    @property
    def all_shards(self) -> list[ShardMetadata]:
        return self.shards + self.retained

    def to_json(self) -> bytes:
        nested = {"settings", "totals", "shards", "retained"}
        document = {
            "format_version": FORMAT_VERSION,
            **{name: value for name, value in vars(self).items() if name not in nested},
            **vars(self.settings),
            "coordinates": COORDINATES,
            "totals": {**vars(self.totals), "failed": self.totals.failed},
            "shards": [vars(shard) for shard in self.shards],
            "retained": [vars(shard) for shard in self.retained],
        }
        return json.dumps(document, indent=1).encode()

    @classmethod
    def from_json(cls, data: bytes, location: str) -> "Manifest":
        """Parse a manifest. `location` names the output in error messages."""
        try:
            document = json.loads(data)
            version = document["format_version"]
            if version <= FORMAT_VERSION:
                parts = {
                    "settings": from_fields(Settings, document),
                    "totals": from_fields(Totals, document["totals"]),
                    "shards": [from_fields(ShardMetadata, shard) for shard in document["shards"]],
                    "retained": [
                        from_fields(ShardMetadata, shard) for shard in document.get("retained", [])
                    ],
                }
                return from_fields(cls, document | parts)
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{location} has a manifest.json that is damaged or not from edgeboxes ({error!r})"
            ) from error
        raise NewerFormatError(
            f"{location} has format version {version}, and edgeboxes {__version__} reads "
            f"version {FORMAT_VERSION}: upgrade edgeboxes"
        )


def from_fields(kind: type[Dataclass], document: dict[str, Any]) -> Dataclass:
    """Unknown fields are ignored and absent ones take their defaults, so releases may add some."""
    names = {spec.name for spec in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: document[name] for name in names if name in document})


def merge_library_versions(parts: Iterable[LibraryVersions | None]) -> LibraryVersions:
    """Return the union of `parts`, sorted."""
    merged: dict[str, set[str]] = defaultdict(set)
    for part in filter(None, parts):
        for name, versions in part.items():
            merged[name].update(versions)
    return {name: sorted(merged[name]) for name in sorted(merged)}

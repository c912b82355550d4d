"""`progress.json`: the state of the latest run. It also marks a directory as an output."""

import json
import time
from dataclasses import asdict, dataclass, field
from typing import ClassVar

from edgeboxes.store.manifest import Settings, Totals, from_fields
from edgeboxes.store.schema import FORMAT_VERSION


@dataclass
class Progress:
    settings: Settings
    # Next running and committing, and finally finished, interrupted, failed or superseded.
    state: str = "planning"
    message: str | None = None  # Why it failed.
    listed: int = 0  # Images listed so far. For containers, an estimate.
    planned: int = 0  # Images that this run has to compute or check.
    computed: int = 0
    checked: int = 0  # Images that were checked for changes, and were unchanged.
    restored: int = 0  # Images whose rows were copied from retained rows.
    # The commit sets the next six.
    dropped: int = 0  # Images that had boxes, and have none in the new manifest's shards.
    pruned: int = 0  # Dropped and retained rows that `--prune` deleted.
    merged_shards: int = 0  # Small shards that compaction replaced.
    new_or_changed: int = 0  # Images whose key or checksum the previous manifest lacks.
    new_or_changed_failed: int = 0
    failed_fraction: float = 0.0  # The value that is compared with `--max-failed`.
    incidents: dict[str, int] = field(default_factory=dict)  # Event counts, such as retries.
    totals: Totals = field(default_factory=Totals)  # Of all finished shards, older ones included.
    seconds: float = 0.0  # Spent computing.
    updated: float = field(default_factory=time.time)

    # The fields that a run's summary and `status` both report.
    RUN_COUNTS: ClassVar[tuple[str, ...]] = (
        *("computed", "checked", "restored", "dropped", "pruned", "merged_shards"),
        *("new_or_changed", "new_or_changed_failed", "failed_fraction"),
    )

    @property
    def done(self) -> int:
        return self.computed + self.checked + self.restored

    @property
    def rate(self) -> float:
        """Images per second."""
        return self.done / self.seconds if self.seconds else 0.0

    @property
    def seconds_left(self) -> float | None:
        return max(self.planned - self.done, 0) / self.rate if self.rate else None

    def to_json(self) -> bytes:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, indent=1).encode()

    @classmethod
    def from_json(cls, data: bytes) -> "Progress | None":
        """Return None for a file that another program wrote."""
        try:
            document = json.loads(data)
            settings = from_fields(Settings, document["settings"])
            totals = from_fields(Totals, document["totals"])
            return from_fields(cls, document | {"settings": settings, "totals": totals})
        except (ValueError, KeyError, TypeError):
            return None

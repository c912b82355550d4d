"""The result of a finished run."""

from dataclasses import dataclass
from typing import Any

from edgeboxes.inspection.report import format_contents, format_event_counts, format_totals
from edgeboxes.store.manifest import Manifest
from edgeboxes.store.output import Output
from edgeboxes.store.progress import Progress
from edgeboxes.utils.database import Duplicates
from edgeboxes.utils.formatting import Report, format_count, format_duration

_TOTALS_FIELDS = ("images", "boxes", "bytes", "failed", "failures", "skipped", "retained")


@dataclass(frozen=True)
class Summary(Report):
    """`images` to `retained` describe the whole output, and the rest this run. See `Progress`."""

    output: str
    images: int
    boxes: int
    shards: int
    bytes: int
    failed: int
    failures: dict[str, int]  # By error kind.
    skipped: dict[str, int]  # Files that are not images, by kind.
    retained: int
    computed: int
    checked: int
    restored: int
    dropped: int
    pruned: int
    merged_shards: int
    new_or_changed: int
    new_or_changed_failed: int
    failed_fraction: float
    seconds: float
    retries: int = 0
    lost_nodes: int = 0
    unusable_nodes: int = 0
    isolated_images: int = 0

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of `edgeboxes run --json`."""
        return {name: value for name, value in vars(self).items() if name != "lines"}


def make_summary(
    output: Output, manifest: Manifest, progress: Progress, duplicates: Duplicates, seconds: float
) -> Summary:
    totals = manifest.totals
    headline = f"Computed {format_count(progress.computed, 'image')} in {format_duration(seconds)}"
    for count, text in (
        (progress.computed, f" ({progress.rate:,.1f} per second after start-up)"),
        (progress.checked, f", checked {progress.checked:,} that had not changed"),
        (progress.restored, f", restored {progress.restored:,} from retained rows"),
        (progress.dropped, f", dropped {progress.dropped:,} that left the source or now fail"),
        (progress.pruned, f", pruned {format_count(progress.pruned, 'row')}"),
    ):
        headline += text if count else ""
    lines = [headline, f"{output} contains {format_contents(manifest)}"]
    if 0 < progress.new_or_changed < totals.images:
        lines.append(
            f"New or changed: {format_count(progress.new_or_changed, 'image')}, "
            f"{progress.new_or_changed_failed:,} failed"
        )
    lines += format_totals(totals, output.iter_failures(manifest.shards))
    lines += format_event_counts(progress)
    if duplicates.row_count:
        lines.append(
            f"Duplicate keys: {duplicates.row_count:,} (each is computed once): "
            f"{duplicates.examples}"
        )
    if manifest.limited:
        lines.append("Run without --limit to compute the rest")
    counts: dict[str, Any] = {name: getattr(totals, name) for name in _TOTALS_FIELDS}
    counts |= {name: getattr(progress, name) for name in Progress.RUN_COUNTS} | progress.incidents
    return Summary(lines, str(output), shards=len(manifest.shards), seconds=seconds, **counts)

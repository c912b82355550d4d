"""The report lines that `run` and `status` share."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from edgeboxes.store.manifest import Manifest, Totals
from edgeboxes.store.progress import Progress
from edgeboxes.utils.formatting import (
    escape_control_characters,
    format_bytes,
    format_count,
    format_duration,
    format_kind_counts,
)

_MAX_LISTED_FAILURES = 10
_MAX_STARTUP_SECONDS = 90  # After this, long tasks explain why none has finished.
EVENT_NOUNS = {
    "retries": "retry",
    "lost_nodes": "lost node",
    "unusable_nodes": "unusable node",
    "isolated_images": "isolated image",
}


def format_progress(progress: Progress) -> str:
    if progress.state == "planning":
        return f"Planning: {format_count(progress.listed, 'image')} listed"
    planned = format_count(progress.planned, "image")
    if (
        progress.state == "running"
        and not progress.done
        and progress.seconds < _MAX_STARTUP_SECONDS
    ):
        return f"Starting on {planned} (compiling, if it is this machine's first run)"
    line = f"{progress.done:,} of {planned}"
    if progress.seconds_left is not None:
        line += f", {progress.rate:,.1f} per second, {format_duration(progress.seconds_left)} left"
    return line + (f", {progress.totals.failed:,} failed" if progress.totals.failed else "")


def format_contents(manifest: Manifest) -> str:
    totals = manifest.totals
    return (
        f"{format_count(totals.images, 'image')} with {format_count(totals.boxes, 'box')} in "
        f"{format_count(len(manifest.shards), 'shard')} ({format_bytes(totals.bytes)})"
    )


def format_event_counts(progress: Progress) -> Iterator[str]:
    counts = progress.incidents
    if parts := [
        format_count(counts[kind], noun) for kind, noun in EVENT_NOUNS.items() if kind in counts
    ]:
        yield f"Incidents: {', '.join(parts)}"


def format_totals(totals: Totals, failed_rows: Iterable[Mapping[str, str]]) -> Iterator[str]:
    """Yield the counts that need the user's attention, such as failed images."""
    if totals.failed:
        yield f"Failed: {format_kind_counts(totals.failures)}"
        listed = list(islice(failed_rows, _MAX_LISTED_FAILURES))
        yield from (
            f"  {escape_control_characters(row['key'])}: {escape_control_characters(row['error'])}"
            for row in listed
        )
        if listed and (unlisted_count := totals.failed - len(listed)) > 0:
            yield f"  and {unlisted_count:,} more, which `edgeboxes status --failures` lists"
    if totals.skipped:
        yield f"Skipped: {format_kind_counts(totals.skipped)}"
    if totals.retained:
        rows = format_count(totals.retained, "row")
        yield f"Retained: {rows} of missing or unreadable images, which --prune deletes"
    if totals.multipage:
        yield f"Only the first page was read: {format_count(totals.multipage, 'file')}"
    if totals.rotated:
        yield f"Rotated by their EXIF tag: {format_count(totals.rotated, 'image')}"

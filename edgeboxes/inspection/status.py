"""The state of an output and of its latest run, from the output's files alone."""

import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from edgeboxes.errors import UsageError
from edgeboxes.fs import LocationLike
from edgeboxes.inspection.report import (
    EVENT_NOUNS,
    format_contents,
    format_event_counts,
    format_progress,
    format_totals,
)
from edgeboxes.store.layout import select_indexes_after
from edgeboxes.store.output import Output, parse_output_location
from edgeboxes.store.progress import Progress
from edgeboxes.utils.formatting import (
    Report,
    escape_control_characters,
    format_count,
    format_duration,
)

# After 12 missed heartbeats, the run has been killed or cannot reach the output.
HEARTBEAT_TIMEOUT = 60
_RUN_FIELDS = (
    *("listed", "planned", *Progress.RUN_COUNTS, "seconds", "rate", "seconds_left"),
    *("updated", "message", "incidents"),
)


@dataclass(frozen=True)
class Status(Report):
    """The fields of `edgeboxes status --json`. `failures()` yields each failed image."""

    state: str  # A value of `Progress.state`, or `silent` after a heartbeat timeout.
    source: dict[str, Any]
    published: str | None
    totals: dict[str, Any]
    damaged_shards: int
    run: dict[str, Any] | None
    failures: Callable[[], Iterator[dict[str, str]]] = field(repr=False, compare=False)

    def as_dict(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("lines", "failures")}


def status(output: LocationLike, **storage_options: Any) -> Status:
    """Return the state of an output and of its latest run. It reads only the output."""
    store = Output(parse_output_location(output, storage_options))
    progress, manifest = store.read_progress(), store.read_base_manifest().manifest
    if manifest and (progress is None or progress.state in ("finished", "superseded")):
        state, settings, totals = "finished", manifest.settings, manifest.totals
    elif progress:
        state, settings, totals = _get_run_state(progress), progress.settings, progress.totals
    else:
        raise UsageError(f"{store} is not an edgeboxes output")
    if manifest:  # Only a commit changes the retained rows.
        totals.retained = manifest.totals.retained
    damaged_names = store.read_damage_record() or set()
    shards = manifest.all_shards if manifest else []
    damaged_count = sum(shard.name in damaged_names for shard in shards)

    def iter_failures() -> Iterator[dict[str, str]]:
        """Read the manifest's shards or, before the first commit, the finished ones."""
        if manifest:
            return store.iter_failures(manifest.shards)
        indexes = filter(None, store.read_indexes(select_indexes_after(0, store.list_files())))
        return store.iter_failures(
            shard for shard, index in indexes if index.settings in (None, settings)
        )

    lines = [f"{store}: {state}", f"Source: {escape_control_characters(settings.source['uri'])}"]
    lines += _format_run(progress, state) if progress else []
    if manifest:
        limit_note = ", truncated by --limit" if manifest.limited else ""
        lines.append(f"Published {manifest.created}: {format_contents(manifest)}{limit_note}")
        if manifest.duplicate_keys:
            lines.append(f"Duplicate keys: {manifest.duplicate_keys:,}")
    if damaged_count:
        lines.append(f"Damaged: {format_count(damaged_count, 'shard')}, which the next run repairs")
    lines += format_totals(totals, iter_failures() if state == "finished" else ())
    shard_count = len(manifest.shards) if manifest and state == "finished" else None
    return Status(
        lines,
        state=state,
        source=settings.source,
        published=manifest.created if manifest else None,
        totals=asdict(totals) | {"failed": totals.failed, "shards": shard_count},
        damaged_shards=damaged_count,
        run=_get_run_fields(progress) if progress else None,
        failures=iter_failures,
    )


def _get_run_state(progress: Progress) -> str:
    is_active = progress.state in ("planning", "running", "committing")
    is_alive = is_active and time.time() - progress.updated <= HEARTBEAT_TIMEOUT
    return progress.state if is_alive or progress.state in ("interrupted", "failed") else "silent"


def _get_run_fields(progress: Progress) -> dict[str, Any]:
    event_counts = {name: progress.incidents.get(name, 0) for name in EVENT_NOUNS}
    return {name: getattr(progress, name) for name in _RUN_FIELDS} | event_counts


def _format_run(progress: Progress, state: str) -> Iterator[str]:
    if state != "finished":
        age = format_duration(max(time.time() - progress.updated, 0))
        yield f"{format_progress(progress)} (as of {age} ago)"
        if progress.totals.images:
            yield f"In finished shards: {format_count(progress.totals.images, 'image')}"
        if progress.message:
            yield f"Cause: {escape_control_characters(progress.message)}"
        if state in ("interrupted", "failed", "silent"):
            yield "The run has stopped: run the same command again to resume"
    else:
        if progress.computed:
            images = format_count(progress.computed, "image")
            duration = format_duration(progress.seconds)
            yield f"Last run: {images} in {duration}, {progress.rate:,.1f} per second"
        for name in ("restored", "dropped", "pruned"):
            if row_count := getattr(progress, name):
                yield f"Last run {name}: {format_count(row_count, 'row')}"
    yield from format_event_counts(progress)

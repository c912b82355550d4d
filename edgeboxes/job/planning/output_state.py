"""An output's manifest and files at the start of a run, and the check of its settings."""

from posixpath import basename
from typing import NamedTuple

from edgeboxes.errors import DamagedError, UsageError
from edgeboxes.job.spec import Job
from edgeboxes.store.layout import get_generation
from edgeboxes.store.manifest import Settings
from edgeboxes.store.output import BaseManifest

_SYSTEM_FILE_NAMES = frozenset({"lost+found/", "Thumbs.db", "desktop.ini"})


class OutputState(NamedTuple):
    base: BaseManifest
    generation: int  # Of the manifest that this run will commit.
    file_sizes: dict[str, int]
    damaged_names: set[str]
    settings: Settings  # Those of the manifest, or else of the latest run, or else of this one.


def read_output_state(job: Job) -> OutputState:
    """Read the output without changing it. Raises `UsageError` if it is another program's."""
    output = job.output
    # The manifest is read first, so that the listing contains every file that it references.
    try:
        base = output.read_base_manifest()
    except DamagedError as error:
        raise UsageError(str(error)) from None
    file_sizes = output.list_files()
    generation = max([base.generation + 1, *map(get_generation, file_sizes)])

    if base.manifest is None:
        # Listed before the progress is read: a concurrent run writes that before any other file.
        names = (info.name for info in output.root.list_children())
        foreign_name = next(filter(_is_user_file, names), None)
        progress = output.read_progress()
        if foreign_name and not progress and not any(map(get_generation, file_sizes)):
            raise UsageError(
                f"{output} contains {foreign_name} and is no edgeboxes output: "
                "choose a new or empty directory"
            )
        # The damage record outlives the manifest. A new generation gives a repair a new name.
        damaged = output.read_damage_record() or set()
        file_sizes = {path: n for path, n in file_sizes.items() if basename(path) not in damaged}
        settings = progress.settings if progress else job.settings
        return OutputState(base, generation + bool(damaged), file_sizes, set(), settings)

    damaged_names = output.read_damage_record()
    if damaged_names is None:  # The record is corrupt, so every checksum is verified again.
        shards = base.manifest.all_shards
        damaged_names = {s.name for s in shards if not output.read_file(s.path, s.sha256)}
    return OutputState(base, generation, file_sizes, damaged_names, base.manifest.settings)


def check_settings(job: Job, existing: Settings, *, is_same_source: bool) -> None:
    """Raise `UsageError` unless the job can update rows with `existing` settings, or overwrites."""
    if not (job.overwrite or (is_same_source and existing.is_compatible_with(job.settings))):
        differences = "; ".join(existing.diff_settings(job.settings))
        raise UsageError(
            f"{job.output} was computed with other settings: {differences}. "
            "Choose another output, or pass --overwrite to replace this one"
        )


def _is_user_file(name: str) -> bool:
    return not name.startswith(".") and name not in _SYSTEM_FILE_NAMES

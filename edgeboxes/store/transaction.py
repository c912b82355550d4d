"""The commit protocol, which lets concurrent runs share an output without a lock.

A run that starts from the manifest of generation g names its files with a later generation, and
references only that manifest's files and later ones. So a file of generation g or less that the
manifest does not reference is never used again, and any run may delete it at any time.

That requires each manifest to replace its own base, which a conditional write ensures. Without
one, a slow run's write can arrive after another run has committed and cleaned up. On such storage
a run first writes its manifest as a *pending manifest*, and only then checks that its base is
current and its shards exist. Garbage collection reads the manifest and then the pending manifests,
and keeps every file that any of them references. Either it sees the pending manifest, or the slow
run's check sees the new manifest and raises `CommitConflictError`.
"""

import re
import secrets
import time
from collections.abc import Iterator
from contextlib import suppress
from posixpath import basename

from edgeboxes.errors import EdgeBoxesError, UsageError
from edgeboxes.fs import ObjectNotFoundError, get_portable_version, is_temporary
from edgeboxes.store.layout import DAMAGE, MANIFEST, get_generation
from edgeboxes.store.manifest import Manifest
from edgeboxes.store.output import BaseManifest, Output, is_complete
from edgeboxes.store.writer import EncodedShard

# An older pending manifest belongs to a killed run: no request or clock skew is this long.
PENDING_MANIFEST_TTL = 24 * 3600
_PENDING_MANIFEST_PATTERN = re.compile(r"manifest-(\d+)-[0-9a-f]{16}\.json")


class CommitConflictError(EdgeBoxesError):
    """Another run has committed a manifest since this one started."""


def write_shard(output: Output, shard: EncodedShard, base_version: str | None) -> None:
    """Write a shard for the run whose base manifest has `base_version`."""
    if shard.data is not None:
        (output.root / shard.metadata.path).write(shard.data)
    # The index is written last: it marks the shard as complete for a resumed run.
    (output.root / shard.metadata.index).write(shard.index_data)
    # Either the other run's garbage collection listed these files, or this sees its manifest.
    check_commit_conflict(output, base_version)


def check_commit_conflict(output: Output, base_version: str | None) -> None:
    """Raise `CommitConflictError` unless the current manifest has `base_version`."""
    try:
        version = get_portable_version((output.root / MANIFEST).stat().version)
    except ObjectNotFoundError:
        version = None
    if version != base_version:
        raise _handle_conflict(output)


def commit_manifest(
    output: Output, manifest: Manifest, base: BaseManifest, has_conditional_writes: bool
) -> None:
    """Replace `base` with `manifest`, or raise `CommitConflictError`."""
    data, pending = manifest.to_json(), None
    if not has_conditional_writes:
        pending = output.root / f"manifest-{time.time():.0f}-{secrets.token_hex(8)}.json"
        pending.write(data)
    file_sizes = output.list_files()
    missing = [shard.path for shard in manifest.all_shards if not is_complete(shard, file_sizes)]
    is_committed = not missing and (output.root / MANIFEST).compare_and_swap(base.data, data)
    if pending:  # After an exception it is kept, since the write may still arrive.
        pending.delete()
    if missing:
        check_commit_conflict(output, base.version)
        raise EdgeBoxesError(f"{output}/{missing[0]} was removed or changed during the run")
    if not is_committed:
        raise _handle_conflict(output)


def clean_up(output: Output) -> None:
    """After a commit, delete orphan files, temporary files and an obsolete damage record."""
    referenced_paths = _delete_orphan_files(output)
    names = [info.name for info in output.root.list_children()]
    output.root.delete_all(filter(is_temporary, names))
    if DAMAGE in names:
        damaged_names = output.read_damage_record() or set()
        if damaged_names.isdisjoint(map(basename, referenced_paths)):
            (output.root / DAMAGE).delete()


def _handle_conflict(output: Output) -> CommitConflictError:
    """Delete the files that the other run's manifest does not reference, and return the error."""
    _delete_orphan_files(output)
    return CommitConflictError(f"another run committed to {output} while this one was running")


def _delete_orphan_files(output: Output) -> set[str]:
    """Delete the files that no manifest can reference any more, and return the referenced paths."""
    file_sizes, base = output.list_files(), output.read_base_manifest()
    if base.manifest is None:
        return set()
    manifests = [base.manifest, *_read_pending_manifests(output)]
    if output.read_file(MANIFEST) != base.data:  # A pending manifest was committed meanwhile.
        return _delete_orphan_files(output)
    referenced_paths = {
        path
        for manifest in manifests
        for shard in manifest.all_shards
        for path in (shard.path, shard.index)
    }
    min_generation = min(manifest.generation for manifest in manifests)
    output.root.delete_all(
        path
        for path in file_sizes
        if is_temporary(path)
        or (path not in referenced_paths and 0 < get_generation(path) <= min_generation)
    )
    return referenced_paths


def _read_pending_manifests(output: Output) -> Iterator[Manifest]:
    """Yield the pending manifests, and delete the expired ones."""
    for info in list(output.root.list_children()):
        if match := _PENDING_MANIFEST_PATTERN.fullmatch(info.name):
            if time.time() - int(match[1]) > PENDING_MANIFEST_TTL:
                (output.root / info.name).delete()
            elif data := output.read_file(info.name):
                with suppress(UsageError):  # Partly written, so its run has yet to check its base.
                    yield Manifest.from_json(data, str(output))

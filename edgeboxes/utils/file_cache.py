"""Derived files that one process builds, and all of a user's processes on a machine memory-map."""

import io
import mmap
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from edgeboxes.errors import EdgeBoxesError
from edgeboxes.utils.tempdir import get_user_temp_directory

FileWriter = Callable[[BinaryIO], None]

MAX_UNUSED_SECONDS = 7 * 24 * 3600
# Each file ends with the size of its content, by which a truncated file is detected.
_TRAILER_SIZE = 8


def map_cached_file(owner: str, version: str, part: str, write: FileWriter) -> memoryview:
    """Return a read-only mapping of the bytes that `write` produces.

    `write` is called only if no process has cached the file; concurrent callers wait for it.
    Caching a file evicts the same `part` of the other versions of `owner`. The three names must
    be valid in a file name, and contain no dot.
    """
    from filelock import FileLock  # Imports asyncio, which a small dataset does not need.

    try:
        directory = get_user_temp_directory() / "cache"
        directory.mkdir(exist_ok=True)
        path = directory / f"{owner}.{part}.{version}"
        if (content := _map_if_complete(path)) is not None:
            return content
        with FileLock(directory / f"{owner}.lock"):
            if (content := _map_if_complete(path)) is not None:
                return content
            _evict_files(directory, f"{owner}.{part}.")
            return _create_file(path, write)
    except OSError as error:
        raise EdgeBoxesError(
            f"cannot cache the key index in {tempfile.gettempdir()} ({error}): "
            "free some space, or set TMPDIR"
        ) from error


def build_in_memory(write: FileWriter) -> memoryview:
    """Return the bytes that `write` produces, without a file."""
    file = io.BytesIO()
    write(file)
    return file.getbuffer()


def map_written_bytes(file: BinaryIO) -> memoryview:
    """Return a writable view of what a `FileWriter` has written, which must not be empty."""
    if isinstance(file, io.BytesIO):
        return file.getbuffer()
    file.flush()
    return memoryview(mmap.mmap(file.fileno(), 0))


def _map_if_complete(path: Path) -> memoryview | None:
    with suppress(FileNotFoundError, ValueError), path.open("rb") as file:  # ValueError: empty.
        mapping = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        content, trailer = mapping[:-_TRAILER_SIZE], mapping[-_TRAILER_SIZE:]
        if int.from_bytes(trailer, "little") == len(content):
            os.utime(path)  # Postpones eviction.
            return content
    return None


def _create_file(path: Path, write: FileWriter) -> memoryview:
    partial_path = path.with_name(f"{path.name}.partial")
    try:
        with partial_path.open("w+b") as file:
            write(file)
            file.write(file.tell().to_bytes(_TRAILER_SIZE, "little"))
            file.flush()
            os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
    if (content := _map_if_complete(path)) is None:
        raise FileNotFoundError(f"{path} was deleted while it was being created")
    return content


def _evict_files(directory: Path, prefix: str) -> None:
    """Delete the files named `prefix`*, and unused ones. Existing mappings remain valid."""
    for path in directory.iterdir():
        # Another process may delete it first, and Windows refuses to delete a mapped file.
        with suppress(OSError):
            is_unused = time.time() - path.stat().st_mtime > MAX_UNUSED_SECONDS
            if is_unused or path.name.startswith(prefix):
                path.unlink()

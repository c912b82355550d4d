"""Temporary directories."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def get_user_temp_directory() -> Path:
    """A temporary directory that this user's processes share and no other user can write to."""
    if not hasattr(os, "getuid"):  # On Windows, each user already has a temporary directory.
        return Path(tempfile.gettempdir())
    directory = Path(tempfile.gettempdir(), f"edgeboxes-{os.getuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    status = directory.lstat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"other users can write to {directory}: remove it, or set TMPDIR")
    return directory


@contextmanager
def open_locked_temp_directory(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    """Create a temporary directory in `parent`, after removing those of killed processes.

    A directory in use contains the files `lock` and `locked`, and its owner holds the lock.
    """
    from filelock import FileLock  # It imports asyncio, which most commands do not need.

    for marker in Path(parent or tempfile.gettempdir()).glob(f"{prefix}*/locked"):
        with suppress(OSError), FileLock(marker.with_name("lock"), timeout=0):
            shutil.rmtree(marker.parent)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as name, FileLock(f"{name}/lock"):
        Path(name, "locked").touch()
        yield Path(name)
        Path(name, "locked").unlink()

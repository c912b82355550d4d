"""Local disk, and network file systems mounted on it."""
# Path objects cost more than the system calls when a million files are listed.
# ruff: noqa: PTH100, PTH103, PTH105, PTH108, PTH110, PTH111, PTH116, PTH120, PTH123

import errno
import heapq
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import BytesIO
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Self

from edgeboxes.fs.errors import (
    ObjectError,
    ObjectNotFoundError,
    PermanentStorageError,
    StorageError,
    check_size,
    make_not_found_error,
)
from edgeboxes.fs.location import (
    DUPLICATE_DIRECTORY,
    Blob,
    DirectoryFilter,
    FileInfo,
    Location,
    make_temporary_name,
)

PAGE_SIZE = 4096
NOT_FOUND_ERRNOS = {errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG}
DENIED_ERRNOS = {errno.EACCES, errno.EPERM}
UNWRITABLE_ERRNOS = NOT_FOUND_ERRNOS | DENIED_ERRNOS | {errno.EROFS, errno.EEXIST}
UNSUPPORTED_ERRNOS = {errno.EPERM, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK}
# Without it, opening a named pipe would block forever. Windows has no such flag.
NONBLOCK = getattr(os, "O_NONBLOCK", 0)


def _get_version(status: os.stat_result) -> str:
    # The second part distinguishes files that swap names.
    return f"{status.st_size}-{status.st_mtime_ns}|{status.st_ctime_ns}-{status.st_ino}"


@dataclass(frozen=True)
class LocalLocation(Location):
    is_local = True

    @classmethod
    def from_path(cls, path: str) -> Self:
        return cls(os.path.abspath(os.path.expanduser(path)).replace(os.sep, "/"))

    @property
    def uri(self) -> str:
        return self.path

    def _get_canonical_uri(self) -> str:
        return os.path.realpath(self.path)

    def _convert_read_error(self, error: OSError | ValueError) -> Exception:
        if isinstance(
            error, ValueError
        ):  # A NUL in the name, or a character that the locale lacks.
            return ObjectNotFoundError("missing", f"{self.path!r} cannot name a file: {error}")
        if error.errno in NOT_FOUND_ERRNOS:
            return make_not_found_error(self.path)
        message = f"cannot read {self}: {error.strerror}"
        return (
            ObjectError("forbidden", message)
            if error.errno in DENIED_ERRNOS
            else StorageError(message)
        )

    def get(
        self,
        start: int = 0,
        stop: int | None = None,
        *,
        limit: int | None = None,
        listed_version: str = "",
    ) -> Blob:
        try:
            with open(self.path, "rb", opener=lambda p, f: os.open(p, f | NONBLOCK)) as file:
                status = os.fstat(file.fileno())
                if not stat.S_ISREG(status.st_mode):
                    raise ObjectError("missing", f"{self} is not a regular file")
                check_size(status.st_size, limit)
                start, stop, _ = slice(start, stop).indices(status.st_size)
                file.seek(start)
                return Blob(file.read(max(stop - start, 0)), status.st_size, _get_version(status))
        except (OSError, ValueError) as error:
            raise self._convert_read_error(error) from None

    def stat(self) -> FileInfo:
        try:
            status = os.stat(self.path)
        except (OSError, ValueError) as error:
            raise self._convert_read_error(error) from None
        if stat.S_ISDIR(status.st_mode):
            raise make_not_found_error(self.path)
        return FileInfo(self.name, status.st_size, _get_version(status))

    def list_pages(self, directory_filter: DirectoryFilter = bool) -> Iterator[list[FileInfo]]:
        files = self._walk_tree(directory_filter)
        return iter(lambda: list(islice(files, PAGE_SIZE)), [])

    def list_children(self) -> Iterator[FileInfo]:
        return self._walk_tree(lambda _: False)

    def _walk_tree(self, directory_filter: DirectoryFilter) -> Iterator[FileInfo]:
        # A directory is listed under the name with the fewest links, then the first in order.
        pending = [(0, "", os.path.realpath(self.path))]
        visited = set()
        while pending:
            link_count, prefix, directory = heapq.heappop(pending)
            if (visit := (directory, directory_filter(prefix[:-1]))) in visited:
                yield FileInfo(prefix, 0, DUPLICATE_DIRECTORY)
                continue
            visited.add(visit)
            for entry, status in _scan_directory(directory):
                name = prefix + entry.name
                if status is None:
                    yield FileInfo(name, 0, "unreadable")
                elif not stat.S_ISDIR(status.st_mode):
                    yield FileInfo(name, status.st_size, _get_version(status))
                elif not directory_filter(name):
                    yield FileInfo(name + "/", 0, "")
                elif entry.is_symlink():
                    heapq.heappush(
                        pending, (link_count + 1, name + "/", os.path.realpath(entry.path))
                    )
                else:
                    heapq.heappush(pending, (link_count, name + "/", entry.path))

    def write(self, data: bytes) -> None:
        with self._stage_file(BytesIO(data)) as staged_path:
            os.replace(staged_path, self.path)

    def upload_file(self, path: Path) -> None:
        with path.open("rb") as source, self._stage_file(source) as staged_path:
            os.replace(staged_path, self.path)

    def compare_and_swap(self, old: bytes | None, new: bytes) -> bool:
        with self._stage_file(BytesIO(new)) as staged_path:
            if old is None:
                # A hard link needs no lock. exFAT and many FUSE mounts have none.
                with suppress(FileExistsError), _suppress_unsupported():
                    os.link(staged_path, self.path)
                    return True
            with _acquire_lock(f"{self.parent.path}/.{self.name}.lock"):
                if is_match := self._read_if_exists() == old:
                    os.replace(staged_path, self.path)
                return is_match

    def has_conditional_writes(self) -> bool:
        probe = self / make_temporary_name()
        with probe._convert_write_errors("write"):
            _make_directory(self.path)
            with _acquire_lock(probe.path) as locked:
                return locked

    def delete(self) -> None:
        with self._convert_write_errors("delete"), suppress(FileNotFoundError):
            os.unlink(self.path)

    @contextmanager
    def _convert_write_errors(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            error_class = (
                PermanentStorageError if error.errno in UNWRITABLE_ERRNOS else StorageError
            )
            raise error_class(f"cannot {action} {self}: {error.strerror}") from None

    @contextmanager
    def _stage_file(self, source: BinaryIO) -> Iterator[str]:
        """A complete, synced copy of `source` beside the object, for the caller to move."""
        directory = self.parent.path
        staged_path = f"{directory}/{make_temporary_name()}"
        with self._convert_write_errors("write"):
            _make_directory(directory)
            try:
                with open(staged_path, "xb") as file:
                    shutil.copyfileobj(source, file, 1 << 20)
                    file.flush()
                    os.fsync(file.fileno())
                yield staged_path
                _sync_directory(directory)
            finally:
                with suppress(OSError):
                    os.unlink(staged_path)


def _scan_directory(directory: str) -> Iterator[tuple[os.DirEntry[str], os.stat_result | None]]:
    """A directory's entries, each with its status, or None for a broken link or a denied file."""
    try:
        with os.scandir(directory) as entries:
            for entry in entries:
                try:
                    yield entry, entry.stat()
                except OSError as error:
                    if error.errno not in NOT_FOUND_ERRNOS | DENIED_ERRNOS:
                        raise
                    if entry.is_symlink() or error.errno in DENIED_ERRNOS:
                        yield entry, None
    except OSError as error:
        if error.errno not in NOT_FOUND_ERRNOS:
            error_class = PermanentStorageError if error.errno in DENIED_ERRNOS else StorageError
            raise error_class(f"cannot list {directory}: {error.strerror}") from None


@contextmanager
def _acquire_lock(path: str) -> Iterator[bool]:
    """Hold a lock file, and remove it afterwards. Yields False on a mount that has no locks.

    It is a separate file because on SMB no other process can read a locked file.
    """
    import fcntl

    while True:
        with open(path, "ab") as file:
            locked = False
            with _suppress_unsupported():
                fcntl.flock(file, fcntl.LOCK_EX)
                locked = True
            try:
                # The previous holder may have removed the file while this process waited.
                if locked and not os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                    continue
            except OSError as error:
                if error.errno in (errno.ENOENT, errno.ESTALE):
                    continue
                raise
            try:
                yield locked
            finally:
                with suppress(OSError):
                    os.unlink(path)
            return


def _make_directory(directory: str) -> None:
    if not os.path.exists(directory):
        parent = os.path.dirname(directory)
        _make_directory(parent)
        os.makedirs(directory, exist_ok=True)
        _sync_directory(parent)


def _sync_directory(directory: str) -> None:
    if os.name == "nt":  # Windows cannot open a directory.
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with _suppress_unsupported():
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _suppress_unsupported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in UNSUPPORTED_ERRNOS:
            raise

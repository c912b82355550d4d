"""Writing an export to a temporary directory, and publishing it only when it is complete."""

import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from edgeboxes.errors import EdgeBoxesError
from edgeboxes.fs import Location, StorageError, parse_location
from edgeboxes.utils.tempdir import open_locked_temp_directory

_STAGING_PREFIX = ".edgeboxes-export-"
_UPLOAD_CONCURRENCY, _UPLOAD_BATCH_SIZE = 32, 1024


@contextmanager
def stage_export(destination: Location) -> Iterator[Path]:
    """Yield a local path to create. It becomes `destination` unless the block raises."""
    target = Path(destination.path).resolve() if destination.is_local else None
    try:
        if target:
            target.parent.mkdir(parents=True, exist_ok=True)
        with (
            _unwind_on_sigterm(),
            open_locked_temp_directory(_STAGING_PREFIX, target and target.parent) as directory,
        ):
            yield (path := Path(directory, "export"))
            if target:
                path.replace(target)
            elif path.is_dir():
                _upload_directory(path, destination)
            else:
                destination.upload_file(path)
    except OSError as error:
        raise EdgeBoxesError(f"cannot write {destination}: {error}") from error


@contextmanager
def _unwind_on_sigterm() -> Iterator[None]:
    """Defer SIGTERM's default action until the block has run its cleanup."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second one must not stop the cleanup.
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        if signal.signal(signal.SIGTERM, signal.SIG_DFL) is not interrupt:
            signal.raise_signal(signal.SIGTERM)


def _upload_directory(directory: Path, destination: Location) -> None:
    """Object stores cannot rename a prefix, so a failed upload is rolled back."""

    def iter_names() -> Iterator[str]:
        return (info.name for info in parse_location(directory).walk())

    names, submitted_count = iter_names(), 0
    with ThreadPoolExecutor(_UPLOAD_CONCURRENCY) as pool:
        try:
            while batch := list(islice(names, _UPLOAD_BATCH_SIZE)):
                submitted_count += len(batch)
                list(pool.map(lambda n: (destination / n).upload_file(directory / n), batch))
        except BaseException:
            pool.shutdown(cancel_futures=True)  # Waits for the uploads in progress.
            with suppress(StorageError):  # The original error is the one to report.
                destination.delete_all(islice(iter_names(), submitted_count))
            raise

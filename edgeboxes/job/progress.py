"""Reports a run's progress: on standard error, and in the output's `progress.json`."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

from tqdm import tqdm

from edgeboxes.errors import EdgeBoxesError
from edgeboxes.fs import redact_secrets
from edgeboxes.inspection.report import format_progress
from edgeboxes.store.output import Output
from edgeboxes.store.progress import Progress
from edgeboxes.store.transaction import CommitConflictError

LOG_INTERVAL = 10.0
HEARTBEAT_INTERVAL = 5.0
_FINAL_WRITE_TIMEOUT = 3.0  # Ctrl-C must not wait for unreachable storage.

ProgressCallback = Callable[[Progress], None]


@contextmanager
def open_progress_display(visible: bool) -> Iterator[ProgressCallback]:
    """Show a bar in a terminal or a notebook, and periodic lines elsewhere."""
    if not visible:
        yield lambda progress: None
    elif sys.stderr.isatty() or "ipykernel" in sys.modules:
        with _open_progress_bar() as update_bar:
            yield update_bar
    else:
        yield _ProgressLog()


class _ProgressLog:
    def __init__(self) -> None:
        self._last_print_time, self._state = time.monotonic(), "planning"

    def __call__(self, progress: Progress) -> None:
        has_started = progress.state == "running" and self._state != "running"
        self._state = progress.state
        if has_started or time.monotonic() - self._last_print_time >= LOG_INTERVAL:
            self._last_print_time = time.monotonic()
            print(format_progress(progress), file=sys.stderr, flush=True)


@contextmanager
def _open_progress_bar() -> Iterator[ProgressCallback]:
    # Tasks finish in bursts, so the bar shows the run's mean rate instead of tqdm's estimate.
    bar = tqdm(bar_format="{desc}", leave=False, dynamic_ncols=True, miniters=0)

    def update_bar(progress: Progress) -> None:
        bar.set_description_str(format_progress(progress), refresh=False)
        is_first_result = progress.done and not bar.n
        if progress.done:
            bar.bar_format = "{percentage:3.0f}%|{bar}| {desc}"
            bar.total = max(progress.planned, progress.done)
        bar.update(progress.done - bar.n)
        if is_first_result:  # tqdm throttles updates, and could skip all of a short run's.
            bar.refresh()

    def clear_bar(record: logging.LogRecord) -> bool:
        bar.clear()
        return True

    logger = logging.getLogger("edgeboxes.job.execution.scheduler")
    logger.addFilter(clear_bar)
    try:
        yield update_bar
    finally:
        logger.removeFilter(clear_bar)
        bar.close()


class Heartbeat:
    """After `start`, writes `progress` periodically, and on exit with the run's final state."""

    def __init__(self, output: Output, progress: Progress) -> None:
        self._output, self._progress = output, progress
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._write_until_stopped, daemon=True)

    def start(self) -> None:
        if not self._thread.is_alive():
            self._write_progress()  # An unwritable output fails the run here.
            self._thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self._progress.state = "finished"
        elif isinstance(error, Exception):
            self._progress.state = (
                "superseded" if isinstance(error, CommitConflictError) else "failed"
            )
            self._progress.message = redact_secrets(str(error))
        else:
            self._progress.state = "interrupted"
        self._stopped.set()
        if self._thread.is_alive():
            self._thread.join(None if error is None else _FINAL_WRITE_TIMEOUT)

    def _write_until_stopped(self) -> None:
        is_stopped = False
        while not is_stopped:
            is_stopped = self._stopped.wait(HEARTBEAT_INTERVAL)
            with suppress(EdgeBoxesError):  # The tasks get the same error, and report it.
                self._write_progress()

    def _write_progress(self) -> None:
        self._progress.updated = time.time()
        self._output.write_progress(self._progress)

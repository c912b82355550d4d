"""Computes images in a subprocess, to identify the one that crashes a worker.

An image is marked as failed only by a worker that outlives its subprocess. A lost node kills both,
so it is never mistaken for a bad image.
"""

import resource
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from edgeboxes.job.execution.proposer import Proposer, make_failed_row
from edgeboxes.job.execution.rpc import SubprocessClient, SubprocessDiedError
from edgeboxes.sources.base import FetchedImage
from edgeboxes.store.writer import Row

_MAX_ATTEMPTS = 2  # Another process on the node may have caused the first failure.


class Crash(NamedTuple):
    error_kind: str
    message: str


class IsolatedProposer:
    """Like `proposer`, but a crash, a timeout or a memory error gives a failed row."""

    def __init__(self, proposer: Proposer, memory_limit: int) -> None:
        self._proposer, self._memory_limit = proposer, memory_limit
        self._client: SubprocessClient[Proposer] | None = None
        self.crash_causes: dict[str, str] = {}  # By key.

    def __call__(self, image: FetchedImage) -> Row:
        for _ in range(_MAX_ATTEMPTS):
            self._client = self._client or SubprocessClient(
                partial(_open_proposer, self._proposer, self._memory_limit),
                "a worker's subprocess, before its first image,",
            )
            try:
                result = self._client.call(_propose_or_report_crash, image)
            except SubprocessDiedError as error:
                result = self._classify_exit(error)
            if isinstance(result, Row):
                return result
            crash = result
            self.close()
        self.crash_causes[image.key] = crash.message
        return make_failed_row(image, *crash)

    def close(self) -> None:
        if self._client:
            self._client.close()
            self._client = None

    def _classify_exit(self, error: SubprocessDiedError) -> Crash:
        if error.return_code == -signal.SIGALRM:
            return Crash("timeout", f"not finished after {self._proposer.timeout:g} seconds")
        if error.return_code == -signal.SIGKILL:
            return Crash("out-of-memory", "its process was killed, probably for lack of memory")
        return Crash("crashed", f"its process crashed ({error.cause})")


# The functions below run in the subprocess.


@contextmanager
def _open_proposer(proposer: Proposer, memory_limit: int) -> Iterator[Proposer]:
    proposer.warm_up()
    # An allocation then fails here, before the node runs out of memory and Ray kills the worker.
    with suppress(ValueError):  # The hard limit is already lower.
        resource.setrlimit(resource.RLIMIT_DATA, (memory_limit, memory_limit))
    with suppress(OSError):  # Make this process the first victim of Linux's OOM killer.
        Path("/proc/self/oom_score_adj").write_text("1000")
    yield proposer


def _propose_or_report_crash(proposer: Proposer, image: FetchedImage) -> Row | Crash:
    try:
        return proposer(image)
    except MemoryError:
        return Crash("out-of-memory", "it needs more memory than the node has available")
    except Exception as error:
        return Crash("crashed", f"{type(error).__name__}: {' '.join(str(error).split())}")

"""Choosing a Ray cluster, and using it without changing the calling process.

Ray reads its settings and its token once per process, and replaces signal handlers. So unless the
caller has already connected to Ray, the `RayExecutor` runs in a subprocess.
"""

import json
import os
import signal
import socket
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from operator import methodcaller
from typing import Any
from urllib.parse import urlsplit

from edgeboxes.errors import UsageError
from edgeboxes.job.execution.executor import Executor, Reply, Request
from edgeboxes.job.execution.rpc import SubprocessClient

LOCAL_ADDRESS = "local"
_SHUTDOWN_TIMEOUT = 20
_CONNECT_TIMEOUT = 10


def create_ray_executor(address: str | None, workers: int | None) -> Executor:
    """Return an executor that starts or joins Ray on first use. `workers` is for a local Ray."""
    if not address and "ray" in sys.modules and sys.modules["ray"].is_initialized():
        from edgeboxes.job.execution.ray_executor import RayExecutor

        return RayExecutor()
    # `ray job submit` sets RAY_ADDRESS.
    return RayProxy(address or os.environ.get("RAY_ADDRESS") or LOCAL_ADDRESS, workers)


def get_submitted_runtime_env() -> dict[str, Any]:
    """Return the runtime environment of `ray job submit`, or {} outside a submitted job."""
    job_config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}"))
    return job_config.get("runtime_env") or {}


class RayProxy:
    """Forwards each call to a `RayExecutor` in a subprocess. `close` stops only a local Ray."""

    def __init__(self, address: str, workers: int | None) -> None:
        self.is_local = address == LOCAL_ADDRESS
        self._address, self._workers = address, workers
        self._client: SubprocessClient[Executor] | None = None

    def set_context(self, context: bytes, required_paths: tuple[str, ...]) -> None:
        self._connect().call(methodcaller("set_context", context, required_paths))

    def exchange(self, requests: list[Request]) -> Reply:
        return self._connect().call(methodcaller("exchange", requests))

    def request_cores(self, core_count: int) -> None:
        self._connect().call(methodcaller("request_cores", core_count))

    def increment_metrics(self, increments: dict[str, int]) -> None:
        self._connect().call(methodcaller("increment_metrics", increments))

    def close(self) -> None:
        client, self._client = self._client, None
        if client:
            client.close()

    def _connect(self) -> SubprocessClient[Executor]:
        if self._client is None:
            if self._address not in (LOCAL_ADDRESS, "auto"):
                _check_address(self._address)
            self._client = SubprocessClient(
                partial(_open_executor, self._address, self._workers),
                "the Ray client process",
                shutdown_timeout=_SHUTDOWN_TIMEOUT,
                # Ctrl-C then reaches only this process, which decides how the run ends.
                start_new_session=True,
            )
        return self._client


@contextmanager
def _open_executor(address: str, workers: int | None) -> Iterator[Executor]:
    """Start or join Ray, in the subprocess."""
    warnings.simplefilter("ignore", FutureWarning)  # Ray's tips are not for this program's users.
    if address == LOCAL_ADDRESS:
        from edgeboxes.job.execution.local_ray import start_local_ray

        context: AbstractContextManager[Executor] = start_local_ray(workers)
    else:
        from edgeboxes.job.execution.ray_executor import join_cluster

        context = closing(join_cluster(address, get_submitted_runtime_env()))
    with context as executor:
        # A job scheduler signals every process. The parent then closes this one, in order.
        signal.signal(signal.SIGTERM, lambda *_: None)
        yield executor


def _check_address(address: str) -> None:
    """Fail at once if nothing listens at `address`: Ray would retry for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        if "://" in address or not parts.port:
            raise ValueError("pass auto or the head's HOST:PORT, or use `ray job submit`")
        socket.create_connection((parts.hostname, parts.port), _CONNECT_TIMEOUT).close()
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot join Ray at {address}: {error}") from None

"""A private Ray that stays on loopback. Only this module uses Ray's internals.

It runs in a dedicated process (see `ray_proxy`), so its changes are never undone. A later Ray may
change those internals. The run then fails at one of three checks:

- before Ray starts, if something that is disabled here has moved;
- before this process starts an unknown Ray program, or connects to a non-loopback address;
- as soon as one of Ray's processes is found listening on a non-loopback address.
"""

import atexit
import ipaddress
import os
import secrets
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from edgeboxes.errors import UsageError
from edgeboxes.job.execution.executor import Event, Executor, Reply, Request

# tests/deployment/test_local_safety.py has traced every connection of this release.
NEWEST_TRACED_VERSION = (2, 61)
# Only small task arguments pass through it: images and shards go straight to and from storage.
_OBJECT_STORE_BYTES = 512 << 20
# `ray.init` has no option to disable these. The first queries the cloud metadata
# addresses, even with usage statistics off, and together they take a third of the start-up time.
_DISABLED_NODE_METHODS = ("start_api_server", "start_monitor", "start_log_monitor")
_KNOWN_PROGRAMS = {"gcs_server", "raylet", "ray_process_reaper.py"}
_RAY_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise, under `uv run`, Ray uploads the current directory and installs it for workers.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this means loopback only.
}


class UnsafeRayError(UsageError):
    @classmethod
    def from_reason(cls, reason: str) -> "UnsafeRayError":
        return cls(
            f"Ray {version('ray')} {reason}, so a local run might not stay on loopback. "
            f"Install ray=={'.'.join(map(str, NEWEST_TRACED_VERSION))}.*, or start Ray "
            "yourself and pass --address"
        )


@contextmanager
def start_local_ray(workers: int | None) -> Iterator[Executor]:
    """Start Ray. Leaving the context kills all descendants of this process."""
    # A token per run excludes the machine's other users, and writes nothing to ~/.ray.
    os.environ.update(_RAY_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ.pop("RAY_JOB_CONFIG_JSON_ENV_VAR", None)  # It describes a job on another cluster.
    sys.addaudithook(check_audit_event)
    socket.socket.bind = _bind_to_loopback  # type: ignore[assignment, method-assign]
    # Ray reads its settings on import.
    from edgeboxes.job.execution.ray_executor import RayExecutor, init_ray

    core_count = _patch_ray()
    # Not under TMPDIR: Ray adds 65 characters for a socket, whose path may have about 100.
    parent = os.environ.get("RAY_TMPDIR", "/tmp")
    with tempfile.TemporaryDirectory("", "edgeboxes-", parent, ignore_cleanup_errors=True) as temp:
        try:
            init_ray(
                "start Ray",
                address="local",
                num_cpus=workers or core_count,
                num_gpus=0,
                resources={"TPU": 0},  # For a detected TPU, Ray would query a metadata address.
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                _temp_dir=temp,
                _system_config={"enable_metrics_collection": False},
            )
            yield _LoopbackCheckingExecutor(RayExecutor(is_local=True))
        finally:
            _kill_descendants()
            # Handlers run in reverse order. Ray's would wait for the killed processes.
            atexit.register(os._exit, 0)


def _patch_ray() -> int:
    """Disable the components that would leave loopback, and return the number of cores to use."""
    import ray

    try:
        from ray._private.node import Node
        from ray._private.ray_constants import ENABLE_RAY_CLUSTER
        from ray._private.utils import get_num_cpus

        for method in _DISABLED_NODE_METHODS:
            getattr(Node, method)
            setattr(Node, method, lambda *_, **__: None)
    except (ImportError, AttributeError) as error:
        raise UnsafeRayError.from_reason(f"has changed internally ({error})") from None
    if ENABLE_RAY_CLUSTER or not _is_loopback(ray.util.get_node_ip_address()):
        raise UnsafeRayError.from_reason("ignores the setting that keeps it on loopback")
    return count_usable_cores(get_num_cpus())


def count_usable_cores(quota: float) -> int:
    """Ray respects a container's CPU quota, but not the affinity mask of `taskset` or Slurm."""
    allowed_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else quota
    return max(int(min(quota, allowed_count)), 1)


def check_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook, which Python calls before it opens a connection or starts a program."""
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
        address = arguments if event == "socket.getaddrinfo" else arguments[1]
        if isinstance(address, tuple) and address[0] and not _is_loopback(address[0]):
            raise UnsafeRayError.from_reason(f"tried to connect to {address[0]}")
    elif event == "subprocess.Popen" and "ray" in sys.modules:
        ray_directory = sys.modules["ray"].__path__[0] + os.sep
        for argument in map(str, arguments[1]):
            if (
                argument.startswith((ray_directory, "ray."))
                and Path(argument).name not in _KNOWN_PROGRAMS
            ):
                raise UnsafeRayError.from_reason(f"starts an unknown program ({argument})")


def _bind_to_loopback(sock: socket.socket, address: Any) -> None:
    """Ray 2.52 looks for free ports by binding them on every interface."""
    if sock.family == socket.AF_INET and address[0] in ("", "0.0.0.0"):
        address = ("127.0.0.1", address[1])
    socket.SocketType.bind(sock, address)


class _LoopbackCheckingExecutor:
    """Checks the listening ports at doubling intervals, as Ray's processes open them over time."""

    is_local = True

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._start_time = self._next_check_time = time.monotonic()
        self._warnings: list[Event] = []
        if tuple(map(int, version("ray").split(".")[:2])) > NEWEST_TRACED_VERSION:
            message = (
                f"Ray {version('ray')} is newer than this release of edgeboxes. Its ports are "
                "checked, but not every connection of its processes"
            )
            self._warnings.append(Event(None, message))

    def set_context(self, context: bytes, required_paths: tuple[str, ...]) -> None:
        self._executor.set_context(context, required_paths)

    def exchange(self, requests: list[Request]) -> Reply:
        if (now := time.monotonic()) >= self._next_check_time:
            check_listeners()
            self._next_check_time = now + max(now - self._start_time, 1)
        reply = self._executor.exchange(requests)
        reply.events.extend(self._warnings)
        self._warnings.clear()
        return reply

    def request_cores(self, core_count: int) -> None:
        """A local Ray has no autoscaler."""

    def increment_metrics(self, increments: dict[str, int]) -> None:
        """A local Ray collects no metrics."""

    def close(self) -> None:
        self._executor.close()


def check_listeners() -> None:
    import psutil

    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # The process has exited.
            for listener in process.net_connections("tcp"):
                if listener.status == psutil.CONN_LISTEN and not _is_loopback(listener.laddr.ip):
                    raise UnsafeRayError.from_reason(
                        f"listens on {listener.laddr.ip} in {process.name()}"
                    )


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return False


def _kill_descendants() -> None:
    """They have no state to save, and `ray.shutdown` leaves some of them running."""
    import psutil

    for process in (descendants := psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            # A zombie has exited, but a container may have no init process to reap it.
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.01)

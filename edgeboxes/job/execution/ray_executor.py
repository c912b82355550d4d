"""The `Executor` on Ray. It uses only Ray's public API."""

import logging
import os
import sys
import time
import traceback
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray import exceptions
from ray.autoscaler.sdk import request_resources
from ray.util.metrics import Counter
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import edgeboxes
from edgeboxes.errors import EdgeBoxesError, UsageError
from edgeboxes.fs import redact_secrets
from edgeboxes.job.execution.executor import Event, Failure, FailureKind, Reply, Request

if TYPE_CHECKING:
    from edgeboxes.job.execution.worker import Worker

_WAIT_TIMEOUT = 0.2
_NODE_REFRESH_INTERVAL = 1.0
_NO_USABLE_NODE_TIMEOUT = 30  # Time for the other nodes of an autoscaler's batch to join.
_IDLE_TERMINATION = 4  # The `DeathReason` of an idle node that the autoscaler removed.
_MIN_MEMORY_LIMIT = 2 << 30  # What a process maps before its first image, with a margin.
_NODE_LOSS_ERRORS = (
    exceptions.NodeDiedError,
    exceptions.ObjectLostError,
    exceptions.TaskUnschedulableError,
)


def init_ray(action: str, **options: Any) -> None:
    """Call `ray.init(**options)`. An error's message starts with "cannot {action}"."""
    try:
        ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
    except EdgeBoxesError:
        raise
    except Exception as error:  # A start-up timeout is a plain `Exception`.
        is_permanent = isinstance(error, ConnectionError | ValueError | exceptions.RayError)
        error_type = UsageError if is_permanent else EdgeBoxesError
        raise error_type(f"cannot {action}: {' '.join(str(error).split())}") from None


def join_cluster(address: str, submitted_fields: Collection[str]) -> "RayExecutor":
    """Connect, and upload this package unless a submitted job's runtime environment differs."""
    fields = {"py_modules": [str(Path(edgeboxes.__file__).parent)], "excludes": ["__pycache__"]}
    runtime_env = {name: value for name, value in fields.items() if name not in submitted_fields}
    init_ray(f"join Ray at {address}", address=address, runtime_env=runtime_env)
    return RayExecutor()


class RayExecutor:
    """Runs requests on the Ray cluster that this process is connected to.

    Unless `is_local`, each node gets a health check when it joins, and is excluded if it cannot
    set up the runtime environment.
    """

    def __init__(self, *, is_local: bool = False) -> None:
        self.is_local = is_local
        # Ray's own retries would not know a failure's cause, nor isolate the task's images.
        self._execute: Any = ray.remote(num_cpus=1, max_retries=0)(_execute)
        self._health_check: Any = ray.remote(num_cpus=0, max_retries=0)(_check_paths)
        self._context: list[ray.ObjectRef] = []
        self._required_paths: tuple[str, ...] = ()
        self._request_ids: dict[ray.ObjectRef, int] = {}
        self._health_checks: dict[ray.ObjectRef, str] = {}  # The values are node ids.
        self._core_counts: dict[str, int] = {}  # By id, for each live node with a core.
        self._node_names: dict[str, str] = {}  # By id, dead nodes included.
        self._setup_errors: dict[str, str] = {}  # By id, for each excluded node.
        self._lost_node_count = self._requested_core_count = 0
        self._events: list[Event] = []
        self._counters: dict[str, Counter] = {}
        self._last_usable_time = self._last_refresh_time = time.monotonic()

    def set_context(self, context: bytes, required_paths: tuple[str, ...]) -> None:
        is_first = not self._context
        self._context = [ray.put(context)]
        self._required_paths = () if self.is_local else required_paths
        self._refresh_nodes()
        if is_first and not self._core_counts:
            self._events.append(Event(None, "Waiting for a node with at least 1 CPU to join Ray"))

    def exchange(self, requests: list[Request]) -> Reply:
        execute = self._execute
        if self._setup_errors:
            usable_nodes = f"!in({','.join(self._setup_errors)})"
            execute = execute.options(label_selector={"ray.io/node-id": usable_nodes})
        for request_id, payload, isolated in requests:
            reference = execute.remote(self._context, payload, isolated, self._required_paths)
            self._request_ids[reference] = request_id

        results = {self._request_ids.pop(ready): _get_result(ready) for ready in self._wait()}
        failures = {key: result for key, result in results.items() if isinstance(result, Failure)}
        if failures or time.monotonic() - self._last_refresh_time > _NODE_REFRESH_INTERVAL:
            self._refresh_nodes()
        if not self._health_checks and not self._setup_errors:
            # Every node passed its health check, so these count against their tasks' attempts.
            for request_id, (kind, cause) in failures.items():
                if kind is FailureKind.SETUP:
                    results[request_id] = Failure(FailureKind.WORKER, cause)
        events, self._events = self._events, []
        usable_node_ids = self._core_counts.keys() - self._setup_errors.keys()
        core_count = sum(self._core_counts[node_id] for node_id in usable_node_ids)
        return Reply(results, core_count, self._lost_node_count, events)

    def request_cores(self, core_count: int) -> None:
        # A cluster has one such request, so one that this executor never replaced is left as is.
        if not self.is_local and (core_count or self._requested_core_count):
            self._requested_core_count = core_count
            request_resources(num_cpus=core_count)

    def increment_metrics(self, increments: dict[str, int]) -> None:
        for name, increment in increments.items():
            if name not in self._counters:
                self._counters[name] = Counter(name, description=name.replace("_", " "))
            if increment:  # Ray rejects 0.
                self._counters[name].inc(increment)

    def close(self) -> None:
        if ray.is_initialized():
            # A cluster that is unreachable must not replace the error that ended the run.
            with suppress(exceptions.RayError):
                self.request_cores(0)
            for reference in (*self._request_ids, *self._health_checks):
                ray.cancel(reference, force=True)
        self._request_ids.clear()
        self._health_checks.clear()

    def _wait(self) -> list[ray.ObjectRef]:
        """Return all finished tasks, after waiting up to `_WAIT_TIMEOUT` for the first."""
        if not self._request_ids:
            time.sleep(_WAIT_TIMEOUT)
        elif ray.wait(list(self._request_ids), timeout=_WAIT_TIMEOUT)[0]:
            return _select_finished(list(self._request_ids))
        return []

    def _refresh_nodes(self) -> None:
        self._last_refresh_time = time.monotonic()
        for node in ray.nodes():
            node_id, core_count = node["NodeID"], int(node["Resources"].get("CPU", 0))
            if node["Alive"] and node_id not in self._node_names and core_count:
                self._node_names[node_id] = f"{node['NodeManagerAddress']} ({node_id[:8]})"
                self._core_counts[node_id] = core_count
                if not self.is_local:
                    strategy = NodeAffinitySchedulingStrategy(node_id, soft=False)
                    check = self._health_check.options(scheduling_strategy=strategy)
                    self._health_checks[check.remote(self._required_paths)] = node_id
            has_left = not node["Alive"] and self._core_counts.pop(node_id, 0)
            if has_left and node.get("DeathReason") != _IDLE_TERMINATION:
                self._lost_node_count += 1
                cause = node.get("DeathReasonMessage") or "unknown cause"
                message = f"Lost node {self._node_names[node_id]}: {cause}"
                self._events.append(Event("lost_nodes", message))
        self._collect_health_checks()

    def _collect_health_checks(self) -> None:
        for reference in _select_finished(list(self._health_checks)):
            node_id, result = self._health_checks.pop(reference), _get_result(reference)
            self._last_usable_time = time.monotonic()
            if isinstance(result, Failure) and result.kind is FailureKind.SETUP:
                self._setup_errors[node_id] = result.cause
                message = f"Excluding node {self._node_names[node_id]}: {result.cause}"
                self._events.append(Event("unusable_nodes", message))
        live_node_ids = self._core_counts.keys()
        if self._health_checks or not live_node_ids or live_node_ids - self._setup_errors.keys():
            self._last_usable_time = time.monotonic()
        elif time.monotonic() - self._last_usable_time > _NO_USABLE_NODE_TIMEOUT:
            raise EdgeBoxesError(f"no node is usable: {self._setup_errors[min(live_node_ids)]}")


def _select_finished(references: list[ray.ObjectRef]) -> list[ray.ObjectRef]:
    return ray.wait(references, num_returns=len(references), timeout=0)[0] if references else []


def _get_result(reference: ray.ObjectRef) -> bytes | Failure:
    try:
        return ray.get(reference)
    except exceptions.RayError as error:
        cause = error.cause if isinstance(error, exceptions.RayTaskError) else error
    if isinstance(cause, UsageError):
        raise cause
    lines = str(cause).strip().splitlines() or [""]
    if isinstance(cause, exceptions.RuntimeEnvSetupError):
        return Failure(FailureKind.SETUP, f"the runtime environment failed: {lines[-1].strip()}")
    if isinstance(cause, _NODE_LOSS_ERRORS):
        return Failure(FailureKind.NODE, lines[0])
    # Ray's own errors may wrap a traceback, whose last line names the cause.
    line = lines[-1] if "Traceback" in str(cause) else lines[0]
    return Failure(FailureKind.WORKER, f"{type(cause).__name__}: {line}")


# The functions below run in Ray's workers.


def _execute(
    context: list[ray.ObjectRef], payload: bytes, isolated: bool, required_paths: tuple[str, ...]
) -> bytes | Failure:
    """`context` is in a list so that Ray passes the reference, which a worker resolves once."""
    _check_paths(required_paths)
    worker = _load_worker(context[0])
    try:
        return worker.execute(payload, _get_memory_limit() if isolated else None)
    except Exception as error:
        # Ray would store the unredacted traceback, for its dashboard.
        print(redact_secrets(traceback.format_exc()), file=sys.stderr)
        message = redact_secrets(f"{type(error).__name__}: {error}")
        return Failure(FailureKind.WORKER, message.partition("\n")[0])


@lru_cache(maxsize=1)
def _load_worker(context: ray.ObjectRef) -> "Worker":
    # Imported here, so that the process that only connects to Ray does not load Arrow.
    from edgeboxes.job.execution.worker import set_up_worker_process

    return set_up_worker_process(ray.get(context))


def _check_paths(paths: tuple[str, ...]) -> None:
    for path in paths:
        if not _is_mounted(path):
            raise UsageError(
                f"node {ray.util.get_node_ip_address()} cannot see {path}: on a cluster, use "
                "s3:// addresses or a file system that every node mounts at the same path"
            )


def _is_mounted(path: str) -> bool:
    """An empty directory is taken for a mount point without its file system."""
    if not Path(path).is_dir():
        return Path(path).exists()
    with os.scandir(path) as entries:
        return any(entries)


def _get_memory_limit() -> int:
    node_id = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
    return max(int(node["Resources"].get("memory", 0)) * 3 // 4, _MIN_MEMORY_LIMIT)

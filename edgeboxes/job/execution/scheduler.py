"""Submits tasks to an `Executor`, retries those that fail, and records the events."""

import logging
import pickle
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import TypeVar

from edgeboxes.errors import EdgeBoxesError, UsageError
from edgeboxes.fs import StorageError, redact_secrets
from edgeboxes.job.execution.executor import Event, Executor, Failure, FailureKind, Request
from edgeboxes.job.execution.retry_policy import RetryPolicy, TaskState
from edgeboxes.job.execution.worker import Call, WorkerContext, WorkerResult
from edgeboxes.job.spec import Job, Task, TaskResult
from edgeboxes.store.layout import PROGRESS
from edgeboxes.store.transaction import CommitConflictError
from edgeboxes.utils.formatting import escape_control_characters

Item = TypeVar("Item")
Result = TypeVar("Result")

_SPARE_TASKS = 32  # Beyond two per core. Pending tasks make even an empty cluster grow.
# Autoscaler v2 ignores a `request_cores` above the cluster's maximum, which no API reports, but it
# satisfies as many pending tasks as it can. So a cluster gets tasks in advance, up to these limits.
MAX_PENDING_TASKS, MAX_PENDING_BYTES = 4096, 1 << 30
_MAX_NEW_TASKS_PER_EXCHANGE = 512  # So that the first tasks run while later ones are built.
# The request shrinks with the remaining work, and another job on the cluster may overwrite it.
_CORE_REQUEST_INTERVAL = 5.0
_MIN_CLUSTER_CORES = 16  # For sizing tasks: an autoscaling cluster may start with none.

logger = logging.getLogger(__name__)


class Scheduler:
    """Runs one `run_tasks` or `map` at a time, and increments `event_counts` in place."""

    def __init__(self, executor: Executor, job: Job, event_counts: dict[str, int]) -> None:
        self.is_local = executor.is_local
        self._executor, self._job, self._event_counts = executor, job, event_counts
        self._core_count = self._lost_node_count = 0

    def get_core_count(self) -> int:
        """Return the number of cores to size tasks for. This starts or joins Ray."""
        self._send_context()
        self._exchange([])
        return max(self._core_count, 1 if self.is_local else _MIN_CLUSTER_CORES)

    def has_workers(self) -> bool:
        """Whether a task could start without waiting for a node. This joins a cluster."""
        if not self.is_local:
            self.get_core_count()
        return self.is_local or self._core_count > 0

    def run_tasks(self, tasks: Iterable[Task], task_count: int) -> Iterator[TaskResult | None]:
        """Yield each task's result in completion order, and None after each idle wait."""
        self._send_context()
        states = (
            TaskState(f"the shard of {task.label!r}", pickle.dumps(task), task.image_count)
            for task in tasks
        )
        for result in self._schedule(states, task_count):
            yield result.value if result else None

    def map(
        self, function: Callable[[Job, Item], Result], items: Iterable[Item], label: str
    ) -> Iterator[Result]:
        """Yield `function(job, item)` for each item, computed by workers, in completion order."""
        self._send_context()
        states = (TaskState(label, pickle.dumps(Call(function, item))) for item in items)
        return (result.value for result in self._schedule(states, task_count=None) if result)

    def _send_context(self) -> None:
        """Send the job's current state: listing a source changes it."""
        context = WorkerContext.from_job(self._job, include_models=not self.is_local)
        required_paths = list(self._job.source.get_local_paths())
        progress_file = self._job.output.root / PROGRESS
        if progress_file.is_local and Path(str(progress_file)).exists():
            required_paths.append(str(progress_file))
        self._executor.set_context(pickle.dumps(context), tuple(required_paths))

    def _schedule(
        self, tasks: Iterator[TaskState], task_count: int | None
    ) -> Iterator[WorkerResult | None]:
        """Run all `tasks`. With a `task_count`, request one core for each unfinished task."""
        request_ids, retry_policy = count(), RetryPolicy()
        running: dict[int, TaskState] = {}
        waiting: list[TaskState] = []
        finished_count, next_request_time = 0, 0.0
        try:
            while True:
                waiting += self._take_new_tasks(tasks, [*running.values(), *waiting], task_count)
                if not running and not waiting:
                    break
                if task_count and time.monotonic() >= next_request_time:
                    self._executor.request_cores(max(task_count - finished_count, 1))
                    next_request_time = time.monotonic() + _CORE_REQUEST_INTERVAL
                due = {next(request_ids): task for task in _take_due(waiting, running.values())}
                running |= due
                results = self._exchange(
                    [Request(i, t.payload, t.isolated) for i, t in due.items()]
                )
                if not results:
                    yield None
                for request_id, result in results.items():
                    task, outcome = running.pop(request_id), _unpack_result(result)
                    if isinstance(outcome, WorkerResult):
                        retry_policy.record_success()
                        finished_count += 1
                        self._record_result(outcome)
                        yield outcome
                    elif self._prepare_retry(task, outcome, retry_policy):
                        waiting.append(task)
            self._executor.request_cores(0)
        except BaseException:
            # At once, since `ray job stop` sends SIGKILL 3 seconds after SIGTERM.
            self._executor.close()
            raise
        retry_policy.raise_if_any_task_failed()

    def _take_new_tasks(
        self, tasks: Iterator[TaskState], pending: list[TaskState], task_count: int | None
    ) -> list[TaskState]:
        """Take as many of `tasks` as may be pending besides `pending`."""
        new_tasks: list[TaskState] = []
        max_count = MAX_PENDING_TASKS if task_count and not self.is_local else 0
        byte_count = sum(len(task.payload) for task in pending)
        while len(new_tasks) < _MAX_NEW_TASKS_PER_EXCHANGE:
            pending_count = len(pending) + len(new_tasks)
            is_needed = pending_count < 2 * self._core_count + _SPARE_TASKS
            is_allowed = pending_count < max_count and byte_count < MAX_PENDING_BYTES
            if not (is_needed or is_allowed) or (task := next(tasks, None)) is None:
                break
            task.lost_node_count = self._lost_node_count
            byte_count += len(task.payload)
            new_tasks.append(task)
        return new_tasks

    def _exchange(self, requests: list[Request]) -> dict[int, bytes | Failure]:
        reply = self._executor.exchange(requests)
        self._core_count, self._lost_node_count = reply.core_count, reply.lost_node_count
        for event in reply.events:
            self._record_event(event)
        return reply.results

    def _prepare_retry(self, task: TaskState, failure: Failure, retry_policy: RetryPolicy) -> bool:
        """Set the task's `retry_time`, or return False if it has failed permanently."""
        delay = retry_policy.get_retry_delay(
            task, failure, core_count=self._core_count, lost_node_count=self._lost_node_count
        )
        if delay is None:
            self._record_event(Event(None, f"Not retrying: {retry_policy.failed_tasks[-1]}"))
            return False
        task.retry_time = time.monotonic() + delay
        mode = " with its images isolated" if task.isolated else ""
        message = f"Retrying {task.label}{mode}, since {failure.kind.value}: {failure.cause}"
        self._record_event(Event("retries", message))
        self._executor.increment_metrics({"edgeboxes_images_retried": task.image_count})
        return True

    def _record_result(self, result: WorkerResult) -> None:
        for key, cause in result.crash_causes.items():
            self._record_event(Event("isolated_images", f"Isolated {key}: {cause}"))
        if isinstance(task_result := result.value, TaskResult):
            done_count = task_result.computed + task_result.checked + task_result.restored
            failed_count = sum(task_result.shard.failures.values())
            self._executor.increment_metrics(
                {"edgeboxes_images_done": done_count, "edgeboxes_images_failed": failed_count}
            )

    def _record_event(self, event: Event) -> None:
        logger.warning("%s", escape_control_characters(redact_secrets(event.message)))
        if event.counter:
            self._event_counts[event.counter] = self._event_counts.get(event.counter, 0) + 1


def _take_due(waiting: list[TaskState], running: Iterable[TaskState]) -> list[TaskState]:
    """Remove and return the tasks of `waiting` that may start now."""
    # Run one quarantined task at a time, starting with the highest node_loss_count.
    next_quarantined = max(waiting, key=lambda task: task.node_loss_count, default=None)
    if any(task.is_quarantined for task in running):
        next_quarantined = None
    now = time.monotonic()
    due = dict.fromkeys(
        task
        for task in waiting
        if task.retry_time <= now and (task is next_quarantined or not task.is_quarantined)
    )
    waiting[:] = [task for task in waiting if task not in due]
    return list(due)


def _unpack_result(result: bytes | Failure) -> WorkerResult | Failure:
    """Unpickle `result`, and raise an error that no retry can fix."""
    outcome = result if isinstance(result, Failure) else pickle.loads(result)
    if isinstance(outcome, UsageError | CommitConflictError):
        raise outcome
    if isinstance(outcome, EdgeBoxesError):
        kind = FailureKind.STORAGE if isinstance(outcome, StorageError) else FailureKind.WORKER
        return Failure(kind, str(outcome).partition("\n")[0])
    return outcome

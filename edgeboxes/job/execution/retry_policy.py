"""Whether and when a failed task is retried."""

from dataclasses import dataclass

from edgeboxes.errors import EdgeBoxesError
from edgeboxes.job.execution.executor import Failure, FailureKind

MAX_ATTEMPTS = 4
INITIAL_RETRY_DELAY = 1.0
# A task that crashes its node differs from one on interrupted spot nodes only in its number of
# node losses. It is first isolated, then quarantined, so that tasks that only shared its node
# succeed, and finally fails permanently.
NODE_LOSSES_TO_ISOLATE, NODE_LOSSES_TO_QUARANTINE, MAX_NODE_LOSSES = 2, 4, 8


@dataclass(eq=False)
class TaskState:
    label: str  # For messages.
    payload: bytes
    image_count: int = 0
    # The cluster's count when the task was first submitted or last failed.
    lost_node_count: int = 0
    failure_count: int = 0
    node_loss_count: int = 0  # Nodes that were lost while they ran this task.
    isolated: bool = False
    retry_time: float = 0.0

    @property
    def is_quarantined(self) -> bool:
        """Only one quarantined task runs at a time."""
        return self.node_loss_count >= NODE_LOSSES_TO_QUARANTINE


class RetryPolicy:
    """Limits the attempts at each task, and aborts a run in which no task succeeds any more."""

    def __init__(self) -> None:
        self.failed_tasks: list[str] = []  # One message for each permanent failure.
        self._consecutive_failure_count = self._consecutive_failed_task_count = 0

    def record_success(self) -> None:
        self._consecutive_failure_count = self._consecutive_failed_task_count = 0

    def get_retry_delay(
        self, task: TaskState, failure: Failure, *, core_count: int, lost_node_count: int
    ) -> float | None:
        """Record `failure`, and return the delay in seconds, or None if `task` is not retried."""
        is_node_lost = lost_node_count > task.lost_node_count
        task.lost_node_count = lost_node_count
        if failure.kind is FailureKind.SETUP:
            return INITIAL_RETRY_DELAY
        # On a node that shuts down, the worker may die first.
        is_worker_failure = failure.kind is FailureKind.WORKER
        if failure.kind is FailureKind.NODE or (is_worker_failure and is_node_lost):
            return self._record_node_loss(task, failure)
        if is_worker_failure and not task.isolated:
            task.isolated = True
            return INITIAL_RETRY_DELAY
        task.failure_count += 1
        self._consecutive_failure_count += 1
        if self._consecutive_failure_count > max(2 * core_count, MAX_ATTEMPTS):
            raise EdgeBoxesError(failure.cause)
        if task.failure_count < MAX_ATTEMPTS:
            return INITIAL_RETRY_DELAY * 2 ** (task.failure_count - 1)
        self._record_failed_task(f"{task.label} failed {MAX_ATTEMPTS} times: {failure.cause}")
        return None

    def raise_if_any_task_failed(self) -> None:
        if self.failed_tasks:
            raise EdgeBoxesError(
                f"{len(self.failed_tasks):,} of the tasks failed permanently: "
                f"{self.failed_tasks[0]}"
            )

    def _record_node_loss(self, task: TaskState, failure: Failure) -> float | None:
        # The same node may have caused the preceding worker failures.
        task.failure_count = self._consecutive_failure_count = 0
        task.node_loss_count += 1
        if failure.kind is FailureKind.WORKER or task.node_loss_count >= NODE_LOSSES_TO_ISOLATE:
            task.isolated = True
        if task.node_loss_count < MAX_NODE_LOSSES:
            return INITIAL_RETRY_DELAY
        self._record_failed_task(
            f"{task.node_loss_count} nodes were lost while they ran {task.label}, even with its "
            f"images isolated: {failure.cause}"
        )
        return None

    def _record_failed_task(self, message: str) -> None:
        self.failed_tasks.append(message)
        self._consecutive_failed_task_count += 1
        if self._consecutive_failed_task_count >= MAX_ATTEMPTS:
            self.raise_if_any_task_failed()

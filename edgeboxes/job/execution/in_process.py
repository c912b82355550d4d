"""An `Executor` that runs tasks in the calling process, since Ray takes seconds to start."""

import pickle
import time
from collections import Counter, deque

from edgeboxes.job.execution.executor import Failure, Reply, Request
from edgeboxes.job.execution.worker import Worker, WorkerContext

_IDLE_WAIT_SECONDS = 0.01


class InProcessExecutor:
    """Runs one task per exchange. An image that crashes or times out terminates the process."""

    is_local = True

    def __init__(self) -> None:
        self.metrics: Counter[str] = Counter()
        self._queue: deque[Request] = deque()

    def create_worker(self, context: WorkerContext) -> Worker:
        return Worker(context)

    def set_context(self, context: bytes, required_paths: tuple[str, ...]) -> None:
        self._worker = self.create_worker(pickle.loads(context))

    def exchange(self, requests: list[Request]) -> Reply:
        self._queue.extend(requests)
        results: dict[int, bytes | Failure] = {}
        if self._queue:
            request = self._queue.popleft()
            results[request.request_id] = self._worker.execute(request.payload)
        else:
            time.sleep(_IDLE_WAIT_SECONDS)
        return Reply(results, core_count=1, lost_node_count=0, events=[])

    def request_cores(self, core_count: int) -> None:
        """There is no autoscaler."""

    def increment_metrics(self, increments: dict[str, int]) -> None:
        self.metrics.update(increments)

    def close(self) -> None:
        self._queue.clear()

"""The scheduler, on a simulated cluster. test_nodes.py uses real ones."""

import pickle
from collections import Counter
from typing import NamedTuple

import pytest

from edgeboxes.errors import EdgeBoxesError
from edgeboxes.job.execution import retry_policy, scheduler
from edgeboxes.job.execution.executor import Event, Failure, FailureKind, Reply
from edgeboxes.job.execution.retry_policy import (
    MAX_ATTEMPTS,
    MAX_NODE_LOSSES,
    NODE_LOSSES_TO_ISOLATE,
    RetryPolicy,
    TaskState,
)
from edgeboxes.job.execution.scheduler import Scheduler
from edgeboxes.job.execution.worker import WorkerResult

NODE_FAILURE_KINDS = [FailureKind.NODE, FailureKind.WORKER]


class Task(NamedTuple):
    label: str
    image_count: int = 3


class SimulatedExecutor:
    """One node that runs all requests at once, and fails all if `kills_node` is true for one."""

    is_local = True

    def __init__(self, kills_node=lambda label, isolated: False, kind=FailureKind.NODE):
        self.kills_node, self.failure = kills_node, Failure(kind, "the cause")
        self.lost_node_count, self.is_closed = 0, False
        self.event_counts, self.metrics = {}, Counter()
        self.finished_labels, self.core_requests = [], []

    def exchange(self, requests):
        labels = {request.request_id: pickle.loads(request.payload).label for request in requests}
        if any(self.kills_node(labels[r.request_id], r.isolated) for r in requests):
            self.lost_node_count += 1
            results = dict.fromkeys(labels, self.failure)
            return Reply(results, 2, self.lost_node_count, [Event("lost_nodes", "Lost a node")])
        results = {key: pickle.dumps(WorkerResult(label, {})) for key, label in labels.items()}
        return Reply(results, 2, self.lost_node_count, [])

    def request_cores(self, core_count):
        self.core_requests.append(core_count)

    def increment_metrics(self, increments):
        self.metrics.update(increments)

    def close(self):
        self.is_closed = True

    def run_tasks(self, labels):
        results = Scheduler(self, None, self.event_counts).run_tasks(map(Task, labels), len(labels))
        for label in filter(None, results):
            self.finished_labels.append(label)


class EmptyCluster(SimulatedExecutor):
    """No node ever joins, and the user interrupts the run after 20 exchanges."""

    is_local = False
    exchange_count = pending_count = 0

    def exchange(self, requests):
        self.exchange_count += 1
        self.pending_count += len(requests)
        if self.exchange_count == 20:
            raise KeyboardInterrupt
        return Reply({}, 0, 0, [])


@pytest.fixture
def simulation(monkeypatch):
    """Retries have no delay, and the tasks need no job."""
    monkeypatch.setattr(retry_policy, "INITIAL_RETRY_DELAY", 0)
    monkeypatch.setattr(Scheduler, "_send_context", lambda self: None)


def make_labels(count):
    return [str(index) for index in range(count)]


@pytest.mark.parametrize("kind", NODE_FAILURE_KINDS)
@pytest.mark.parametrize("labels", ["Xabc", "abXc", "abcX"])
def test_scheduler_fails_only_the_task_that_kills_its_node(simulation, kind, labels, caplog):
    executor = SimulatedExecutor(lambda label, isolated: label == "X", kind)
    expected = r"1 of the tasks failed permanently: 8 nodes were lost .*'X'.*the cause"
    with pytest.raises(EdgeBoxesError, match=expected):
        executor.run_tasks(labels)
    assert sorted(executor.finished_labels) == ["a", "b", "c"]
    assert executor.event_counts["lost_nodes"] == MAX_NODE_LOSSES
    assert caplog.text.count("Retrying") == executor.event_counts["retries"] > 0
    assert executor.metrics == {"edgeboxes_images_retried": 3 * executor.event_counts["retries"]}


def test_task_that_kills_its_node_succeeds_when_isolated(simulation):
    executor = SimulatedExecutor(lambda label, isolated: label == "X" and not isolated)
    executor.run_tasks("aXb")
    assert sorted(executor.finished_labels) == ["X", "a", "b"]
    assert executor.lost_node_count == NODE_LOSSES_TO_ISOLATE


@pytest.mark.parametrize("kind", NODE_FAILURE_KINDS)
def test_run_survives_any_number_of_spot_interruptions(simulation, kind):
    task_counts = Counter()

    def kills_node(label, isolated):
        task_counts[executor.lost_node_count] += 1
        return task_counts[executor.lost_node_count] > 50

    executor = SimulatedExecutor(kills_node, kind)
    executor.run_tasks(make_labels(2000))
    assert sorted(executor.finished_labels, key=int) == make_labels(2000)
    assert executor.lost_node_count > 3 * MAX_NODE_LOSSES


def test_run_aborts_when_every_task_kills_its_node(simulation):
    executor = SimulatedExecutor(lambda label, isolated: True)
    with pytest.raises(EdgeBoxesError, match="4 of the tasks failed permanently"):
        executor.run_tasks(make_labels(10_000))
    assert executor.lost_node_count < 4 * MAX_NODE_LOSSES


def test_core_request_shrinks_with_remaining_tasks_and_is_released(simulation, monkeypatch):
    monkeypatch.setattr(scheduler, "_CORE_REQUEST_INTERVAL", 0)
    (executor := SimulatedExecutor()).run_tasks(make_labels(100))
    assert executor.core_requests == [100, 68, 32, 0]


@pytest.mark.parametrize(("task_count", "pending_count"), [(1000, 1000), (5000, 4096)])
def test_empty_cluster_sees_full_demand_until_interrupt(simulation, task_count, pending_count):
    executor = EmptyCluster()
    with pytest.raises(KeyboardInterrupt):
        executor.run_tasks(make_labels(task_count))
    assert (executor.core_requests[0], executor.pending_count) == (task_count, pending_count)
    assert executor.is_closed


def test_pending_tasks_are_limited_by_size(simulation, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_PENDING_BYTES", 100 * len(pickle.dumps(Task("a"))))
    executor = EmptyCluster()
    with pytest.raises(KeyboardInterrupt):
        executor.run_tasks("a" * 1000)
    assert executor.pending_count == 100


def test_retry_message_is_redacted(simulation, caplog):
    executor = SimulatedExecutor(lambda label, isolated: not isolated, FailureKind.WORKER)
    executor.failure = Failure(FailureKind.WORKER, "GET https://host.invalid/a.jpg?sig=hunter2")
    executor.run_tasks("a")
    assert "host.invalid/a.jpg" in caplog.text and "hunter2" not in caplog.text


def record_failure(policy, task, kind):
    return policy.get_retry_delay(task, Failure(kind, "the cause"), core_count=2, lost_node_count=0)


def test_storage_failures_back_off_and_then_fail_permanently():
    policy, task = RetryPolicy(), TaskState("task a", b"")
    delays = [record_failure(policy, task, FailureKind.STORAGE) for _ in range(MAX_ATTEMPTS)]
    assert delays == [1, 2, 4, None]
    assert policy.failed_tasks == ["task a failed 4 times: the cause"]
    assert not task.isolated


def test_worker_failures_isolate_and_then_fail_permanently():
    policy, task = RetryPolicy(), TaskState("task a", b"")
    delays = [record_failure(policy, task, FailureKind.WORKER) for _ in range(MAX_ATTEMPTS + 1)]
    assert task.isolated
    assert delays.index(None) == MAX_ATTEMPTS


def test_policy_aborts_only_after_consecutive_failures():
    policy = RetryPolicy()
    for _ in range(20):
        record_failure(policy, TaskState("task a", b""), FailureKind.STORAGE)
        policy.record_success()
    with pytest.raises(EdgeBoxesError, match="the cause"):
        for _ in range(5):
            record_failure(policy, TaskState("task a", b""), FailureKind.STORAGE)

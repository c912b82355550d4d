"""The interface between the scheduler and the processes that run its tasks."""

from enum import Enum
from typing import NamedTuple, Protocol


class FailureKind(Enum):
    NODE = "its node was lost"
    SETUP = "its node could not set up the runtime environment"
    WORKER = "its worker failed"
    STORAGE = "a storage request failed"


class Failure(NamedTuple):
    kind: FailureKind
    cause: str


class Event(NamedTuple):
    counter: str | None  # The key of `Progress.incidents` to increment, if any.
    message: str


class Request(NamedTuple):
    request_id: int
    payload: bytes  # A pickled `Task` or `Call`.
    isolated: bool  # Whether to compute the images in a subprocess of the worker.


class Reply(NamedTuple):
    results: dict[int, bytes | Failure]  # By `request_id`. The bytes are from `Worker.execute`.
    core_count: int
    lost_node_count: int  # Since the executor connected.
    events: list[Event]


class Executor(Protocol):
    """Runs each request once, and reports the result. The scheduler does all retrying."""

    @property
    def is_local(self) -> bool:
        """Whether the workers are a fixed set of processes on the driver's machine."""

    def set_context(self, context: bytes, required_paths: tuple[str, ...]) -> None:
        """Set the pickled `WorkerContext` of later requests, and the paths that nodes must see."""

    def exchange(self, requests: list[Request]) -> Reply:
        """Submit `requests`, and return the results that are ready after a short wait."""

    def request_cores(self, core_count: int) -> None:
        """Replace the request to the cluster's autoscaler. 0 releases it."""

    def increment_metrics(self, increments: dict[str, int]) -> None:
        """Add to the counters with these names."""

    def close(self) -> None:
        """Cancel unfinished requests and release all resources. Closing twice is allowed."""

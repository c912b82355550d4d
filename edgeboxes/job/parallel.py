"""Runs a step of planning or committing on the driver's threads, or in Ray tasks."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TypeVar

from edgeboxes.job.execution.scheduler import Scheduler
from edgeboxes.job.spec import Job
from edgeboxes.utils.prefetch import prefetch_map

Item = TypeVar("Item")
Result = TypeVar("Result")

# The driver decodes this much Parquet in less time than Ray takes to start.
MAX_DRIVER_BYTES = 32 << 20
# The same for the time that an autoscaling cluster takes to boot its first worker.
MAX_DRIVER_BYTES_WITHOUT_WORKERS = 256 << 20
_DRIVER_CONCURRENCY = 4


def map_files(
    job: Job,
    scheduler: Scheduler | None,
    function: Callable[[Job, Item], Result],
    items: Iterable[Item],
    *,
    byte_count: int,
    label: str,
) -> Iterator[Result]:
    """Yield `function(job, item)` in any order. The calls read `byte_count` bytes in total."""
    if (
        scheduler
        and byte_count > MAX_DRIVER_BYTES
        and (byte_count > MAX_DRIVER_BYTES_WITHOUT_WORKERS or scheduler.has_workers())
    ):
        return scheduler.map(function, items, label)
    return prefetch_map(partial(function, job), items, depth=_DRIVER_CONCURRENCY)

"""Bounded read-ahead on daemon threads."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from itertools import chain, repeat, takewhile
from queue import SimpleQueue
from typing import Any, Self, TypeVar

T = TypeVar("T")
R = TypeVar("R")


class DaemonThreadPool:
    """Like `ThreadPoolExecutor`, but a request that is retrying never delays Ctrl-C or exit."""

    def __init__(self, max_threads: int) -> None:
        self._max_threads, self._thread_count, self._closed = max_threads, 0, False
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[Any], Any], Any] | None]
        self._calls = SimpleQueue()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed = True
        for _index in range(self._thread_count):
            self._calls.put(None)

    def submit(self, function: Callable[[T], R], argument: T) -> Future[R]:
        future: Future[R] = Future()
        self._calls.put((future, function, argument))
        if self._thread_count < self._max_threads:
            self._thread_count += 1
            threading.Thread(target=self._run_calls, daemon=True).start()
        return future

    def _run_calls(self) -> None:
        while (call := self._calls.get()) and not self._closed:
            future, function, argument = call
            try:
                future.set_result(function(argument))
            except BaseException as error:
                future.set_exception(error)
            del call, future, argument  # An idle thread must not keep a result alive.


def prefetch_map(
    function: Callable[[T], R],
    items: Iterable[T],
    *,
    depth: int,
    concurrency: int | None = None,
    get_weight: Callable[[T], float] = lambda _: 0,
    batch_size: int = 1,
) -> Iterator[R]:
    """`map`, in order, with up to `depth` calls submitted early while their weights sum to 1.

    The calls run on `concurrency` threads, by default `depth`. A greater `depth` lets the other
    threads continue past a slow call. Once `depth` calls are pending, the next ones wait until
    `batch_size` of them can be submitted together.
    """
    pending: deque[tuple[Future[R], float]] = deque()
    total_weight = 0.0
    with DaemonThreadPool(concurrency or depth) as pool:
        for item in items:
            weight = get_weight(item)
            total_weight += weight
            max_pending = depth if len(pending) <= depth else depth + 1 - batch_size
            while pending and (len(pending) > max_pending or total_weight > 1):
                total_weight -= pending[0][1]
                yield pending.popleft()[0].result()
            pending.append((pool.submit(function, item), weight))
        while pending:
            yield pending.popleft()[0].result()


def prefetch_iterator(items: Iterator[T], get_weight: Callable[[T], float]) -> Iterator[T]:
    """`items`, read on another thread in chunks of weight 1, up to two chunks early."""

    def read_chunk(_: None) -> list[T]:
        chunk, weight = [], 0.0
        for item in items:
            chunk.append(item)
            if (weight := weight + get_weight(item)) >= 1:
                break
        return chunk

    # A depth of 1 uses one thread, so the calls never overlap.
    return chain.from_iterable(takewhile(bool, prefetch_map(read_chunk, repeat(None), depth=1)))

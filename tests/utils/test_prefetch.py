import itertools
import threading

import pytest

from edgeboxes.utils.prefetch import prefetch_iterator, prefetch_map


@pytest.mark.parametrize(("weight", "expected_consumed"), [(0, 10), (0.25, 5), (7, 2)])
def test_prefetch_map_keeps_order_and_bounds_read_ahead(weight, expected_consumed):
    numbers = itertools.count()
    squares = prefetch_map(lambda n: n * n, numbers, depth=8, get_weight=lambda _: weight)
    assert next(squares) == 0
    assert next(numbers) == expected_consumed
    assert next(squares) == 1


def test_prefetch_iterator_stops_producer_when_dropped():
    produced, stopped = [], threading.Event()

    def produce():
        try:
            for number in itertools.count():
                produced.append(number)
                yield number
        finally:
            stopped.set()

    items = prefetch_iterator(produce(), lambda _: 0.25)
    assert list(itertools.islice(items, 10)) == list(range(10))
    del items
    # Chunks have 4 items. The consumer is in the third, and at most one more was submitted.
    assert stopped.wait(60) and len(produced) <= 16


def test_prefetch_map_continues_past_slow_call_when_depth_exceeds_concurrency():
    last_call_started = threading.Event()

    def wait_on_first(index):
        if index == 9:
            last_call_started.set()
        return last_call_started.wait(60) if index == 0 else True

    assert all(prefetch_map(wait_on_first, range(10), depth=10, concurrency=2))


def test_error_is_raised_after_earlier_results():
    for results in (
        prefetch_map(lambda n: 1 // n, [1, 0], depth=2),
        prefetch_iterator((1 // n for n in [1, 0]), lambda _: 1),
    ):
        assert next(results) == 1
        with pytest.raises(ZeroDivisionError):
            next(results)

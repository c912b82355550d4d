"""Retries with back-off, and the per-host state that they share within a process."""

import math
import random
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, TypeVar

from edgeboxes.fs.errors import RetryableError, StorageError

T = TypeVar("T")

# Durations are in seconds.
MIN_ATTEMPTS = 3
INITIAL_DELAY, MAX_DELAY = 0.05, 5.0
# A host that has never responded is more likely mistyped than down.
FIRST_CONTACT_TIMEOUT = 3.0
# Short retries end once the failed attempts themselves have taken this long.
SLOW_FAILURE_DURATION = 4.0
UNREACHABLE_HOST_TTL = 60.0
# The attempts of short retries on a host where retrying has recently succeeded more than failed.
FLAKY_HOST_ATTEMPTS = 9
MAX_RETRY_BALANCE = 8


@dataclass
class HostState:
    """What this process's requests have shown about one host. Times are `time.monotonic()`."""

    has_responded: bool = False
    paused_until: float = -math.inf  # Set by Retry-After.
    retry_balance: int = 0  # Retried requests that succeeded, minus those that failed.
    unreachable_until: float = -math.inf
    unreachable_cause: str = ""
    last_success_on_any_host: ClassVar[float] = -math.inf


@lru_cache(maxsize=1 << 16)  # A URL list may name millions of hosts.
def get_host_state(host: Hashable) -> HostState:
    return HostState()


def call_with_retries(
    attempt: Callable[[], T],
    description: str,
    host: HostState,
    retry_timeout: float,
    max_attempts: int | None = None,
) -> T:
    """Repeat `attempt` while it raises `RetryableError`, and finally raise `StorageError`.

    Retries last `retry_timeout` seconds, which suits an outage. `max_attempts` selects short
    retries, for a caller that tells an outage from one failing object by other means.
    """
    start_time = time.monotonic()
    if max_attempts and start_time < host.unreachable_until:
        raise StorageError(f"cannot {description}: {host.unreachable_cause}")
    attempt_count, failure_duration, delay = 0, 0.0, INITIAL_DELAY
    while True:
        while (remaining := host.paused_until - time.monotonic()) > 0:
            time.sleep(remaining)
        attempt_time = time.monotonic()
        try:
            result = attempt()
        except RetryableError as error:
            cause, retry_after = str(error), min(error.retry_after, retry_timeout)
        else:
            HostState.last_success_on_any_host = time.monotonic()
            host.has_responded, host.unreachable_until = True, -math.inf
            if attempt_count:
                host.retry_balance = min(host.retry_balance + 1, MAX_RETRY_BALANCE)
            return result

        now = time.monotonic()
        attempt_count += 1
        failure_duration += now - attempt_time
        host.paused_until = max(host.paused_until, now + retry_after)
        timeout = retry_timeout if host.has_responded else min(retry_timeout, FIRST_CONTACT_TIMEOUT)
        min_attempts = 2 if retry_after else MIN_ATTEMPTS  # Retry-After pauses the whole host.
        is_exhausted = attempt_count >= min_attempts and now - start_time >= timeout
        if max_attempts and failure_duration >= SLOW_FAILURE_DURATION:
            is_exhausted = True
            # A success elsewhere during the attempt rules out this machine's network.
            if not host.has_responded and HostState.last_success_on_any_host > attempt_time:
                host.unreachable_until, host.unreachable_cause = now + UNREACHABLE_HOST_TTL, cause
        elif max_attempts and host.retry_balance > 0:
            is_exhausted |= attempt_count >= FLAKY_HOST_ATTEMPTS
        elif max_attempts:
            is_exhausted |= attempt_count >= (min_attempts if retry_after else max_attempts)
        if is_exhausted:
            host.retry_balance = max(host.retry_balance - 1, -MAX_RETRY_BALANCE)
            attempts = f"attempt {attempt_count}, after {now - start_time:.0f} s"
            raise StorageError(f"cannot {description}: {cause} ({attempts})")
        # Jitter keeps a thousand workers from retrying at the same instant.
        time.sleep(delay * random.uniform(0.5, 1))
        delay = min(2 * delay, MAX_DELAY, max(timeout / 4, INITIAL_DELAY))

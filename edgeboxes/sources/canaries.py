"""Distinguishing an error of one object from a storage outage."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from edgeboxes.errors import UsageError
from edgeboxes.fs import (
    BucketNotFoundError,
    Location,
    ObjectError,
    PermanentStorageError,
    StorageError,
    to_object_error,
)
from edgeboxes.utils.prefetch import prefetch_map

T = TypeVar("T")
ReadError = ObjectError | StorageError

CANARY_COUNT = 8
# After this many outages during the read of one object, its task fails and is retried.
MAX_OUTAGES_PER_READ = 8
# The storage answered with the object's size or version, so it is working.
_CONCLUSIVE_ERROR_KINDS = ("too-large", "changed")


def sample_evenly(items: Sequence[T], count: int = CANARY_COUNT) -> list[T]:
    """Return up to `count` items, evenly spaced from the first to the last."""
    indexes = {step * (len(items) - 1) // (count - 1) for step in range(count)}
    return [items[index] for index in sorted(indexes)] if items else []


def sample_exponentially(pages: Iterable[T]) -> Iterator[T]:
    """Yield pages 1, 2, 4 and so on, so that an unreadable source costs few requests."""
    return (page for count, page in enumerate(pages, 1) if count & (count - 1) == 0)


def _sample_groups(pages: Iterable[Sequence[T]]) -> Iterator[list[T]]:
    """Yield several disjoint samples of the first page, and then one of some later pages."""
    for index, page in enumerate(sample_exponentially(pages)):
        sample = sample_evenly(page, CANARY_COUNT**2 if index == 0 else CANARY_COUNT)
        group_count = -(-len(sample) // CANARY_COUNT)
        yield from (sample[start::group_count] for start in range(group_count))


@dataclass(frozen=True)
class Canaries:
    """A few objects of the source. While one is readable, there is no outage."""

    locations: tuple[Location, ...]  # The first was readable when they were selected.

    @classmethod
    def select(
        cls, pages: Iterable[Sequence[T]], resolve: Callable[[T], Location], hint: str = ""
    ) -> "Canaries":
        """Sample `pages` until an object is readable. Otherwise raise, with `hint` appended."""
        failures: list[tuple[Location | None, ReadError]] = []
        for group in _sample_groups(pages):
            locations = []
            for item in group:
                try:
                    locations.append(resolve(item))
                except ObjectError as error:
                    failures.append((None, error))
            for location, failure in _probe(locations):
                if failure is None:
                    return cls((location, *(other for other in locations if other is not location)))
                failures.append((location, failure))
        if recovered := _wait_for_recovery(failures):
            return cls((recovered,))
        raise UsageError(
            f"none of the {len(failures)} sampled files is readable "
            f"(first error: {failures[0][1]}){hint}"
        )

    def raise_if_outage(self, error: Exception) -> bool:
        """Raise `StorageError` if no canary is readable within the retry timeout.

        Returns whether there was an outage that has ended, which may have caused `error`.
        """
        if getattr(error, "kind", None) in _CONCLUSIVE_ERROR_KINDS:
            return False
        failures: list[tuple[Location | None, ReadError]] = []
        for location, failure in _probe(self.locations):
            if failure is None:
                return False
            failures.append((location, failure))
        if _wait_for_recovery(failures):
            return True
        raise StorageError(f"{error}, and the source's other files cannot be read either")

    def read_with_outage_check(self, location: Location, read: Callable[[Location], T]) -> T:
        """Return `read(location)`. Raise `ObjectError` if it fails while a canary is readable.

        The object must fail both before and after a canary is read, since an outage may end or
        begin between the two requests.
        """
        location = location.with_short_retries()
        failure_count = outage_count = 0
        while True:
            try:
                return read(location)
            except (ObjectError, StorageError) as error:
                if getattr(error, "kind", None) in _CONCLUSIVE_ERROR_KINDS:
                    raise
                if self.raise_if_outage(error):
                    failure_count, outage_count = 1, outage_count + 1
                else:
                    failure_count += 1
                if outage_count > MAX_OUTAGES_PER_READ:
                    raise StorageError(f"{error}, and the storage keeps failing") from None
                if failure_count == 2:
                    raise as_object_error(error) from None


def as_object_error(error: ReadError) -> ObjectError:
    return error if isinstance(error, ObjectError) else to_object_error(error)


def _probe(locations: Sequence[Location]) -> Iterator[tuple[Location, ReadError | None]]:
    """Yield each location with its error. All but the first are requested concurrently."""

    def read_first_byte(location: Location) -> tuple[Location, ReadError | None]:
        try:
            location.with_short_retries().read(0, 1)
        except (ObjectError, StorageError) as error:
            return location, error
        return location, None

    yield from map(read_first_byte, locations[:1])
    yield from prefetch_map(read_first_byte, locations[1:], depth=CANARY_COUNT)


def _is_rejection(error: ReadError) -> bool:
    """Whether the storage rejects the request itself, as it does for invalid credentials."""
    return isinstance(error, PermanentStorageError) and not isinstance(error, BucketNotFoundError)


def _wait_for_recovery(failures: list[tuple[Location | None, ReadError]]) -> Location | None:
    """Retry the first location whose error may be temporary, for the full retry timeout.

    Returns that location once it is readable, or None if every error concerns only its object.
    Raises `StorageError` if the outage lasts, or if the storage rejects the requests.
    """
    for location, error in failures:
        if location and not isinstance(error, ObjectError | PermanentStorageError):
            try:
                location.read(0, 1)
            except ObjectError:
                continue
            return location
    if rejection := next((error for _, error in failures if _is_rejection(error)), None):
        raise rejection
    return None

"""Errors whose message is written for the user."""

from typing import Any


class EdgeBoxesError(Exception):
    """The command line prints the message as one line and exits with `exit_status`."""

    exit_status = 1


class UsageError(EdgeBoxesError, ValueError):
    """An argument or an input file is invalid, so a retry cannot succeed."""

    exit_status = 2


class ItemError(EdgeBoxesError):
    """One item's error. In a job it becomes a failed row, with `kind` as its `error_kind`."""

    exit_status = 2

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind

    def __str__(self) -> str:
        return str(self.args[1])


class ImageError(ItemError, ValueError):
    """One image cannot be decoded or used."""


class UnfinishedError(EdgeBoxesError):
    """The run that writes the output is in progress, or was interrupted."""


class DamagedError(EdgeBoxesError):
    """A file of an output is missing or corrupt."""


class NewerFormatError(UsageError):
    """A later release wrote the output, in a format version that this one cannot read."""


class UnknownKeyError(UsageError, KeyError):
    """No image has this key or id."""

    __str__ = Exception.__str__  # KeyError's would quote the message.


class AmbiguousKeyError(UsageError):
    """Several images have this key or id."""


class FailedImageError(UsageError):
    """The image has a failed row, and therefore no proposals."""


class ReplacedError(EdgeBoxesError):
    """The output was overwritten from another source or with other settings while it was open."""


class TooManyFailedError(EdgeBoxesError):
    """The run finished, but more than `max_failed` of the images failed. See its `summary`."""

    exit_status = 3
    summary: Any = None

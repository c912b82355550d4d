"""Formatting of counts, sizes, durations and users' text for messages."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    """A function's result, which prints as its command's text."""

    lines: list[str] = field(repr=False)

    def __str__(self) -> str:
        return "\n".join(self.lines)


def format_count(count: int, noun: str) -> str:
    """The count with its noun.

    >>> format_count(1, "image"), format_count(2000, "box"), format_count(2, "retry")
    ('1 image', '2,000 boxes', '2 retries')
    """
    if count != 1:
        noun = re.sub("ry$", "rie", re.sub("(x|ch)$", r"\1e", noun)) + "s"
    return f"{count:,} {noun}"


def format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def format_bytes(count: float) -> str:
    for unit in ("kB", "MB", "GB", "TB"):
        count /= 1000
        if count < 1000 or unit == "TB":
            break
    return f"{count:,.1f} {unit}"


def format_kind_counts(counts: Mapping[str, int]) -> str:
    ranked = sorted(counts.items(), key=lambda item: (-item[1], item[0]))
    return ", ".join(f"{count:,} {escape_control_characters(kind)}" for kind, count in ranked)


def escape_control_characters(text: str) -> str:
    """`text` on one line, and without terminal control characters."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)

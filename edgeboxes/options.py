"""Options, each declared once for Python and the command line, with its default, check and help."""

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any

from edgeboxes.errors import UsageError

# Takes a value and its keyword. Returns the parsed value, or raises `UsageError`.
Check = Callable[[Any, str], Any]

EXIF_MODES = ("apply", "ignore")
SOURCE_KINDS = ("folder", "list", "coco", "voc", "tar", "parquet")
_MAX_INTEGER = 2**31 - 1
# The arguments of `cv2.ximgproc.createEdgeBoxes` that have another name here, in lower case.
_OPENCV_NAMES = {
    "clusterminmag": "min_group_magnitude",
    "edgemergethr": "max_turn",
    "edgeminmag": "min_edge_magnitude",
    "maxaspectratio": "max_aspect",
    "maxboxes": "max_boxes",
    "minboxarea": "min_area",
    "minscore": "min_score",
}


def make_option(
    default: object, check: Check, metavar: Any, help: str, **argparse_arguments: Any
) -> Any:
    """Declare a field of `Options`."""
    arguments = {"metavar": metavar, "help": help, **argparse_arguments}
    return field(default=default, metadata={"check": check, "arguments": arguments})


def make_switch(help: str) -> Any:
    arguments = {"action": "store_true", "help": help}
    return field(default=False, metadata={"check": parse_boolean, "arguments": arguments})


@dataclass(frozen=True)
class Options:
    """Each field from `make_option` or `make_switch` is a Python keyword and a CLI option."""

    def __post_init__(self) -> None:
        for spec in fields(self):
            value = getattr(self, spec.name)
            if spec.metadata and value is not spec.default:
                object.__setattr__(self, spec.name, spec.metadata["check"](value, spec.name))

    @classmethod
    def get_keywords(cls, prefix: str = "") -> list[str]:
        return [prefix + spec.name for spec in fields(cls) if spec.metadata]

    @classmethod
    def select_keywords(cls, keywords: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """Return this class's `keywords` whose value is not None, without their `prefix`."""
        names = (name for name in cls.get_keywords(prefix) if keywords.get(name) is not None)
        return {name.removeprefix(prefix): keywords[name] for name in names}


def to_flag(keyword: str) -> str:
    """Return the command-line spelling of a keyword."""
    return "--" + keyword.replace("_", "-")


def check_known_keywords(
    given: Iterable[str], known: Collection[str], noun: str = "option"
) -> None:
    for keyword in given:
        if keyword not in known:
            nearest = suggest_keyword(keyword, known)
            raise UsageError(f"unknown {noun} {keyword!r}: did you mean {nearest!r}?")


def suggest_keyword(name: str, known: Collection[str]) -> str:
    translated = _OPENCV_NAMES.get(name.lower().replace("_", ""), name)
    return difflib.get_close_matches(translated, known, n=1, cutoff=0)[0]


def parse_integer(value: Any, keyword: str, minimum: int = 1, maximum: int = _MAX_INTEGER) -> int:
    """Parse an integer that is given as a number or as a string."""
    number = int(value) if isinstance(value, str) and value.isdecimal() else value
    if (
        isinstance(number, Integral)
        and type(number) is not bool
        and minimum <= int(number) <= maximum
    ):
        return int(number)
    raise UsageError(
        f"{to_flag(keyword)} must be a whole number from {minimum} to {maximum}: {value!r}"
    )


def parse_boolean(value: object, keyword: str) -> bool:
    # A scheduler's template gives the string "False", which would otherwise count as true.
    if value not in (True, False):
        raise UsageError(f"{keyword} must be True or False: {value!r}")
    return bool(value)


def parse_text(value: object, keyword: str) -> str:
    return str(value)


def parse_fraction(value: object, keyword: str) -> float:
    string = str(value)
    try:
        fraction = float(string[:-1]) / 100 if string.endswith("%") else float(string)
    except ValueError:
        fraction = -1
    if not 0 <= fraction <= 1:
        raise UsageError(f"{to_flag(keyword)} must be from 0% to 100%, or from 0 to 1: {value!r}")
    return fraction


def _parse_partition(value: object, keyword: str) -> str | None:
    """Normalize `"I/N"` or `(I, N)` to `"I/N"`. The only partition of 1 is the complete source."""
    parts = value if isinstance(value, tuple | list) else str(value).split("/")
    numbers = [int(part) if str(part).strip().isdecimal() else -1 for part in parts]
    if len(numbers) != 2 or not 0 <= numbers[0] < numbers[1] <= _MAX_INTEGER:
        raise UsageError(f"{to_flag(keyword)} must be I/N with 0 <= I < N, such as 0/4: {value!r}")
    return "{}/{}".format(*numbers) if numbers[1] > 1 else None


def _make_choice(default: str | None, choices: tuple[str, ...], help: str) -> Any:
    def check(value: object, keyword: str) -> object:
        if value not in choices:
            raise UsageError(f"{to_flag(keyword)} must be one of {', '.join(choices)}: {value!r}")
        return value

    return make_option(default, check, f"{{{','.join(choices)}}}", help)


def _parse_path(value: Any, keyword: str) -> Any:
    return value  # It is validated when it is opened.


def _parse_header_row_count(value: object, keyword: str) -> int:
    return parse_integer(value, keyword, minimum=0, maximum=1000)


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    dry_run: bool = make_switch("estimate the image count, time, size and requests; write nothing")
    limit: int | None = make_option(
        None, parse_integer, "N", "compute only the first N images; drop none"
    )
    partition: str | None = make_option(
        None, _parse_partition, "I/N", "process only partition I of N, with I from 0"
    )
    retry_failed: bool = make_switch("retry all failed images")
    assume_unchanged: bool = make_switch("do not check existing images for changes")
    prune: bool = make_switch("delete retained rows, and allow dropping more than 10% of the rows")
    overwrite: bool = make_switch("replace an output that has another source or other settings")
    max_failed: float = make_option(
        0.01,
        parse_fraction,
        "FRACTION",
        "exit with status 3 if more of all, or of the new and changed, images fail: 5% or 0.05",
    )
    image_timeout: int = make_option(300, parse_integer, "SECONDS", "time limit per image")
    exif: str = _make_choice(
        "apply", EXIF_MODES, "give boxes in the upright frame, or the stored one"
    )
    shard_size: int | None = make_option(
        None, parse_integer, "N", "images per task and per merged shard (default: up to 4096)"
    )
    workers: int | None = make_option(
        None, parse_integer, "N", "local processes (default: all cores)"
    )
    address: str | None = make_option(
        None,
        parse_text,
        "RAY_ADDRESS",
        "auto or a cluster's HOST:PORT (default: $RAY_ADDRESS, or local)",
    )


@dataclass(frozen=True, kw_only=True)
class SourceOptions(Options):
    source_kind: str | None = _make_choice(
        None, SOURCE_KINDS, "overrides detection of the source's kind"
    )
    image_root: str | None = make_option(
        None, _parse_path, "DIRECTORY", "base of the paths in a list or a COCO file"
    )
    split: str | None = make_option(None, parse_text, "NAME", "read this split of a VOC directory")
    column: str | None = make_option(
        None, parse_text, "NAME", "column of a list's paths, or of Parquet's images"
    )
    encoding: str | None = make_option(
        None, parse_text, "NAME", "text encoding of a list (default: UTF-8 or UTF-16)"
    )
    header: int | None = make_option(
        None, _parse_header_row_count, "N", "number of header rows in a list"
    )

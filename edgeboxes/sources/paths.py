"""Which files are skipped, and which location a listed path refers to."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import TypeVar
from unicodedata import normalize

from edgeboxes.annotations.names import IMAGE_SUFFIXES, get_suffix, is_url, split_query
from edgeboxes.errors import UsageError
from edgeboxes.fs import Location, ObjectError, StorageError, StorageOptions, parse_location
from edgeboxes.sources.canaries import as_object_error
from edgeboxes.sources.entries import MISSING
from edgeboxes.utils.formatting import format_kind_counts

T = TypeVar("T")

PAGE_SIZE = 8192

# Created by macOS, Synology, Windows and fsck.
_SYSTEM_FILE_PATTERN = re.compile(
    r"(?:^|/)(?:\._|(?:__MACOSX|@eaDir|\$RECYCLE\.BIN|lost\+found)(?:/|$))"
)
_IGNORED_SUBSTRINGS = ("/.", "__MACOSX", "@eaDir", "$RECYCLE.BIN", "lost+found")
# README, LICENSE, Spark's _SUCCESS and the like. Other names without an extension may be images.
_TEXT_FILE_PATTERN = re.compile(r"[A-Z_-]+|(?i:readme|licen[cs]e|makefile|dockerfile)")
_DRIVE_PATTERN = re.compile(r"^[A-Za-z]:(?=/)")


def iter_pages(items: Iterable[T]) -> Iterator[list[T]]:
    items = iter(items)
    return iter(lambda: list(islice(items, PAGE_SIZE)), [])


def classify_ignored_file(name: str) -> str | None:
    """Return the skip reason of a system file, a hidden file or a directory marker, else None."""
    if ("_" in name or "@" in name or "$" in name or "+" in name) and (
        _SYSTEM_FILE_PATTERN.search(name)
    ):
        return "system debris"
    if name.startswith(".") or "/." in name:
        return "hidden"
    return "folder marker" if name.endswith(("/", "_$folder$")) else None


def get_skip_reason(name: str, size: int, suffixes: frozenset[str] | None) -> str | None:
    """Return why a file is skipped, or None if it has one of `suffixes`. None accepts any."""
    if reason := classify_ignored_file(name):
        return reason
    if suffixes is None or (suffix := get_suffix(name)) in suffixes:
        return None
    if suffix:
        return escape_invalid_utf8(suffix)
    may_be_image = suffixes is IMAGE_SUFFIXES and size > 0
    if may_be_image and not _TEXT_FILE_PATTERN.fullmatch(name.rpartition("/")[2]):
        return None
    return "no extension"


def has_no_skipped_file(names: list[str], suffixes: frozenset[str]) -> bool:
    """A sufficient test that no name has a skip reason, at a tenth of the cost of asking each."""
    text = "/" + "\0/".join(names) + "\0"
    if any(substring in text for substring in _IGNORED_SUBSTRINGS):
        return False
    # In most datasets every file of a page has the same extension.
    suffix = get_suffix(names[0])
    return suffix in suffixes and text.count(names[0][-len(suffix) :] + "\0") == len(names)


def make_empty_source_error(uri: str, skipped: Counter[str], noun: str = "images") -> UsageError:
    """Return the error for a source with nothing to read, which lists what was skipped."""
    counts = format_kind_counts(dict(skipped.most_common(10)))
    more = ", and other kinds" if len(skipped) > 10 else ""
    details = f". Skipped: {counts}{more}" if counts else ""
    return UsageError(f"{uri} contains no {noun}{details}")


def escape_invalid_utf8(name: str) -> str:
    """Write the bytes of `name` that are not UTF-8 as `\\xNN`, since keys are text."""
    if name.isascii():
        return name
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def get_version(location: Location) -> str:
    """Return the storage version, `MISSING`, or the kind of error that prevents reading it."""
    try:
        return location.stat().version
    except (ObjectError, StorageError) as error:
        kind = as_object_error(error).kind
        return MISSING if kind == "missing" else kind


def is_web(location: Location) -> bool:
    return location.uri.startswith(("http://", "https://"))


@dataclass(frozen=True)
class PathResolver:
    """Resolves the normalized paths and URLs of a list, a COCO file or a Parquet column."""

    root: Location
    storage_options: StorageOptions
    # Whether the user gave the root, which then applies to absolute paths too.
    is_explicit: bool = False

    def split_query(self, name: str) -> tuple[str, str]:
        """Like `names.split_query`, but a file that exists keeps a `?` in its name."""
        public, query = split_query(name, self._is_web_root)
        if public != name and not self._is_web_root and not is_url(name):
            location = self._join(name).with_short_retries()
            return (name, "") if get_version(location)[:1].isdigit() else (public, query)
        return public, query

    def resolve(self, name: str) -> Location:
        """Return the location of `name`. Raises `ObjectError` for a URL that cannot be opened."""
        if name.startswith("//") and self._is_web_root:
            name = f"{self.root.uri.partition(':')[0]}:{name}"
        if is_url(name):
            try:
                return parse_location(name, self.storage_options)
            except ValueError as error:
                cause = error if isinstance(error, UsageError) else "it is malformed"
                public, _ = split_query(name)
                raise ObjectError("unavailable", f"cannot read {public}: {cause}") from None
        if not self._is_web_root and ("?" in name or "@" in name):
            name, _ = self.split_query(name)
        location = self._join(name)
        is_plain = name.isascii() and name == name.strip()
        if is_plain or not location.is_local or get_version(location) != MISSING:
            return location
        # macOS writes an accented letter as two characters, and other systems as one. Text that
        # passed through a web page or a spreadsheet gains no-break and surrounding spaces.
        spellings = (name, name.replace("\xa0", " ").strip())
        others = (self._join(normalize(form, s)) for s in spellings for form in ("NFC", "NFD"))
        return next((other for other in others if get_version(other) != MISSING), location)

    def exists(self, name: str) -> bool:
        try:
            return self.resolve(name).with_short_retries().exists()
        except (ObjectError, StorageError):  # S3 may deny or reject a name that it does not have.
            return False

    def get_local_version(self, name: str) -> str | None:
        """Return a local file's version, or None where that would cost a request."""
        if is_url(name):
            is_local = name[:5].lower() == "file:"
        else:
            is_local = self.root.is_local or name.startswith(("/", "~/"))
        if is_local and (location := self.resolve(name)).is_local:
            return get_version(location)
        return None

    def _join(self, name: str) -> Location:
        root = self.root
        if self.is_explicit and (name.startswith(("/", "~/")) or _DRIVE_PATTERN.match(name)):
            path = _DRIVE_PATTERN.sub("", os.path.expanduser(name))  # noqa: PTH111
            prefix = next((p for p in self._root_prefixes if path.startswith(p)), "")
            name = path.removeprefix(prefix).lstrip("/")
        elif name.startswith("/") and "?" in name and self._is_web_root:
            return parse_location(self._web_origin + name, self.storage_options)
        elif name.startswith(("/", "~/")):
            return parse_location(name)
        while name.startswith("../"):  # Object stores have no `..`.
            root, name = root.parent, name[3:]
        return root / name

    @cached_property
    def _is_web_root(self) -> bool:
        return is_web(self.root)

    @property
    def _web_origin(self) -> str:
        return "/".join(self.root.uri.split("/")[:3])

    @cached_property
    def _root_prefixes(self) -> list[str]:
        """The prefixes of absolute paths that already point below the root."""
        if self.root.is_local:
            paths = [self.root.path, os.path.realpath(self.root.path)]
        else:
            paths = [self.root.uri.removeprefix(self._web_origin)] if self._is_web_root else []
        return [path.rstrip("/") + "/" for path in paths]

"""The files that a location selects: those in a directory, those matching a glob, or one file."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

import bracex

from edgeboxes.errors import UsageError
from edgeboxes.fs import FileInfo, Location, ObjectError
from edgeboxes.fs.location import DUPLICATE_DIRECTORY
from edgeboxes.sources.paths import classify_ignored_file, get_skip_reason, has_no_skipped_file

_WILDCARD_PATTERN = re.compile(r"[*?]|\[.+\]")
_GLOB_PATTERN = re.compile(_WILDCARD_PATTERN.pattern + r"|\{.*(,|\.\.).*\}")
MAX_BRACE_EXPANSIONS = 1_000_000


@dataclass(frozen=True)
class FileSelection:
    root: Location  # Names are relative to it.
    pattern: str | None = None
    single_file: FileInfo | None = None
    excluded_directory: str | None = None  # Relative to the root.

    @classmethod
    def from_location(cls, location: Location, exclude: Location | None = None) -> "FileSelection":
        """A name that exists is taken literally, even if it contains wildcards."""
        if file := _stat_file(location):
            return cls(location.parent, single_file=file)
        root = location
        parts: list[str] = []
        while _GLOB_PATTERN.search(root.path) and next(root.list_children(), None) is None:
            parts.insert(0, root.name)
            root = root.parent
        excluded = exclude.get_relative_name(root) if exclude else None
        return cls(root, "/".join(parts) or None, excluded_directory=excluded or None)

    @property
    def uri(self) -> str:
        name = self.single_file.name if self.single_file else self.pattern
        return (self.root / name if name else self.root).uri

    @property
    def has_exact_names(self) -> bool:
        """Whether every selected file must exist, which only a complete listing can verify."""
        return bool(self.single_file or self._exact_names)

    def iter_files(
        self, suffixes: frozenset[str], skipped: Counter[str]
    ) -> Iterator[list[FileInfo]]:
        """Yield pages of the files that have one of `suffixes`, and count the rest in `skipped`."""
        pages = (self.filter_suffixes(page, suffixes, skipped) for page in self.iter_listing())
        return filter(None, pages)

    def iter_listing(self) -> Iterator[list[FileInfo]]:
        """Yield pages of everything that the pattern selects."""
        if self.single_file:
            yield [self.single_file]
            return
        unmatched = set(self._exact_names)
        for page in map(self.filter_pattern, self.root.list_pages(self._match_directory)):
            if unmatched:
                unmatched.difference_update(file.name for file in page)
            yield page
        if unmatched:
            raise UsageError(
                f"{self.root / min(unmatched)} does not exist, but {self.uri} names it"
            )

    def filter_pattern(self, page: list[FileInfo]) -> list[FileInfo]:
        if self.excluded_directory:
            page = [
                file for file in page if not file.name.startswith(self.excluded_directory + "/")
            ]
        if self._exact_names:
            return [file for file in page if file.name in self._exact_names]
        if self.pattern:
            return [file for file in page if self._regex.match(_lowercase_suffix(file.name))]
        return page

    def filter_suffixes(
        self, page: list[FileInfo], suffixes: frozenset[str], skipped: Counter[str]
    ) -> list[FileInfo]:
        if self.single_file or not page or has_no_skipped_file([f.name for f in page], suffixes):
            return page
        # A pattern that ends in an extension selects it, whether or not it is a known one.
        required = None if re.search(r"\.\w+$", self.pattern or "") else suffixes
        files = []
        for file in page:
            if file.version == DUPLICATE_DIRECTORY:
                skipped["link to a listed folder"] += 1
            elif reason := get_skip_reason(file.name, file.size, required):
                skipped[reason] += 1
            else:
                files.append(file)
        return files

    def _match_directory(self, directory: str) -> Hashable:
        """Return what the pattern requires of names below `directory`: false if none can match."""
        if directory == self.excluded_directory or classify_ignored_file(directory):
            return False
        if not self.pattern:
            return True
        if self._exact_names:
            return directory.count("/") < self.pattern.count("/") and directory
        globs = self._globs
        for name in filter(None, directory.split("/")):
            globs = frozenset(rest for glob in globs for rest in _consume_directory(glob, name))
        return globs

    @cached_property
    def _exact_names(self) -> frozenset[str]:
        """The names of a pattern that has braces and no wildcards."""
        if not self.pattern or _WILDCARD_PATTERN.search(self.pattern):
            return frozenset()
        return self._globs

    @cached_property
    def _globs(self) -> frozenset[str]:
        """The pattern with `{a,b}` and `{000..127}` expanded."""
        try:
            limit = MAX_BRACE_EXPANSIONS
            return frozenset(bracex.expand(self.pattern or "", keep_escapes=True, limit=limit))
        except bracex.ExpansionLimitException:
            raise UsageError(f"{self.pattern} expands to more than {limit:,} names") from None

    @cached_property
    def _regex(self) -> re.Pattern[str]:
        from fsspec.utils import glob_translate

        try:
            return re.compile("|".join(glob_translate(_lowercase_suffix(g)) for g in self._globs))
        except ValueError as error:
            raise UsageError(f"{self.uri}: {error}") from None


def _consume_directory(glob: str, directory: str) -> Iterator[str]:
    """Yield the globs that a name inside `directory` may match for its path to match `glob`."""
    first, _, rest = glob.partition("/")
    if "**" in first:
        yield glob
        yield from _consume_directory(rest, directory)
    elif rest and fnmatchcase(directory, first):
        yield rest


def _stat_file(location: Location) -> FileInfo | None:
    try:
        return location.stat()
    except ObjectError:  # With permission for a prefix only, S3 denies what it would not find.
        return None


def _lowercase_suffix(name: str) -> str:
    """Lowercase the extension, so that `*.jpg` matches a camera's `.JPG`."""
    return re.sub(r"\.\w+$", lambda suffix: suffix[0].lower(), name)

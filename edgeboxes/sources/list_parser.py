"""A list's layout: its delimiter, which rows are images, and which cell of each is the path.

The text alone often allows several layouts: `1 a.jpg` is one name, or an id and a name. They are
ranked by their appearance, and the files that exist decide between them.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, islice, takewhile
from typing import NamedTuple

from edgeboxes.annotations.names import get_suffix, has_image_suffix, is_url, redact_name
from edgeboxes.errors import UsageError
from edgeboxes.fs import Location
from edgeboxes.sources.canaries import sample_evenly
from edgeboxes.sources.entries import PARQUET_SUFFIXES
from edgeboxes.sources.list_tables import (
    DELIMITERS,
    Row,
    count_columns,
    is_image_cell,
    is_url_cell,
    read_lines,
    read_parquet_rows,
    split_rows,
)
from edgeboxes.utils.prefetch import prefetch_map

SAMPLE_ROWS = 200
_MAX_PROBED_COLUMNS = 8
# Food-101, ImageNet and Oxford Pets list their images without an extension.
_OMITTED_SUFFIXES = (".jpg", ".JPEG", ".png", ".jpeg", ".JPG", ".tif", ".webp")
# Headings are compared without case, spaces or punctuation.
_PATH_HEADING = re.compile(
    r"(image|img|file|full|relative|s3|object)?(file)?(path|uri|url)s?"
    r"|(image|img)?(file|filename)s?|(image|img)(name)?s?|name|fullname|key|objectkey"
)
_VERSION_HEADINGS = ("version", "etag", "md5", "sha256", "lastmodified", "mtime")
_ID_HEADING = "imageid"
# Also matches Markdown's fences, and a spreadsheet's last row.
_COMMENT_PATTERN = re.compile(r"#|```|sep=|(?i:(grand )?totals?(:.*)?$)")
# WIDER FACE follows each path with lines of box coordinates.
_NUMBERS_PATTERN = re.compile(r"[-\d. ]+")

Exists = Callable[[str], bool]


class ListedImage(NamedTuple):
    path: str
    version: str
    image_id: str | None


@dataclass(frozen=True)
class ListOptions:
    file: Location
    column: str | None = None
    encoding: str | None = None
    header_row_count: int | None = None  # The rows above the first path.

    @property
    def is_parquet(self) -> bool:
        return get_suffix(self.file.name) in PARQUET_SUFFIXES

    def is_path_heading(self, cell: str) -> bool:
        if self.column and not self.column.isdigit():
            return _normalize_heading(cell) == _normalize_heading(self.column)
        return bool(_PATH_HEADING.fullmatch(_normalize_heading(cell)))

    def is_header(self, row: Row) -> bool:
        has_id = any(_normalize_heading(cell) in ("id", _ID_HEADING) for cell in row)
        return (has_id or any(map(self.is_path_heading, row))) and not any(map(is_image_cell, row))


@dataclass(frozen=True)
class ListLayout:
    options: ListOptions
    delimiter: str
    column_count: int | None
    top_rows: list[Row]  # Titles and the header.
    path_column: int
    has_suffixes: bool = False  # Whether most paths end in an image extension.
    omitted_suffix: str = ""

    @property
    def header(self) -> Row:
        """The last top row with a known heading, or else the last that is not empty."""
        rows = self.top_rows[::-1]
        return next(chain(filter(self.options.is_header, rows), filter(any, rows)), [])

    def complete_path(self, path: str) -> str:
        if not self.omitted_suffix or has_image_suffix(path) or is_url(path):
            return path
        return path + self.omitted_suffix

    def iter_images(self, exists: Exists, skipped: Counter[str]) -> Iterator[ListedImage]:
        """Yield the listed images. A row whose path `exists` is never skipped."""
        header, file = self.header, self.options.file
        if title_count := sum(map(any, self.top_rows)) - self.options.is_header(header):
            skipped["title line"] += title_count
        headings = [_normalize_heading(cell) for cell in header]
        version_columns = [i for i, heading in enumerate(headings) if heading in _VERSION_HEADINGS]
        id_columns = [i for i, heading in enumerate(headings) if heading == _ID_HEADING][:1]

        def names_file(row: Row) -> bool:
            cell = _get_cell(row, self.path_column).strip()
            return bool(cell) and exists(self.complete_path(cell))

        if self.options.is_parquet:
            columns = {header[i] for i in (self.path_column, *version_columns, *id_columns)}
            rows = read_parquet_rows(file, sorted(columns))
        else:
            lines = read_lines(file, self.options.encoding)
            rows = split_rows(lines, self.delimiter, self.column_count, names_file)

        for row in islice(rows, len(self.top_rows), None):
            cell = _get_cell(row, self.path_column)
            path = self.complete_path(cell)
            if not cell:
                skipped.update(["row without a path"] if any(row) else [])
            elif _COMMENT_PATTERN.match(cell) and not is_image_cell(cell) and not exists(path):
                skipped["comment"] += 1
            elif self.has_suffixes and _NUMBERS_PATTERN.fullmatch(cell) and not exists(path):
                skipped["row without a path"] += 1
            elif row != header or exists(path):  # Concatenated files repeat their header.
                version = " ".join([_get_cell(row, i) for i in version_columns]).strip()
                image_id = _parse_id(_get_cell(row, id_columns[0])) if id_columns else None
                yield ListedImage(path, version, image_id)


class _Candidate(NamedTuple):
    layout: ListLayout
    paths: list[str]  # Those of the sampled rows.


def detect_layout(options: ListOptions, exists: Exists) -> ListLayout:
    """Return the layout of a list from its first rows, or raise if that is ambiguous."""
    exists = cache(exists)
    tables = _rank_tables(options)
    groups = [_find_path_columns(layout, rows, exists) for layout, rows in tables]
    if not any(groups):
        layout, rows = tables[0]
        names = _format_columns(layout, list(range(max(map(len, [[""], *rows])))))
        raise UsageError(
            f"{options.file} has no column {options.column!r}, only {', '.join(names)}"
        )
    (layout, paths), *others = _select_by_existence([group for group in groups if group], exists)
    if others:
        names = _format_columns(
            layout, [layout.path_column, *(c.layout.path_column for c in others)]
        )
        raise UsageError(
            f"{options.file} may have paths in column {' or '.join(names)}: choose with --column"
        )
    layout = replace(layout, has_suffixes=2 * sum(map(has_image_suffix, paths)) > len(paths))
    if options.header_row_count is None and not options.is_parquet:
        layout = replace(layout, top_rows=layout.top_rows[: _find_first_path(layout, exists)])
    return layout


def _rank_tables(options: ListOptions) -> list[tuple[ListLayout, list[Row]]]:
    """Return the first rows under each plausible delimiter, the most plausible first."""
    sample_size = SAMPLE_ROWS + (options.header_row_count or 0)
    if options.is_parquet:
        rows = list(islice(read_parquet_rows(options.file), sample_size))
        if not rows[0]:
            raise UsageError(f"{options.file} has no column of paths or image bytes")
        return [(ListLayout(options, "", None, rows[:1], 0), rows)]

    lines = list(islice(read_lines(options.file, options.encoding), sample_size))
    is_csv = bool(re.search(r"\.[ct]sv(\.|$)", options.file.name, re.IGNORECASE))
    scored = []
    for delimiter in DELIMITERS:
        column_count = count_columns(lines, delimiter)
        rows = list(split_rows(lines, delimiter, column_count))
        image_rows = [row for row in rows if any(map(is_image_cell, row))]
        widths = set(map(len, image_rows or filter(any, rows)))
        # A title such as `My image list` has a path heading among its words.
        headers = [row for row in rows if len(delimiter) == 1 or widths == {len(row)}]
        has_header = delimiter != "id" and any(len(r) > 1 and options.is_header(r) for r in headers)
        # `1,a.jpg` is two cells in a CSV file, and in a text file more likely one name.
        is_divided = (
            len(delimiter) == 1 and (is_csv or delimiter == "\t") and min(widths or [0]) > 1
        )
        layout = ListLayout(options, delimiter, column_count, _find_top_rows(options, rows), 0)
        scored.append(((len(image_rows), has_header, is_divided), layout, rows))
    scored.sort(key=lambda item: item[0], reverse=True)
    max_image_count = scored[0][0][0]
    return [(layout, rows) for score, layout, rows in scored if 2 * score[0] >= max_image_count]


def _find_top_rows(options: ListOptions, rows: list[Row]) -> list[Row]:
    """Return the possible titles and header: rows down to a known heading, or above an image."""
    if options.header_row_count is not None:
        return rows[: options.header_row_count]
    top_rows = list(takewhile(lambda row: not any(map(is_image_cell, row)), rows))
    if header_indexes := [index for index, row in enumerate(top_rows) if options.is_header(row)]:
        return top_rows[: header_indexes[-1] + 1]
    return top_rows if len(top_rows) < len(rows) else []


def _find_path_columns(layout: ListLayout, rows: list[Row], exists: Exists) -> list[_Candidate]:
    """Return a candidate for each column that may contain the paths."""
    options, header, body = layout.options, layout.header, rows[len(layout.top_rows) :]
    columns = range(max(map(len, [[""], header, *body])))
    named = [index for index, cell in enumerate(header) if options.is_path_heading(cell)]

    def select_columns(is_match: Callable[[str], bool]) -> list[int]:
        counts = [sum(is_match(_get_cell(row, index)) for row in body) for index in columns]
        return [index for index in columns if 2 * counts[index] > max(counts)]

    if options.column and options.column.isdigit():
        choices = [index for index in columns if index + 1 == int(options.column)]
    elif options.column:
        choices = named
    else:
        # A column of image URLs takes precedence over one of landing pages.
        likely = select_columns(is_image_cell)
        likely = [i for i in select_columns(has_image_suffix) if i in likely] or likely
        # Under a heading such as `path`, a file that exists needs no image extension.
        first_row = next(filter(any, body), [])
        unlikely = [index for index in named if index not in likely and _get_cell(first_row, index)]
        likely += [index for index in unlikely if likely and exists(first_row[index])]
        choices = [index for index in named if index in likely] or likely or named or list(columns)

    def get_paths(column: int) -> list[str]:
        cells = (_get_cell(row, column) for row in body)
        paths = [c for c in cells if c and (is_image_cell(c) or not _COMMENT_PATTERN.match(c))]
        return [path for path in paths if not _NUMBERS_PATTERN.fullmatch(path)] or paths

    return [_Candidate(replace(layout, path_column=i), get_paths(i)) for i in choices]


def _select_by_existence(groups: list[list[_Candidate]], exists: Exists) -> list[_Candidate]:
    """Return the candidates of the one delimiter under which most sampled paths exist."""
    first = groups[0][0]
    is_unanimous = all(candidate.paths == first.paths for group in groups for candidate in group)
    if is_unanimous and any(map(is_image_cell, first.paths)):
        return groups[0]

    def score_candidate(candidate: _Candidate) -> float:
        paths = list(map(candidate.layout.complete_path, sample_evenly(candidate.paths)))
        return sum(prefetch_map(exists, paths, depth=len(paths))) / len(paths) if paths else 0

    for suffix in ("", *_OMITTED_SUFFIXES):
        best_score, best = 0.0, []
        for group in groups:
            candidates = [
                candidate._replace(layout=replace(candidate.layout, omitted_suffix=suffix))
                for candidate in group[:_MAX_PROBED_COLUMNS]
            ]
            scores = list(map(score_candidate, candidates))
            if max(scores) > best_score:
                best_score = max(scores)
                best = [c for c, score in zip(candidates, scores, strict=True) if score]
            # Dead URLs are common, and no other delimiter revives them.
            if best_score == 1 or (best and all(map(is_url_cell, best[0].paths))):
                break
        if best:
            return best
    return groups[0]


def _find_first_path(layout: ListLayout, exists: Exists) -> int:
    """Return the index of the first top row that names a file, or else of the row below them."""
    cells = [_get_cell(row, layout.path_column) for row in layout.top_rows]
    existing = (i for i, cell in enumerate(cells) if cell and exists(layout.complete_path(cell)))
    start = next(existing, len(cells))
    words = [
        index
        for index, cell in enumerate(cells[:start])
        if len(cell.split()) == 1
        and not _COMMENT_PATTERN.match(cell)
        # CelebA starts with its image count, and pandas names a column 0.
        and not (cell.isdigit() and layout.has_suffixes)
    ]
    # A single word with no digit, dot or slash is taken for a heading in another language.
    is_ambiguous = len(words) > 1 or any(re.search(r"[\d./\\]", cells[index]) for index in words)
    if is_ambiguous and not any(map(layout.options.is_header, layout.top_rows[:start])):
        raise UsageError(
            f"{redact_name(cells[words[0]])!r} in row {words[0] + 1} of {layout.options.file} may "
            f"be a title or a missing image: pass --header {start} if the paths start in row "
            f"{start + 1}, or --header {words[0]} if they start there"
        )
    return start


def _format_columns(layout: ListLayout, columns: list[int]) -> list[str]:
    return [redact_name(_get_cell(layout.header, index)) or str(index + 1) for index in columns]


def _get_cell(row: Row, index: int) -> str:
    return row[index] if index < len(row) else ""


def _parse_id(cell: str) -> str | None:
    """pandas writes 12 as 12.0 in a column that has a gap."""
    return re.sub(r"^(\d+)\.0+$", r"\1", cell) or None


def _normalize_heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell).lower()

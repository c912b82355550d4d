"""A text, CSV or Parquet list as rows of text cells.

The `csv` module is not used. Its sniffer splits the name `a, b.jpg`, and its reader takes a stray
quotation mark in a caption for the start of a cell that contains the following rows.
"""

import io
import json
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat

import pyarrow as pa
import pyarrow.parquet as pq

from edgeboxes.annotations.names import has_image_suffix
from edgeboxes.errors import UsageError
from edgeboxes.fs import Location
from edgeboxes.sources.compression import DECOMPRESSION_ERRORS, SIGNATURE_BYTES, detect_decompressor

Row = list[str]

READ_BUFFER_BYTES = 8 << 20
MAX_LINES_PER_ROW = 1000
_BLANKS = " \t\n\xa0\ufeff\x1a"
# Some exports end a cell with one NUL. Any other NUL may be what remains of zeroed rows.
_CELL_TERMINATOR_PATTERN = re.compile(r'\0(?="?([\t,;|]|$))')
_URL_PATTERN = re.compile(r"[A-Za-z][\w+.-]+:(//|\\/\\/)\S+")
# Like `train/0001` or `img_001`, and unlike a word or a number.
_BARE_PATH_PATTERN = re.compile(r"\S*(\w[/\\]\w|_\d|\d_)\S*")


def is_url_cell(cell: str) -> bool:
    return bool(_URL_PATTERN.fullmatch(cell))


def is_image_cell(cell: str) -> bool:
    """`#3.jpg` and any URL name an image, and `# made from a.jpg` does not."""
    return is_url_cell(cell) or (has_image_suffix(cell) and not cell.startswith("# "))


def read_lines(file: Location, encoding: str | None) -> Iterator[str]:
    try:
        stream = file.open(buffer=READ_BUFFER_BYTES)
        if decompress := detect_decompressor(stream.peek(SIGNATURE_BYTES)):
            stream = decompress(stream)
        # UTF-8, or the UTF-16 that PowerShell and Excel's "Unicode text" write.
        encoding = encoding or json.detect_encoding(stream.peek(4)[:4])
        with io.TextIOWrapper(stream, encoding) as lines:
            for line_number, line in enumerate(lines, 1):
                if "\0" in line and "\0" in (line := _CELL_TERMINATOR_PATTERN.sub("", line)):
                    raise UsageError(
                        f"line {line_number} of {file} contains NUL bytes: the file is corrupt, "
                        "is not text, or needs --encoding"
                    )
                yield line.removesuffix("\n")
    except (UnicodeError, LookupError) as error:
        raise UsageError(
            f"{file} is not {str(encoding).removesuffix('-sig')} text ({error}): save it as UTF-8, "
            "or name its encoding, as in --encoding cp1252"
        ) from None
    except DECOMPRESSION_ERRORS as error:
        raise UsageError(f"cannot decompress {file}: {error}") from None


def _clean_cell(cell: str) -> str:
    cell = cell.strip(_BLANKS)
    if cell[:1] == '"' == cell[-1:] and len(cell) > 1:
        return cell[1:-1].replace('""', '"').strip(_BLANKS)
    return cell


def _remove_labels(line: str) -> str:
    """All numbers after an extension are labels. A name without one may end in a number too."""
    path, match_count = re.subn(r"(\.\w+)( +[-\d.,]+)+\s*$", r"\1", line)
    return path if match_count else re.sub(r" +[-\d.,]+\s*$", "", line)


def _split_after_id(line: str) -> Row:
    first, _, rest = line.strip().partition(" ")
    return [first, _remove_labels(rest)]


# Layouts of one row per line without a delimiter: `a b.jpg`, `a b.jpg 3`, `7 a b.jpg` and
# `7 a.jpg cat`.
_LINE_SPLITTERS: dict[str, Callable[[str], Row]] = {
    "line": lambda line: [line],
    "labels": lambda line: [_remove_labels(line)],
    "id": _split_after_id,
    "spaces": lambda line: re.findall(r'"[^"]*"(?!\S)|\S+', line),
}
# In order of preference.
DELIMITERS = ("line", "\t", ";", ",", "|", "labels", "id", "spaces")


def count_columns(lines: list[str], delimiter: str) -> int | None:
    """Return the most frequent number of cells in the lines that have no quotation mark."""
    counts = Counter(
        line.count(delimiter) + 1 for line in lines if delimiter in line and '"' not in line
    )
    return counts.most_common(1)[0][0] if counts else None


def split_rows(
    lines: Iterable[str],
    delimiter: str,
    column_count: int | None,
    names_file: Callable[[Row], bool] = lambda _: False,
) -> Iterator[Row]:
    """Yield the cells of each row. `delimiter` is one of `DELIMITERS`.

    `names_file` tells whether a line within quotation marks is a row, if its text does not.
    """
    if split := _LINE_SPLITTERS.get(delimiter):
        for line in lines:
            yield [line] if line.startswith("# ") else [_clean_cell(cell) for cell in split(line)]
    else:
        yield from _DelimitedReader(lines, delimiter, column_count, names_file).iter_rows()


class _DelimitedReader:
    """Reads RFC 4180 quoting, but takes a quotation mark literally if quoting would lose cells."""

    def __init__(
        self,
        lines: Iterable[str],
        delimiter: str,
        column_count: int | None,
        names_file: Callable[[Row], bool],
    ) -> None:
        self._names_file = names_file
        self._lines, self._delimiter, self._column_count = iter(lines), delimiter, column_count
        self._lookahead: deque[str] = deque()
        self._previous_width = 0
        separator = re.escape(delimiter)
        quoted = r' *"(?:[^"]|"")*+'
        self._cell = re.compile(rf'({quoted}" *|[^{separator}]*){separator}')
        self._open_cell = re.compile(rf"(?:^|{separator}){quoted}$")

    def iter_rows(self) -> Iterator[Row]:
        while (line := self._peek(0)) is not None:
            self._lookahead.popleft()
            cells = line.split(self._delimiter) if '"' not in line else self._split_quoted(line)
            self._previous_width = len(cells) if len(cells) > 1 else self._previous_width
            yield [_clean_cell(cell) for cell in cells]

    def _peek(self, index: int) -> str | None:
        if index == len(self._lookahead):
            if (line := next(self._lines, None)) is None:
                return None
            self._lookahead.append(line)
        return self._lookahead[index]

    def _find_cells(self, text: str) -> Row:
        return self._cell.findall(text + self._delimiter)

    def _split_quoted(self, line: str) -> Row:
        cells = self._find_cells(line)
        if self._has_open_quote(line, cells) and (multiline_cells := self._read_multiline(line)):
            return multiline_cells
        # Two stray marks in one line enclose a delimiter.
        literal_cells = line.split(self._delimiter)
        return literal_cells if len(literal_cells) == self._column_count else cells

    def _has_open_quote(self, text: str, cells: Row) -> bool:
        """Whether a cell starts with a quotation mark that `text` does not close."""
        offset = 0
        for cell in cells:
            if cell.lstrip(" ").startswith('"') and self._open_cell.match(text[offset:]):
                return True
            offset += len(cell) + 1
        return False

    def _read_multiline(self, first_line: str) -> Row | None:
        """Consume and return a row with line breaks in quoted cells, if that is what follows."""
        lines = [first_line]
        while len(lines) < MAX_LINES_PER_ROW and (line := self._peek(len(lines) - 1)) is not None:
            lines.append(line)
            if '"' not in line:
                continue
            cells = self._find_cells(text := "\n".join(lines))
            if self._has_open_quote(text, cells):
                continue
            multiline_cells = [cell.strip(" ") for cell in cells if "\n" in cell]
            is_quoted = all(cell[0] == cell[-1] == '"' for cell in multiline_cells)
            if not is_quoted or self._are_separate_rows(lines, cells):
                return None
            for _ in lines[1:]:
                self._lookahead.popleft()
            return cells
        return None

    def _are_separate_rows(self, lines: list[str], cells: Row) -> bool:
        """Whether `lines`, which parse as the one row `cells`, are rows with stray marks."""
        width = max(min(len(cells), self._column_count or self._previous_width or len(cells)), 2)
        rows = [row for line in lines if len(row := line.split(self._delimiter)) >= width]
        if len(rows) < 2 or self._delimiter == "\t":  # Captions contain commas, but not tabs.
            return len(rows) >= 2

        def is_path(cell: str) -> bool:
            return is_image_cell(cell := cell.strip(' "')) or bool(
                _BARE_PATH_PATTERN.fullmatch(cell)
            )

        columns = range(-width, width)
        if any(sum(is_path(row[column]) for row in rows) >= 2 for column in columns):
            return True
        return not any(map(is_image_cell, cells)) and sum(map(self._names_file, rows)) >= 2


def read_parquet_rows(file: Location, columns: list[str] | None = None) -> Iterator[Row]:
    """Yield the column names, and then the rows. Cells outside `columns` are left empty."""
    try:
        with file.open() as stream:
            reader = pq.ParquetFile(
                stream,
                buffer_size=READ_BUFFER_BYTES,
                pre_buffer=False,
                page_checksum_verification=True,
            )
            names = [
                leaf.name
                for field in reader.schema_arrow
                for leaf in (field.flatten() if _is_image_struct(field.type) else [field])
                if not pa.types.is_nested(leaf.type) and "binary" not in str(leaf.type)
            ]
            yield names
            row_count = 0
            for batch in reader.iter_batches(8192, columns=columns or names) if names else ():
                table = pa.Table.from_batches([batch]).flatten()
                texts = {
                    name: table[name].cast(pa.string()).fill_null("").to_pylist()
                    for name in columns or names
                }
                cells = (texts.get(name) or repeat("", len(batch)) for name in names)
                yield from map(list, zip(*cells, strict=True))
                row_count += len(batch)
            if names and row_count != reader.metadata.num_rows:
                raise OSError(
                    f"{row_count:,} of its {reader.metadata.num_rows:,} rows are readable"
                )
    except (pa.ArrowException, OSError, KeyError, UnicodeError) as error:
        raise UsageError(f"{file} is not a Parquet list of paths: {error}") from None


def _is_image_struct(data_type: pa.DataType) -> bool:
    return pa.types.is_struct(data_type) and data_type.get_field_index("path") >= 0

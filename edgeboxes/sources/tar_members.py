"""The members of a tar, read from any offset.

A tar has no index, but its headers are aligned to 512 bytes and have a checksum, so a reader can
start anywhere and find the next one. That first member may have a long name in a preceding block,
so it belongs to the previous range, whose reader continues one member past its end.
"""

import re
import tarfile
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

BLOCK_SIZE = tarfile.BLOCKSIZE
_ZERO_BLOCK = bytes(BLOCK_SIZE)
_CHECKSUM_PATTERN = re.compile(rb"[ 0-7]{6}[ 0-7\0][ \0]")
_CHECKSUM_OFFSET = 148
_MAX_HEADER_BYTES = 16 << 20
# Enough past a member's end to contain the next one's headers, and any small files before it.
_READ_MARGIN = 16 << 10
# A tar ends in two zero blocks, and most writers then pad it to a multiple of the record size.
_END_MARKER_BYTES = 2 * BLOCK_SIZE
_MAX_PADDING_BYTES = tarfile.RECORDSIZE + BLOCK_SIZE
# The record sizes of `tar --blocking-factor` 32 to 2048.
_LARGE_RECORD_SIZES = [1 << exponent for exponent in range(14, 21)]
_NESTING_SAMPLE_BYTES = 1 << 20


class CorruptRange(NamedTuple):
    offset: int
    size: int | None  # None if the tar is truncated, since the size of what is lost is unknown.
    cause: str


class ReadAheadBuffer:
    """A file that is read mostly forwards through `fetch(start, stop)`, in few large requests."""

    def __init__(self, fetch: Callable[[int, int], bytes], stop: float, read_ahead: int) -> None:
        self._fetch, self._stop, self._read_ahead = fetch, stop, read_ahead
        self._start, self._data, self._position = 0, b"", 0

    def read_at(self, offset: int, count: int) -> bytes:
        end = self._start + len(self._data)
        if offset < self._start or offset + count > end:
            kept = self._data[offset - self._start :] if offset >= self._start else b""
            # Past `stop` one member is usually enough, but a corrupt range must be read to its end.
            read_ahead = min(self._read_ahead, abs(self._stop - offset))
            stop = offset + int(max(count, read_ahead)) + _READ_MARGIN
            self._start, self._data = offset, kept + self._fetch(offset + len(kept), stop)
        return self._data[offset - self._start : offset - self._start + count]

    # The file methods that `tarfile` needs to read one member's headers.
    def seek(self, position: int) -> None:
        self._position = position

    def tell(self) -> int:
        return self._position

    def read(self, count: int) -> bytes:
        if not 0 <= count <= _MAX_HEADER_BYTES:
            raise tarfile.ReadError("the header is too long")
        data = self.read_at(self._position, count)
        self._position += len(data)
        return data


class _Gap(NamedTuple):
    """The blocks between the end of one member and the next valid header, or the end of file."""

    start: int
    stop: int
    is_zero: bool
    ends_in_zeros: bool


def scan_members(
    buffer: ReadAheadBuffer, start: int, stop: float
) -> Iterator[tarfile.TarInfo | CorruptRange]:
    """Yield what belongs to bytes `start` to `stop`. Ranges that tile a tar yield each once."""
    position, is_owned, has_nested_tar = start, start == 0, False
    while True:
        member, next_position, gap = _find_member(buffer, position, None if is_owned else stop)
        # A nested tar is entered, because a reader that starts inside it cannot tell.
        is_nested = member is not None and _is_nested_tar(buffer, member)
        has_nested_tar |= is_nested
        if is_owned and (corrupt := _check_gap(buffer, gap, member is None, has_nested_tar)):
            yield corrupt
        if member is None:
            return
        if is_owned:
            yield member
        if member.offset_data - BLOCK_SIZE >= stop:
            return
        position, is_owned = member.offset_data if is_nested else next_position, True


def _find_member(
    buffer: ReadAheadBuffer, start: int, limit: float | None
) -> tuple[tarfile.TarInfo | None, int, _Gap]:
    """Return the next member before `limit`, the offset after it, and the gap before it."""
    position, is_zero, ends_in_zeros = start, True, False
    while limit is None or position < limit:
        block = buffer.read_at(position, BLOCK_SIZE)
        if len(block) < BLOCK_SIZE:
            break
        if block == _ZERO_BLOCK:
            ends_in_zeros = True
        elif _is_header(block) and (parsed := _parse_member(buffer, position)):
            return *parsed, _Gap(start, position, is_zero, ends_in_zeros)
        else:
            is_zero = ends_in_zeros = False
        position += BLOCK_SIZE
    return None, position, _Gap(start, position, is_zero, ends_in_zeros)


def _check_gap(
    buffer: ReadAheadBuffer, gap: _Gap, is_last: bool, has_nested_tar: bool
) -> CorruptRange | None:
    """Return None if `gap` is empty, or is the end marker and padding of a tar.

    Headers may follow an end marker, since tars can be concatenated or nested. Other zeros are
    what an interrupted download or a failing disk leaves in place of members.
    """
    size = gap.stop - gap.start
    if is_last and not gap.ends_in_zeros:
        return CorruptRange(gap.start, None, "the tar is truncated, or this is no tar")
    if not gap.is_zero:
        return CorruptRange(gap.start, size, f"{size:,} bytes have no valid tar header")
    if size == 0 or size == _END_MARKER_BYTES or (is_last and size <= _MAX_PADDING_BYTES):
        return None
    if size > _END_MARKER_BYTES:
        is_default = gap.stop % tarfile.RECORDSIZE == 0
        record_sizes = [tarfile.RECORDSIZE] if is_default else _LARGE_RECORD_SIZES * is_last
        if any(gap.stop % record == 0 and size <= record + BLOCK_SIZE for record in record_sizes):
            return None
        # The padding of a nested tar is aligned to its own start, which a reader may not have seen.
        is_short = size <= _MAX_PADDING_BYTES * (2 if is_last else 1)
        if is_short and (has_nested_tar or _starts_with_nested_tar(buffer)):
            return None
    return CorruptRange(gap.start, size, f"{size:,} bytes of the tar are zeroed")


def _starts_with_nested_tar(buffer: ReadAheadBuffer) -> bool:
    position = 0
    while True:
        member, position, _ = _find_member(buffer, position, _NESTING_SAMPLE_BYTES)
        if member is None or _is_nested_tar(buffer, member):
            return member is not None


def _is_nested_tar(buffer: ReadAheadBuffer, member: tarfile.TarInfo) -> bool:
    is_large_enough = member.size >= 2 * BLOCK_SIZE
    return is_large_enough and _is_header(buffer.read_at(member.offset_data, BLOCK_SIZE))


def _is_header(block: bytes) -> bool:
    if not _CHECKSUM_PATTERN.match(block, _CHECKSUM_OFFSET):
        return False
    field = block[_CHECKSUM_OFFSET : _CHECKSUM_OFFSET + 8]
    digits = field.strip(b" \0")
    return digits.isdigit() and int(digits, 8) == sum(block) - sum(field) + 8 * ord(" ")


def _parse_member(buffer: Any, position: int) -> tuple[tarfile.TarInfo, int] | None:
    buffer.seek(position)
    try:
        tar = tarfile.TarFile(fileobj=buffer, encoding="utf-8")
        member = tar.next()
    except (tarfile.TarError, ValueError, RecursionError):
        return None
    return (member, tar.offset) if member and member.size >= 0 and tar.offset > position else None

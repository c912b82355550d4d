"""JPEG files, decoded by libjpeg-turbo after their metadata segments are removed."""

import math
import re
import struct
import zlib
from collections.abc import Iterator

import numpy as np
import simplejpeg
from numpy.typing import NDArray

from edgeboxes.errors import ImageError
from edgeboxes.image.header import Header
from edgeboxes.image.orientation import parse_exif_orientation, parse_xmp_orientation

SOI, EOI = b"\xff\xd8", b"\xff\xd9"
SOS, APP0, APP1 = 0xDA, 0xE0, 0xE1
SOF_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
SEQUENTIAL_MARKERS, PROGRESSIVE_MARKERS = (0xC0, 0xC1), (0xC2, 0xCA)
MAX_DECODER_FACTOR = 8

_MARKER_PATTERN = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
_NEXT_MARKER_PATTERN = re.compile(rb"[\0\xff]{0,64}\xff[\xc0-\xcf\xda-\xfe]")
# Sequences that are unlikely in metadata by chance: a thumbnail, or a segment that is needed.
_RESYNC_PATTERN = re.compile(
    rb"\xff(?:\xd8\xff|\xdb[\0-\2].[\0-\3\x10-\x13]|[\xc0-\xc2]\0.\x08|\xc4[\0-\2].[\0\1\x10\x11]"
    rb"|\xe1..Exif|\xee..Adobe)",
    re.DOTALL,
)
# The end marker, or a scan header up to its component count.
_SCAN_PATTERN = re.compile(rb"\xff(?:\xd9|\xda\0.([\1-\4]))", re.DOTALL)
# libjpeg's warnings that mean missing or wrong pixels. Extraneous bytes may be mere padding.
_DATA_LOSS_PATTERN = re.compile(r"Corrupt JPEG data: (?!\d+ extraneous)|Premature end")
# Any bytes without a marker would do. The decoder reads up to 8 ahead of those that it uses.
_FILLER, _READ_AHEAD = bytes(range(37, 250, 3)), 8
_ZERO_RUN = bytes(256)  # What an interrupted download leaves in a preallocated file.


def read_jpeg(data: bytes) -> Header:
    segments, exif, xmp, frame, frame_marker = [SOI], b"", b"", b"", 0
    for marker, start, stop in _iter_segments(data):
        if marker == SOS:
            break
        body = data[start + 4 : stop]
        if marker == APP1 and body.startswith(b"Exif"):
            exif = exif or body[6:]
        elif marker == APP1:
            xmp = xmp or body
        elif marker < APP0 or body.startswith((b"JFIF\0", b"Adobe")):  # These set the colour space.
            segments.append(bytes((0xFF, marker)) + (len(body) + 2).to_bytes(2) + body)
        if marker in SOF_MARKERS:
            frame, frame_marker = body, marker
    else:
        raise ImageError("corrupt", "the JPEG ends before its first scan")
    bits, height, width, component_count = struct.unpack_from(">BHHB", frame)
    if bits != 8:
        raise ImageError("unsupported", f"a JPEG of {bits} bits per sample")
    is_single_scan = frame_marker in SEQUENTIAL_MARKERS and data[start + 4] == component_count

    def load_pixels(factor: int) -> NDArray[np.uint8]:
        factor, tables = min(factor, MAX_DECODER_FACTOR), b"".join(segments)
        # libjpeg gives no warning for a file that ends between two scans.
        if not is_single_scan:
            is_progressive = frame_marker in PROGRESSIVE_MARKERS
            if _count_final_coefficients(data, start, is_progressive) < 64 * component_count:
                raise ImageError("corrupt", "the JPEG is truncated: some scans are missing")
        try:
            return simplejpeg.decode_jpeg(
                b"".join((tables, memoryview(data)[start:], EOI)),  # The file may lack its EOI.
                min_height=math.ceil(height / factor),
                min_width=math.ceil(width / factor),
                strict=True,
            )
        except ValueError as error:
            if _DATA_LOSS_PATTERN.search(str(error)):
                raise ImageError("corrupt", f"the JPEG is truncated or corrupt: {error}") from None
        return _decode_irregular(tables, data[start:].partition(EOI)[0], factor, is_single_scan)

    return Header(
        (width, height), load_pixels, parse_exif_orientation(exif), parse_xmp_orientation(xmp)
    )


def _iter_segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Each segment's marker, start offset and stop offset."""
    stop = len(SOI)
    while match := _MARKER_PATTERN.search(data, stop):
        start = match.start()
        marker = data[start + 1]
        stop = start + 2 + int.from_bytes(data[start + 2 : start + 4])
        if marker >= APP0 and not _NEXT_MARKER_PATTERN.match(data, stop):
            # The length of this metadata segment is wrong, or extraneous bytes follow it.
            stop = _find_next_segment(data, start + 2)
            yield marker, start, min(stop, start + 0xFFFF)
        else:
            yield marker, start, stop


def _find_next_segment(data: bytes, offset: int) -> int:
    while match := _RESYNC_PATTERN.search(data, offset):
        if not match[0].startswith(SOI):
            return match.start()
        if (offset := data.find(EOI, match.end())) < 0:  # Skip the thumbnail.
            break
    return len(data)


def _count_final_coefficients(data: bytes, start: int, is_progressive: bool) -> int:
    """The coefficients of a block, summed over components, whose last bit is in some scan."""
    total = 0
    for match in _SCAN_PATTERN.finditer(data, start):
        if match[0] == EOI:
            break
        component_count = ord(match[1])
        offset = match.end() + 2 * component_count
        parameters = data[offset : offset + 3].ljust(3, b"\xff")
        first, last, bits = parameters if is_progressive else (0, 63, 0)
        total += component_count * (last - first + 1) if bits & 15 == 0 else 0
    return total


def _decode_irregular(
    tables: bytes, scans: bytes, factor: int, is_single_scan: bool
) -> NDArray[np.uint8]:
    """Decode a file that strict mode rejects although it may be complete.

    Cameras write padding and invalid scan parameters, and TurboJPEG lacks rare subsamplings. Only
    the first warning is reported, and it may hide a truncation. So the file is decoded with two
    different endings, which give the same pixels only if the decoder needed neither.
    """
    if scans.endswith(_ZERO_RUN):
        scans = scans.rstrip(b"\0") + b"\0"  # One zero may belong to the data.
    if _ZERO_RUN in scans:
        raise ImageError("corrupt", "the JPEG is corrupt: part of its pixel data is zeroed")
    stream = tables + scans.rstrip(b"\xff")
    # With no end marker to stop at, a single scan that lacks data fails outright.
    other_ending = _FILLER[:_READ_AHEAD] if is_single_scan else _FILLER + EOI
    images = (_decode_leniently(stream + ending, 1) for ending in (EOI, other_ending))
    if len({zlib.crc32(rgb.data) for rgb in images}) > 1:
        raise ImageError("corrupt", "the JPEG is truncated: some pixels are missing")
    return _decode_leniently(stream + EOI, factor)


def _decode_leniently(stream: bytes, factor: int) -> NDArray[np.uint8]:
    import cv2  # Imported here, so that a driver can read headers without it.

    reduction = getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{factor}") if factor > 1 else 0
    try:
        rgb = cv2.imdecode(np.frombuffer(stream, np.uint8), cv2.IMREAD_COLOR_RGB | reduction)
    except cv2.error as error:
        if error.code == cv2.Error.StsNoMem:
            raise MemoryError(str(error)) from None
        raise
    if rgb is None:
        raise ImageError("corrupt", "the JPEG is truncated, or its tables are corrupt")
    return rgb

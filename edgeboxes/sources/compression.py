"""Decompression, selected by a file's first bytes because published names are often wrong."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable
from typing import Any

SIGNATURE_BYTES = 10
# bz2 and gzip report invalid data as OSError.
DECOMPRESSION_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError)

# Takes a binary file, and returns a seekable binary file.
Decompressor = Callable[[Any], Any]

_DECOMPRESSORS: dict[bytes, Decompressor] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}


def detect_decompressor(signature: bytes) -> Decompressor | None:
    """Return the decompressor for a file that starts with `signature`, or None if it needs none."""
    return next((d for pattern, d in _DECOMPRESSORS.items() if re.match(pattern, signature)), None)

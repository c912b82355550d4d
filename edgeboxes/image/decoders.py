"""PNG and WebP through imagecodecs, and AVIF, GIF and BMP through Pillow.

Decoders fail on metadata that is large or corrupt, so they are given the file without it.
"""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgeboxes.image.header import Header
from edgeboxes.image.orientation import parse_exif_orientation, parse_xmp_orientation

_PNG_PIXEL_CHUNKS = re.compile(rb"PLTE|tRNS|IDAT")
_WEBP_PIXEL_CHUNKS = re.compile(rb"ANIM|ANMF|ALPH|VP8[ LX]")
_CHUNK_NAME = re.compile(rb"[A-Za-z][A-Za-z0-9 ]{3}")
_AVIF_METADATA = re.compile(rb"(infe\x02.{7}|infe\x03.{9})(?:Exif|mime)", re.DOTALL)
_MAX_TEXT_BYTES = 1 << 20  # The part of a compressed text that is searched for an orientation.


def read_png(data: bytes) -> Header:
    width, height = struct.unpack_from(">II", data, 16)
    color_chunks: list[bytes] = []
    idat_bodies, exif, xmp, page_count, is_truncated = [], b"", b"", 1, False
    for name, body, is_complete in _iter_chunks(data, 33, _PNG_PIXEL_CHUNKS):
        if name == b"IEND":
            break
        if name == b"IDAT":
            idat_bodies.append(body)
            is_truncated = not is_complete
        elif name in (b"PLTE", b"tRNS"):
            color_chunks += _encode_png_chunk(name, body)
        elif name == b"acTL":
            page_count = max(int.from_bytes(body[:4]), 1)
        elif name == b"eXIf":
            exif = body
        elif body.startswith(b"XML:com.adobe.xmp\0"):
            xmp = _decode_png_text(name, body)
        elif body.startswith(b"Raw profile type exif\0"):  # As ImageMagick writes it.
            with suppress(ValueError):
                exif = exif or bytes.fromhex(
                    _decode_png_text(name, body).split(b"\n", 3)[-1].decode()
                )

    def load_pixels(factor: int) -> NDArray[Any]:
        compressed = b"".join(idat_bodies)
        idat_bodies.clear()
        if is_truncated:  # If only the stream's checksum is lost, recompressing it loses no row.
            max_bytes = (height + 8) * (8 * width + 2)
            compressed = zlib.compress(zlib.decompressobj().decompress(compressed, max_bytes), 1)
        chunks = (
            *color_chunks,
            *_encode_png_chunk(b"IDAT", compressed),
            *_encode_png_chunk(b"IEND", b""),
        )
        return imagecodecs.png_decode(b"".join((data[:33], *chunks)))

    return Header(
        (width, height),
        load_pixels,
        parse_exif_orientation(exif),
        parse_xmp_orientation(xmp),
        page_count,
    )


def _encode_png_chunk(name: bytes, body: bytes) -> list[bytes]:
    checksum = zlib.crc32(body, zlib.crc32(name))
    return [len(body).to_bytes(4), name, body, checksum.to_bytes(4)]


def _decode_png_text(name: bytes, body: bytes) -> bytes:
    text = body.partition(b"\0")[2]
    is_compressed = name == b"zTXt" or (name == b"iTXt" and text.startswith(b"\1"))
    text = text[2:].split(b"\0", 2)[-1] if name == b"iTXt" else text[is_compressed:]
    with suppress(zlib.error):
        return zlib.decompressobj().decompress(text, _MAX_TEXT_BYTES) if is_compressed else text
    return b""


def read_webp(data: bytes) -> Header:
    chunks: dict[bytes, bytes] = {}
    pixel_chunks, frame_count = [], 0
    for name, body, is_complete in _iter_chunks(data, 12, _WEBP_PIXEL_CHUNKS):
        frame_count += name == b"ANMF"
        if name not in chunks and _WEBP_PIXEL_CHUNKS.match(name):
            length = len(body) + (
                0 if is_complete else 2
            )  # The decoder must detect the truncation.
            pixel_chunks.append(name + length.to_bytes(4, "little") + body + bytes(len(body) % 2))
        chunks.setdefault(name, body)
    if b"VP8X" in chunks:
        width, height = (side + 1 for side in _unpack_uint24_pair(chunks[b"VP8X"][4:]))
    elif b"VP8L" in chunks:
        bits = int.from_bytes(chunks[b"VP8L"][1:5], "little")
        width, height = (bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1
    else:
        width, height = (side & 0x3FFF for side in struct.unpack_from("<HH", data, 26))

    def load_pixels(factor: int) -> NDArray[np.uint8]:
        length = 4 + sum(map(len, pixel_chunks))
        stream = b"".join((b"RIFF", length.to_bytes(4, "little"), b"WEBP", *pixel_chunks))
        pixels = imagecodecs.webp_decode(stream, index=0)
        if pixels.shape[:2] == (height, width):
            return pixels
        # An animation's first frame may cover only part of its canvas.
        x, y = (2 * half for half in _unpack_uint24_pair(chunks[b"ANMF"]))
        margins = (y, height - y - pixels.shape[0]), (x, width - x - pixels.shape[1]), (0, 0)
        return np.pad(pixels, margins, constant_values=255)

    exif, xmp = chunks.get(b"EXIF", b""), chunks.get(b"XMP ", b"")
    return Header(
        (width, height),
        load_pixels,
        parse_exif_orientation(exif),
        parse_xmp_orientation(xmp),
        frame_count or 1,
    )


def _unpack_uint24_pair(data: bytes) -> tuple[int, int]:
    return int.from_bytes(data[:3], "little"), int.from_bytes(data[3:6], "little")


def _iter_chunks(
    data: bytes, offset: int, pixel_pattern: re.Pattern[bytes]
) -> Iterator[tuple[bytes, bytes, bool]]:
    """The name and body of each chunk of a PNG or WebP file, and whether the body is complete."""
    is_png = pixel_pattern is _PNG_PIXEL_CHUNKS
    name_offset, layout = (4, ">I") if is_png else (0, "<4xI")
    while offset + 8 <= len(data):
        name = data[offset + name_offset : offset + name_offset + 4]
        (length,) = struct.unpack_from(layout, data, offset)
        start = offset + 8
        offset = start + length + (4 if is_png else length % 2)
        if not pixel_pattern.match(name) and not _CHUNK_NAME.match(data, offset + name_offset):
            # This metadata is the last chunk, or its length is wrong.
            match = pixel_pattern.search(data, start + name_offset)
            offset = match.start() - name_offset if match else len(data)
        yield name, data[start : min(start + length, offset)], start + length <= len(data)


def read_avif(data: bytes) -> Header:
    from PIL.AvifImagePlugin import AvifImageFile

    # Items of an unknown type are skipped. AVIF keeps its rotation outside them, and Pillow
    # reports that as the EXIF tag.
    boxes, marker, contents = data.partition(b"mdat")
    image = AvifImageFile(io.BytesIO(_AVIF_METADATA.sub(rb"\1skip", boxes) + marker + contents))
    tag = parse_exif_orientation(image.info.get("exif", b""))
    return Header(image.size, lambda _: image, tag, parse_xmp_orientation(data), image.n_frames)


def read_gif(data: bytes) -> Header:
    from PIL.GifImagePlugin import GifImageFile

    page_count = 1
    with suppress(Exception):  # Corruption after the first frame does not affect it.
        page_count = GifImageFile(io.BytesIO(data)).n_frames
    image = GifImageFile(io.BytesIO(data))
    return Header(image.size, lambda _: image, page_count=page_count)


def read_bmp(data: bytes) -> Header:
    from PIL.BmpImagePlugin import BmpImageFile

    image: Image.Image = BmpImageFile(io.BytesIO(data))
    return Header(image.size, lambda _: image)

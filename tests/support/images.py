"""Seeded synthetic images: outlined objects on a softly shaded background."""

import io
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

Box = tuple[int, int, int, int]


def make_scene(
    seed: int = 0, width: int = 160, height: int = 120
) -> tuple[NDArray[np.uint8], list[Box]]:
    """RGB pixels, and the boxes of four objects, each in its own quarter."""
    rng = np.random.default_rng(seed)
    background = rng.integers(150, 230, (3, 4, 3), dtype=np.uint8)
    image = Image.fromarray(background).resize((width, height), Image.Resampling.BICUBIC)
    draw = ImageDraw.Draw(image)
    boxes = []
    for column, row in ((0, 0), (1, 0), (0, 1), (1, 1)):
        left, top, right, bottom = rng.uniform(0.06, 0.22, 4)
        x0, x1 = int((column + left) * width / 2), int((column + 1 - right) * width / 2)
        y0, y1 = int((row + top) * height / 2), int((row + 1 - bottom) * height / 2)
        if x1 > x0 and y1 > y0:
            shape = draw.ellipse if rng.random() < 0.5 else draw.rectangle
            shape((x0, y0, x1 - 1, y1 - 1), fill=tuple(rng.integers(0, 110, 3).tolist()))
            boxes.append((x0, y0, x1, y1))
    return np.array(image), boxes


def make_image(seed: int = 0, width: int = 160, height: int = 120) -> NDArray[np.uint8]:
    return make_scene(seed, width, height)[0]


def encode_image(
    image: Any, format: str = "JPEG", *, orientation: int | None = None, **options: Any
) -> bytes:
    """An array or a PIL image as a file's bytes. `orientation` sets the EXIF tag only."""
    if not isinstance(image, Image.Image):
        image = Image.fromarray(image)
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def make_jpeg(seed: int = 0, width: int = 160, height: int = 120, **options: Any) -> bytes:
    return encode_image(make_image(seed, width, height), quality=90, **options)


def make_png_header(width: int, height: int) -> bytes:
    """A PNG that declares this size and contains the pixels of a 1×1 one."""
    data = encode_image(make_image(0, 1, 1), "PNG")
    chunk = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[33:]


def write_images(directory: Path, count: int, width: int = 160, height: int = 120) -> list[str]:
    """Write `0000.jpg` and so on, each seeded by its index, and return their names."""
    directory.mkdir(parents=True, exist_ok=True)
    names = [f"{seed:04}.jpg" for seed in range(count)]
    for seed, name in enumerate(names):
        (directory / name).write_bytes(make_jpeg(seed, width, height))
    return names


def make_xmp(orientation: int) -> bytes:
    return b'<x:xmpmeta><rdf:Description tiff:Orientation="%d"/></x:xmpmeta>' % orientation

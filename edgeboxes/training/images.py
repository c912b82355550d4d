"""Listing and reading the unlabelled images that the network is trained on."""

import math
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

MAX_PIXELS = 130_000  # Training holds every image in the device's memory.
_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff"}


def list_images(directory: Path) -> list[str]:
    """The sorted paths of the images under `directory`, relative to it."""
    names = sorted(
        path.relative_to(directory).as_posix()
        for path in directory.rglob("*")
        if path.suffix.lower() in _SUFFIXES and not path.name.startswith(".")
    )
    if not names:
        raise ValueError(f"{directory} contains no image ({', '.join(sorted(_SUFFIXES))})")
    return names


def read_image(path: Path) -> NDArray[np.uint8]:
    """H×W×3 RGB pixels, downscaled to at most `MAX_PIXELS`."""
    rgb = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
    if rgb is None:
        raise ValueError(f"{path} cannot be decoded")
    height, width, _ = rgb.shape
    scale = math.sqrt(MAX_PIXELS / (width * height))
    if scale < 1:
        size = max(int(width * scale), 1), max(int(height * scale), 1)
        rgb = cv2.resize(rgb, size, interpolation=cv2.INTER_AREA)
    return np.asarray(rgb)

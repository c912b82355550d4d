"""Images with boundary labels, read from two directories."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import scipy.io
import scipy.ndimage
from numpy.typing import NDArray
from PIL import Image

_MIN_CUTOUT_PIXELS = 1200
_MIN_CUTOUT_FILL = 0.3


class Cutout(NamedTuple):
    """A labelled region that might be an object, cut out by its bounding box."""

    rgb: NDArray[np.uint8]
    boundaries: NDArray[np.float32]
    mask: NDArray[np.bool_]


class Example(NamedTuple):
    rgb: NDArray[np.uint8]
    # Summed across a line, the fraction of labellers who drew it.
    boundaries: NDArray[np.float32]
    cutouts: tuple[Cutout, ...] = ()


def read_examples(images: Path, labels: Path) -> list[Example]:
    """Pair each `.mat` (BSDS500) or `.png` (thin lines) with the image of its name."""
    suffixes = {".jpg", ".jpeg", ".png"}
    image_paths = {
        path.relative_to(images).with_suffix(""): path
        for path in images.rglob("*")
        if path.suffix.lower() in suffixes
    }
    examples = []
    for label in sorted(labels.rglob("*")):
        if label.suffix.lower() not in {".mat", ".png"}:
            continue
        name = label.relative_to(labels).with_suffix("")
        if name not in image_paths:
            raise ValueError(f"{label} has no JPEG or PNG of the same name in {images}")
        rgb = np.asarray(Image.open(image_paths[name]).convert("RGB"))
        boundaries, partitions = _read_label(label)
        if boundaries.shape != rgb.shape[:2]:
            raise ValueError(f"{label} and {image_paths[name]} differ in size")
        cutouts = (
            cutout
            for regions in partitions
            for cutout in _extract_cutouts(rgb, boundaries, regions)
        )
        examples.append(Example(rgb, boundaries, tuple(cutouts)))
    if not examples:
        raise ValueError(f"{labels} contains no .mat or .png labels")
    return examples


def _read_label(path: Path) -> tuple[NDArray[np.float32], list[NDArray[np.integer]]]:
    """The boundaries, and maps of the regions that they enclose, numbered from 1."""
    if path.suffix.lower() == ".png":
        lines = np.asarray(Image.open(path).convert("F"))
        lines = abs(lines - np.median(lines))  # The background, black or white, is most pixels.
        lines /= max(lines.max(), 1)
        return lines, [scipy.ndimage.label(lines == 0)[0]]
    # From the regions, since BSDS500's own boundary maps lie half a pixel up and to the left.
    partitions = [each["Segmentation"][0, 0] for each in scipy.io.loadmat(path)["groundTruth"][0]]
    coarsest = sorted(partitions, key=np.max)[:2]  # Their regions are the likeliest to be objects.
    return np.mean([compute_outline(regions) for regions in partitions], 0, np.float32), coarsest


def _extract_cutouts(
    rgb: NDArray[np.uint8], boundaries: NDArray[np.float32], regions: NDArray[np.integer]
) -> Iterator[Cutout]:
    """Compact regions that touch at most one border, unlike sky or ground."""
    for region_index, box in enumerate(scipy.ndimage.find_objects(regions), 1):
        if box is None:
            continue
        mask = regions[box] == region_index
        borders = sum(
            (s.start == 0) + (s.stop == n) for s, n in zip(box, regions.shape, strict=True)
        )
        if borders <= 1 and mask.sum() > max(_MIN_CUTOUT_PIXELS, _MIN_CUTOUT_FILL * mask.size):
            yield Cutout(rgb[box], boundaries[box], mask)


def compute_outline(regions: NDArray[np.integer]) -> NDArray[np.float32]:
    """One half on each side of every border between regions."""
    cross = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
    return (cv2.morphologyEx(regions, cv2.MORPH_GRADIENT, cross) > 0) * np.float32(0.5)

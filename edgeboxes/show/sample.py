"""A random sample of an output's images, with their boxes, annotated objects and thumbnails."""

import base64
import io
import random
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgeboxes.annotations import AnnotatedImage, Annotations
from edgeboxes.errors import EdgeBoxesError, ImageError
from edgeboxes.evaluation.recall import compute_iou_matrix
from edgeboxes.fs import StorageOptions
from edgeboxes.image.decode import decode_image
from edgeboxes.image.orientation import transform_to_annotated_size
from edgeboxes.matching import check_any_match, match_images
from edgeboxes.source_images import fetch_images
from edgeboxes.store.reader import Dataset, ImageProposals

_THUMBNAIL_PIXELS = 640 * 480
_MAX_THUMBNAIL_SIDE = 2000  # A very elongated image could exceed JPEG's maximum side.


@dataclass
class Card:
    row: dict[str, Any]
    image: ImageProposals
    # Each object's box, with the rank and IoU of each proposal that improves on all earlier ones.
    objects: list[tuple[list[float], list[tuple[int, float]]]] | None = None
    thumbnail: str | None = None  # A JPEG in base64.
    notes: list[str] = field(default_factory=list)


def sample_cards(
    dataset: Dataset, annotations: Annotations | None, count: int, seed: int
) -> tuple[list[Card], int]:
    """Sample up to `count` images that did not fail; with `annotations`, only annotated ones.

    Also returns the number of annotated images that matched by file name alone.
    """
    labels: dict[int | None, AnnotatedImage] = {}
    rng, matched_by_name = random.Random(seed), 0
    if annotations:
        matches = match_images(annotations, dataset)
        check_any_match(matches, annotations, dataset)
        labels = dict(zip(matches.row_indexes, annotations.images, strict=True))
        row_indexes, matched_by_name = _sample_rows(dataset, labels, count, rng), matches.by_name
    else:
        row_indexes = _sample_all_rows(dataset, count, rng)
    cards = [
        _make_card(row, image, labels.get(row["row_index"]))
        for row, image in dataset.iter_rows(row_indexes)
        if image is not None
    ]
    return sorted(cards, key=lambda card: card.image.key), matched_by_name


def _sample_rows(
    dataset: Dataset, labels: dict[int | None, AnnotatedImage], count: int, rng: random.Random
) -> NDArray[np.int64]:
    row_indexes = {index for index in labels if index is not None}
    for failures in dataset.iter_index(["key"], failed_only=True):
        row_indexes.difference_update(failures["row_index"].to_pylist())
    return np.array(rng.sample(sorted(row_indexes), min(count, len(row_indexes))), np.int64)


def _sample_all_rows(dataset: Dataset, count: int, rng: random.Random) -> NDArray[np.int64]:
    """Sample positions among the successful rows, then shift them past the failed rows."""
    successful_count = len(dataset) - dataset.manifest.totals.failed
    positions = rng.sample(range(successful_count), min(count, successful_count))
    row_indexes = np.array(positions, np.int64)
    for failures in dataset.iter_index(["key"], failed_only=True):
        failed = failures["row_index"].to_numpy()
        row_indexes += (failed - np.arange(len(failed))).searchsorted(row_indexes, side="right")
    return row_indexes


def _make_card(row: dict[str, Any], image: ImageProposals, label: AnnotatedImage | None) -> Card:
    if label is None or label.objects is None:
        return Card(row, image)
    transformed = transform_to_annotated_size(image, label.size)
    if transformed is None:
        return Card(row, image, notes=[f"The annotations give a different size: {label.size}"])
    boxes = label.objects.boxes[~label.objects.ignored]
    objects = []
    for box, ious in zip(boxes.tolist(), compute_iou_matrix(boxes, transformed.boxes), strict=True):
        ranks = np.flatnonzero(np.diff(np.maximum.accumulate(ious), prepend=0))
        objects.append((box, list(zip(ranks.tolist(), ious[ranks].tolist(), strict=True))))
    return Card(row, transformed, objects)


def add_thumbnails(cards: list[Card], dataset: Dataset, options: StorageOptions) -> None:
    """Fetch the images from the run's source. A card without a thumbnail gets a note instead."""
    pending = {card.row["row_index"]: card for card in cards}
    try:
        for row, data in fetch_images(dataset, [card.row for card in cards], options):
            card = pending.pop(row["row_index"])
            try:
                card.thumbnail = _encode_thumbnail(data, card.image)
            except ImageError as error:
                card.notes.append(f"No thumbnail: {error}")
    except EdgeBoxesError as error:
        for card in pending.values():
            card.notes.append(f"No thumbnail: {error}")


def _encode_thumbnail(data: bytes | ImageError, image: ImageProposals) -> str:
    if isinstance(data, ImageError):
        raise data
    exif = "apply" if image.exif_applied else "ignore"
    decoded = decode_image(data, working_pixels=_THUMBNAIL_PIXELS, exif=exif)
    if (decoded.width, decoded.height) != (image.width, image.height):
        raise ImageError("changed", "the image's size has changed since the run")
    thumbnail, file = Image.fromarray(decoded.rgb), io.BytesIO()
    thumbnail.thumbnail((_MAX_THUMBNAIL_SIDE, _MAX_THUMBNAIL_SIDE))
    thumbnail.save(file, "JPEG", quality=80)
    return base64.b64encode(file.getvalue()).decode()

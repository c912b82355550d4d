"""Labelling a directory of images with the teachers, resumably."""

import hashlib
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from edgeboxes.training.images import list_images, read_image
from edgeboxes.training.labels import ImageLabels, write_labels
from edgeboxes.training.mask_features import compute_mask_features
from edgeboxes.training.masks import generate_masks, trace_polygons
from edgeboxes.training.teachers import Segmenter, TokenModel

_IMAGES_PER_FILE = 64
_BATCH_SIZE = 8


class LabellingConfig(NamedTuple):
    side: int = 768  # SAM's input size.
    grid: int = 13  # An image gets 2 × grid² prompts.
    seed: int = 0

    @property
    def token_grid(self) -> int:
        return self.side // 21


def label_directory(
    image_directory: Path,
    label_directory: Path,
    teachers: tuple[Segmenter, TokenModel],
    config: LabellingConfig,
    partition: tuple[int, int] = (0, 1),
) -> None:
    """Write the missing label files of partition I of N."""
    names = list_images(image_directory)
    # In random order, so that an unfinished run has labelled a representative sample.
    random.Random(config.seed).shuffle(names)
    chunks = [names[i : i + _IMAGES_PER_FILE] for i in range(0, len(names), _IMAGES_PER_FILE)]
    # A file's name identifies its content, so that other images or settings never reuse it.
    digests = (hashlib.sha256(repr((config, chunk)).encode()).hexdigest()[:16] for chunk in chunks)
    paths = [label_directory / f"{i:05}-{digest}.parquet" for i, digest in enumerate(digests)]
    if foreign := set(label_directory.glob("*.parquet")) - set(paths):
        raise ValueError(f"{min(foreign)} labels other images or settings: use an empty directory")
    label_directory.mkdir(parents=True, exist_ok=True)
    for index in range(partition[0], len(chunks), partition[1]):
        if not paths[index].exists():
            labels = _label_images(image_directory, chunks[index], *teachers, config)
            write_labels(list(labels), paths[index])
            print(f"label file {index + 1}/{len(chunks)}", flush=True)


def _label_images(
    directory: Path,
    names: Sequence[str],
    segmenter: Segmenter,
    token_model: TokenModel,
    config: LabellingConfig,
) -> Iterator[ImageLabels]:
    """An image that cannot be decoded, or in which SAM finds no mask, is omitted."""
    decoded = []
    for name in names:
        try:
            decoded.append((name, read_image(directory / name)))
        except ValueError as error:
            print(f"skipped: {error}", file=sys.stderr)
    for start in range(0, len(decoded), _BATCH_SIZE):
        batch, images = zip(*decoded[start : start + _BATCH_SIZE], strict=True)
        embeddings, tokens = segmenter.embed_images(images), token_model.compute_tokens(images)
        for index, (name, rgb) in enumerate(zip(batch, images, strict=True)):
            masks = generate_masks(segmenter, embeddings[index], rgb, config.grid, config.seed)
            if not len(masks.logits):
                continue
            height, width, _ = rgb.shape
            features = compute_mask_features(masks, tokens[index])
            values = torch.stack(list(features.values())).cpu().numpy()
            polygons = trace_polygons(masks.logits, width, height)
            if kept := [row for row, mask in enumerate(polygons) if mask]:
                columns = dict(zip(features, values[:, kept], strict=True))
                yield ImageLabels(name, width, height, [polygons[row] for row in kept], columns)

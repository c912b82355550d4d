"""The training set as tensors on the device: pixels, outlines, boxes and DINOv2's tokens."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgeboxes.training.images import read_image
from edgeboxes.training.labels import ImageLabels, list_label_files, read_labels
from edgeboxes.training.logistic import Array
from edgeboxes.training.network import TOKEN_CHANNELS
from edgeboxes.training.objectness import Coefficients, compute_objectness
from edgeboxes.training.teachers import TokenModel

SIDE = 416  # Every image is stored stretched to this square.
MAX_BOX_COUNT = 64
TOKEN_STRIDE = 16
_SUBPIXEL_BITS = 4
_SNAP_RADIUS, _NOISE_GRADIENT, _UNSNAPPED_WEIGHT = 3, 12, 0.15
_PCA_IMAGE_COUNT = 128
_TOKEN_BATCH_SIZE = 16


class TrainingSet(NamedTuple):
    planes: Tensor  # (n, 5, SIDE, SIDE) uint8: red, green, blue, outlines, the first box's mask
    boxes: Tensor  # (n, MAX_BOX_COUNT, 5): x0, y0, x1, y1 in 0 to 1, and objectness (0 if absent)
    log_aspects: Tensor  # (n,): of width / height
    tokens: Tensor  # (n, TOKEN_CHANNELS, rows, columns)


class Batch(NamedTuple):
    pixels: Tensor  # (n, 3, H, W) in [-1, 1]
    outlines: Tensor  # (n, 1, H, W) probabilities
    tokens: Tensor  # (n, channels, H / 16, W / 16)
    boxes: Tensor  # (n, MAX_BOX_COUNT, 5): x0, y0, x1, y1 in pixels, and objectness


def load_training_set(
    image_directory: Path,
    label_directory: Path,
    coefficients: Coefficients,
    token_model: TokenModel,
    device: torch.device,
) -> TrainingSet:
    load = partial(_load_label_file, image_directory, coefficients)
    # A forked process cannot be used once CUDA is initialized.
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        chunks = [
            [torch.from_numpy(column).to(device) for column in chunk]
            for chunk in pool.map(load, list_label_files(label_directory))
            if chunk
        ]
    planes, boxes, log_aspects = map(torch.cat, zip(*chunks, strict=True))
    return TrainingSet(planes, boxes, log_aspects, _compute_token_targets(planes, token_model))


def draw_outlines(labels: ImageLabels, objectness: Array) -> NDArray[np.uint8]:
    """SIDE×SIDE outlines of the masks, stronger for those more likely to be objects."""
    canvas = np.zeros((SIDE, SIDE), np.uint8)
    scale = SIDE / np.array([labels.width, labels.height])
    strengths = np.minimum(0.08 + 1.3 * np.sqrt(objectness), 1)
    for index in np.argsort(strengths):
        polygons = [
            np.rint(((polygon + 0.5) * scale - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)
            for polygon in labels.polygons[index]
        ]
        colour = round(255 * float(strengths[index]))
        cv2.polylines(canvas, polygons, True, colour, 1, cv2.LINE_AA, _SUBPIXEL_BITS)
    return np.pad(canvas[3:-3, 3:-3], 3)  # The image's border is no edge.


def snap_outlines(outlines: NDArray[np.uint8], rgb: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Move outlines onto the strongest colour gradient near them.

    SAM's masks are off by a pixel or two, from which the network would learn blurred edges.
    """
    smooth = cv2.GaussianBlur(rgb, (5, 5), 0.9)
    dx, dy = (cv2.Sobel(smooth, cv2.CV_32F, *order) for order in ((1, 0), (0, 1)))
    gradient = np.sqrt((dx * dx + dy * dy).max(axis=2))
    is_ridge = cv2.Canny(smooth, 8, 8, L2gradient=True) > 0
    neighbourhood = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * _SNAP_RADIUS + 1,) * 2)
    dominance = gradient / (cv2.dilate(gradient, neighbourhood) + _NOISE_GRADIENT)
    snapped = cv2.dilate(outlines, neighbourhood) * is_ridge * np.minimum(1.6 * dominance**2, 1)
    # A weak copy of the original closes the contour where the image has no gradient.
    return np.asarray(np.maximum(snapped, _UNSNAPPED_WEIGHT * outlines), np.uint8)


def _load_label_file(
    image_directory: Path, coefficients: Coefficients, path: Path
) -> list[NDArray[np.generic]]:
    cv2.setNumThreads(1)
    rows = []
    for labels in read_labels(path):
        rgb = read_image(image_directory / labels.name)
        if rgb.shape[:2] != (labels.height, labels.width):
            raise ValueError(f"{image_directory / labels.name} changed after it was labelled")
        objectness = compute_objectness(labels, coefficients)
        square = cv2.resize(rgb, (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)
        best = np.argsort(-objectness)[:MAX_BOX_COUNT]
        mask = cv2.fillPoly(np.zeros_like(rgb[..., 0]), labels.polygons[best[0]], 255)
        layers = [
            square,
            snap_outlines(draw_outlines(labels, objectness), square),
            cv2.resize(mask, (SIDE, SIDE)),
        ]
        planes = np.dstack(layers).transpose(2, 0, 1)
        boxes = np.zeros((MAX_BOX_COUNT, 5), np.float32)
        boxes[: len(best), :4] = labels.boxes[best] / ([labels.width, labels.height] * 2)
        boxes[: len(best), 4] = objectness[best]
        rows.append((planes, boxes, np.float32(np.log(labels.width / labels.height))))
    return [np.ascontiguousarray(np.stack(column)) for column in zip(*rows, strict=True)]


def _compute_token_targets(planes: Tensor, token_model: TokenModel) -> Tensor:
    """Each image's tokens on their principal components, with a mean square of 1."""

    def compute_patches(batch: Tensor) -> Tensor:
        return token_model.compute_patch_tokens(batch[:, :3])

    sample = planes[:_PCA_IMAGE_COUNT].split(_TOKEN_BATCH_SIZE)  # Labels are in random order.
    tokens = torch.cat([compute_patches(batch)[:, ::5].flatten(0, 1) for batch in sample])
    variances, axes = torch.linalg.eigh(tokens.T.cov())
    projection = axes[:, -TOKEN_CHANNELS:] / variances[-TOKEN_CHANNELS:].mean().sqrt()
    mean = tokens.mean(0)
    targets = [
        ((compute_patches(batch) - mean) @ projection).half()
        for batch in planes.split(_TOKEN_BATCH_SIZE)
    ]
    return torch.cat(targets).transpose(1, 2).unflatten(2, (token_model.grid, token_model.grid))

"""All distinct masks of an image, from point prompts to SAM."""

from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from edgeboxes.training.teachers import Segmenter

_MIN_PREDICTED_IOU, _MIN_STABILITY = 0.4, 0.55
_DUPLICATE_IOU = 0.8
_MAX_MASK_COUNT = 128
_MIN_AREA_FRACTION = 3e-4
_SMALL_AREA_FRACTION = 0.02  # A pixel inside a mask this small needs no further prompt.
_FINE_GRID = 48
_MIN_COMPONENT_FRACTION = 0.08  # Smaller islands are noise, and would enlarge the box.
_POLYGON_TOLERANCE = 0.8  # pixels


class Masks(NamedTuple):
    logits: Tensor  # (n, side, side)
    predicted_iou: Tensor
    stability: Tensor  # The area above a logit of 1, divided by the area above -1.
    votes: (
        Tensor  # (n, 3): the fraction of prompts that gave the mask as each of SAM's three outputs
    )


def generate_masks(
    segmenter: Segmenter, embedding: list[Tensor], rgb: NDArray[np.uint8], grid: int, seed: int
) -> Masks:
    """Prompt on a `grid`×`grid` lattice, then as often again where small objects may be missing."""
    coarse = _predict_stable_masks(segmenter, embedding, _make_grid(grid))
    points = _sample_unexplained_points(coarse.logits, rgb, grid * grid, seed)
    fine = _predict_stable_masks(segmenter, embedding, points)
    return _merge_duplicates(Masks._make(map(torch.cat, zip(coarse, fine, strict=True))))


def trace_polygons(logits: Tensor, width: int, height: int) -> list[list[NDArray[np.int32]]]:
    """Each mask's outer contours in an image of this size, as (n, 2) pixel indices x, y."""
    resized = functional.interpolate(logits[None], (height, width), mode="bilinear")[0]
    return [_trace_mask(mask) for mask in (resized > 0).to(torch.uint8).cpu().numpy()]


def compute_mask_boxes(masks: Tensor) -> Tensor:
    """(n, 4) `x0, y0, x1, y1` of boolean masks, in 0 to 1."""
    lines = torch.stack([masks.any(1), masks.any(2)], 1).to(torch.uint8)
    side = lines.shape[2]
    return torch.cat([lines.argmax(2), side - lines.flip(2).argmax(2)], 1) / side


def _make_grid(count: int) -> Tensor:
    centres = (torch.arange(count) + 0.5) / count
    return torch.cartesian_prod(centres, centres).flip(1)


def _predict_stable_masks(segmenter: Segmenter, embedding: list[Tensor], points: Tensor) -> Masks:
    logits, predicted_iou = segmenter.predict_masks(embedding, points)
    inner, outer = ((logits > level).sum((1, 2), dtype=torch.int32) for level in (1, -1))
    stability = inner / outer.clamp(min=1)
    votes = torch.eye(3, device=logits.device).repeat(len(points), 1) / len(points)
    is_valid = (predicted_iou > _MIN_PREDICTED_IOU) & (stability > _MIN_STABILITY)
    indices = (is_valid & (inner > _MIN_AREA_FRACTION * logits[0].numel())).nonzero()[:, 0]
    return Masks(logits[indices], predicted_iou[indices], stability[indices], votes[indices])


def _sample_unexplained_points(
    logits: Tensor, rgb: NDArray[np.uint8], count: int, seed: int
) -> Tensor:
    """Points where the image has contrast and no small mask is located."""
    step = logits.shape[1] / _FINE_GRID
    samples = ((torch.arange(_FINE_GRID, device=logits.device) + 0.5) * step).long()
    masks = (logits[:, samples][:, :, samples] > 0).flatten(1)
    areas = torch.where(masks, masks.float().mean(1, keepdim=True), 1)
    smallest_area = functional.pad(areas, (0, 0, 0, 1), value=1).amin(0).cpu().numpy()
    cells = cv2.resize(rgb, (_FINE_GRID,) * 2, interpolation=cv2.INTER_AREA).astype(np.float32)
    contrast = np.abs(cells - cv2.blur(cells, (5, 5))).sum(axis=2).ravel() + 3
    weights = contrast.astype(float) * np.minimum(smallest_area / _SMALL_AREA_FRACTION, 1)
    rng = np.random.default_rng(seed)
    return _make_grid(_FINE_GRID)[rng.choice(len(weights), count, False, weights / weights.sum())]


def _merge_duplicates(masks: Masks) -> Masks:
    """Non-maximum suppression of the masks' boxes. A kept mask takes its duplicates' votes."""
    boxes = compute_mask_boxes(masks.logits > 0)
    low, high = boxes[:, :2], boxes[:, 2:]
    overlap = torch.minimum(high[:, None], high) - torch.maximum(low[:, None], low)
    intersection, area = overlap.clamp(min=0).prod(2), (high - low).prod(1)
    is_duplicate = intersection > _DUPLICATE_IOU * (area[:, None] + area - intersection)
    duplicates, owner = is_duplicate.cpu().numpy(), np.full(len(boxes), -1)
    kept: list[int] = []
    for index in (masks.predicted_iou + 0.3 * masks.stability).argsort(descending=True).tolist():
        if owner[index] < 0 and len(kept) < _MAX_MASK_COUNT:
            owner[duplicates[index] & (owner < 0)] = index
            kept.append(index)
    indices = torch.tensor(kept, dtype=torch.long, device=boxes.device)
    votes = (indices[:, None] == torch.from_numpy(owner).to(indices)).float() @ masks.votes
    return Masks._make(column[indices] for column in masks)._replace(votes=votes)


def _trace_mask(mask: NDArray[np.uint8]) -> list[NDArray[np.int32]]:
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    areas = [cv2.contourArea(contour) for contour in contours]
    return [
        cv2.approxPolyDP(contour, _POLYGON_TOLERANCE, closed=True)[:, 0]
        for contour, area in zip(contours, areas, strict=True)
        if area > _MIN_COMPONENT_FRACTION * max(areas)
    ]

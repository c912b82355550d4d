"""Pasting each image's best object into other canvases, which makes crowded scenes.

The teacher misses many small objects, whereas a downscaled large one has an exact label.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edgeboxes.training.dataset import MAX_BOX_COUNT, TOKEN_STRIDE, Batch, TrainingSet

_PATCH_SIDES = ((32, 48), (32, 48, 64), (64, 80, 96, 144))  # One of each for a batch.
_CANVAS_FRACTION = 0.5  # Of the canvases, this fraction gets each patch.
_SAMPLE_SIDE = 160  # A patch is sampled at this size and then averaged, which prevents aliasing.
_MAX_OCCLUDED_FRACTION = 0.55


def paste_objects(batch: Batch, dataset: TrainingSet, rng: np.random.Generator) -> None:
    """Paste in place. Pixels are from 0 to 1, and outlines are not blurred yet."""
    count = max(int(len(batch.pixels) * _CANVAS_FRACTION), 1)
    for sides in reversed(_PATCH_SIDES):
        canvases = torch.randperm(len(batch.pixels), device=batch.pixels.device)[:count]
        _paste_patches(batch, canvases, *_sample_patches(dataset, count, int(rng.choice(sides))))


def _sample_patches(dataset: TrainingSet, count: int, side: int) -> tuple[Tensor, Tensor, Tensor]:
    """Square patches around objects: their planes, their tokens, and each object's box in it."""
    best = dataset.boxes[:, 0]
    # An object that the image's border cuts off would have a straight side.
    border_count = ((best[:, :4] < 0.02) | (best[:, :4] > 0.98)).sum(1)
    indices = torch.multinomial(best[:, 4] ** 2 * 0.15**border_count + 1e-9, count, True)
    low, high, objectness = best[indices].split(2, 1)
    stretch = torch.stack([dataset.log_aspects[indices].exp(), torch.ones_like(low[:, 0])], 1)
    size, uniform = (high - low) * stretch, torch.rand_like(low)
    extents = size.amax(1, keepdim=True) * (1.1 + 0.5 * uniform[:, :1]) / stretch
    half_size = (high - low) / extents / 2
    boxes = torch.cat([(0.5 - half_size) * side, (0.5 + half_size) * side, objectness], 1)
    extents[:, 0] *= torch.where(uniform[:, 1] < 0.5, -1, 1)
    transforms = torch.cat([extents.diag_embed(), (low + high - 1)[..., None]], 2)
    grid = functional.affine_grid(transforms, [count, 1, _SAMPLE_SIDE, _SAMPLE_SIDE], False)
    planes = functional.grid_sample(dataset.planes[indices] / 255, grid, align_corners=False)
    tokens = functional.grid_sample(
        dataset.tokens[indices].float(), grid[:, 4::8, 4::8], "bilinear", "border", False
    )
    planes = functional.interpolate(planes, side, mode="bilinear", antialias=True)
    return planes, functional.adaptive_avg_pool2d(tokens, side // TOKEN_STRIDE), boxes


def _paste_patches(
    batch: Batch, canvases: Tensor, planes: Tensor, tokens: Tensor, boxes: Tensor
) -> None:
    count, device = len(canvases), canvases.device
    row, column = (
        torch.randint(length - tokens.shape[2] + 1, (count,), device=device)
        for length in batch.tokens.shape[2:]
    )

    def blend(target: Tensor, source: Tensor, opacity: Tensor, scale: int) -> None:
        steps = torch.arange(source.shape[2], device=device)
        rows, columns = (each[:, None] * scale + steps for each in (row, column))
        index = canvases[:, None, None], rows[:, :, None], columns[:, None]
        cells = target.permute(0, 2, 3, 1)
        cells[index] = cells[index].lerp(source.permute(0, 2, 3, 1), opacity.permute(0, 2, 3, 1))

    opacity = planes[:, 4:]
    # As soft as a real outline, so that a pasted object cannot be recognized by its sharpness.
    soft = opacity.lerp(functional.avg_pool2d(opacity, 3, 1, 1), 0.4)
    mask = (opacity > 0.5).float()
    outline = mask * functional.max_pool2d(1 - mask, 3, 1, 1)
    blend(batch.pixels, planes[:, :3], soft, TOKEN_STRIDE)
    blend(batch.outlines, outline, mask, TOKEN_STRIDE)
    blend(batch.tokens, tokens, functional.avg_pool2d(opacity, TOKEN_STRIDE), 1)

    boxes[:, :4] += torch.stack([column, row, column, row], 1) * TOKEN_STRIDE
    existing, new = batch.boxes[canvases], boxes[:, None]
    overlap = torch.minimum(existing[..., 2:4], new[..., 2:4]) - existing[..., :2].maximum(
        new[..., :2]
    )
    area = (existing[..., 2:4] - existing[..., :2]).prod(2)
    existing[..., 4] *= overlap.relu().prod(2) < _MAX_OCCLUDED_FRACTION * area
    rows = torch.cat([new, existing], 1)
    best = rows[..., 4].topk(MAX_BOX_COUNT).indices
    batch.boxes[canvases] = rows.take_along_dim(best[..., None], 1)

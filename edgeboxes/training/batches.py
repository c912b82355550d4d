"""Random training batches, built on the device: crops, mosaics and colour changes."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from edgeboxes.training.dataset import MAX_BOX_COUNT, SIDE, TOKEN_STRIDE, Batch, TrainingSet
from edgeboxes.training.pasting import paste_objects

# Heights and widths. Each batch has one. Small canvases contain more objects for their cost, and
# are the size at which large objects are predicted.
_CANVASES = ((224, 304), (208, 320), (288, 208), (256, 256), (336, 448))
_CANVAS_PROBABILITIES = (0.35, 0.23, 0.18, 0.12, 0.12)
_MOSAIC_PROBABILITY = 0.2  # Of a canvas with 2×2 images, which supplies small objects.
_MIN_VISIBLE_FRACTION = 0.3
_MIN_BOX_SIZE = 7  # pixels
_LINE_SIGMA = 0.6


def sample_batch(dataset: TrainingSet, pixel_count: int, rng: np.random.Generator) -> Batch:
    """Canvases of about `pixel_count` pixels in all."""
    torch.manual_seed(int(rng.integers(2**63)))
    canvas = _CANVASES[rng.choice(len(_CANVASES), p=_CANVAS_PROBABILITIES)]
    canvas_count = max(round(pixel_count / math.prod(canvas)), 2)
    # Rounded at random. A count that varied more would defeat the GPU's memory cache.
    mosaic_count = int(canvas_count * _MOSAIC_PROBABILITY + rng.random())
    counts = {1: canvas_count - mosaic_count, 2: mosaic_count}
    groups = [_sample_mosaics(dataset, canvas, tiles, n) for tiles, n in counts.items() if n]
    pixels, outlines, tokens, boxes = batch = Batch._make(map(torch.cat, zip(*groups, strict=True)))
    paste_objects(batch, dataset, rng)
    # The blur tolerates the teacher's localization error, and leaves a ridge that thins well.
    outlines = (_blur(outlines, _LINE_SIGMA) * 1.6).clamp(max=1)
    return Batch(_perturb_colours(pixels), outlines, tokens, boxes)


def _sample_mosaics(dataset: TrainingSet, canvas: tuple[int, int], tiles: int, count: int) -> Batch:
    """`count` canvases of `tiles`×`tiles` random views each."""
    height, width = canvas
    mismatch = dataset.log_aspects - math.log(width / height)
    indices = torch.multinomial((-2 * mismatch**2).exp() + 0.05, count * tiles**2, True)
    centres, extents = _sample_views(mismatch[indices])

    def render(source: Tensor, rows: int, columns: int, oversampling: int) -> Tensor:
        rows, columns = rows * oversampling, columns * oversampling
        xs, ys = (
            centres[:, axis, None] + extents[:, axis, None] * _make_axis(n // tiles, source.device)
            for axis, n in enumerate((columns, rows))
        )
        grid = torch.stack(torch.broadcast_tensors(xs[:, None], ys[:, :, None]), 3)
        views = functional.grid_sample(source.float(), grid, "bilinear", "border", False)
        mosaic = views.unflatten(0, (count, tiles, tiles)).permute(0, 3, 1, 4, 2, 5)
        mosaic = mosaic.flatten(4, 5).flatten(2, 3)
        return mosaic if oversampling == 1 else functional.avg_pool2d(mosaic, oversampling)

    # Oversampling by the tile count prevents aliasing.
    planes = render(dataset.planes[indices, :4], height, width, tiles) / 255
    tokens = render(dataset.tokens[indices], height // TOKEN_STRIDE, width // TOKEN_STRIDE, tiles)
    # Resampling by a factor multiplies a line's total intensity by it.
    reduction = extents.prod(1).abs().sqrt().view(count, -1).mean(1) * SIDE * tiles
    outlines = planes[:, 3:] * (reduction / math.sqrt(height * width))[:, None, None, None]
    boxes = _transform_boxes(dataset.boxes[indices], centres, extents, canvas, tiles)
    return Batch(planes[:, :3], outlines, tokens, boxes)


def _make_axis(count: int, device: torch.device) -> Tensor:
    """The centres of `count` pixels, from -1 to 1."""
    return torch.linspace(1 / count - 1, 1 - 1 / count, count, device=device)


def _sample_views(log_aspect_mismatch: Tensor) -> tuple[Tensor, Tensor]:
    """Centres and half-extents in an image that spans -1 to 1. A negative extent flips it."""
    uniform = torch.rand(7, len(log_aspect_mismatch), device=log_aspect_mismatch.device)
    stretch = 0.8 * log_aspect_mismatch + 0.5 * (uniform[0] - 0.5)
    zoom = (1.25 - 0.8 * uniform[1]).clamp(max=1)
    extents = torch.stack([-stretch, stretch], 1).clamp(max=0).exp() * zoom[:, None]
    centres = (2 * uniform[2:4].T - 1) * (1 - extents)
    # Inference pads an image at the right and the bottom, by repeating its border.
    padding = (uniform[4:6].T - 0.6).clamp(min=0) * 0.14 * extents
    centres, extents = centres + padding, extents + padding
    extents[:, 0] *= torch.where(uniform[6] < 0.5, -1, 1)
    return centres, extents


def _transform_boxes(
    boxes: Tensor, centres: Tensor, extents: Tensor, canvas: tuple[int, int], tiles: int
) -> Tensor:
    """The boxes of each view in its canvas's pixels. Those of the highest objectness are kept."""
    corners = (boxes[..., :4].unflatten(2, (2, 2)) * 2 - 1 - centres[:, None, None]) / 2
    corners = corners / extents[:, None, None] + 0.5
    low, high = corners.amin(2), corners.amax(2)
    full_area = (high - low).prod(2)
    low, high = low.clamp(0, 1), high.clamp(0, 1)
    visible_fraction = (high - low).prod(2) / (full_area + 1e-9)
    tile = torch.arange(len(boxes), device=boxes.device)[:, None]
    x0, x1 = ((each[..., 0] + tile % tiles) * (canvas[1] / tiles) for each in (low, high))
    y0, y1 = ((each[..., 1] + tile // tiles % tiles) * (canvas[0] / tiles) for each in (low, high))
    is_valid = (visible_fraction > _MIN_VISIBLE_FRACTION) & (
        (x1 - x0) * (y1 - y0) > _MIN_BOX_SIZE**2
    )
    rows = torch.stack([x0, y0, x1, y1, boxes[..., 4] * is_valid], 2)
    rows = rows.view(-1, tiles**2 * MAX_BOX_COUNT, 5)
    return rows.take_along_dim(rows[..., 4].topk(MAX_BOX_COUNT).indices[..., None], 1)


def _blur(planes: Tensor, sigma: float) -> Tensor:
    """A 3×3 Gaussian blur."""
    weight = 1 / (2 + math.exp(0.5 / sigma**2))
    padded = functional.pad(planes, (1, 1, 1, 1), mode="replicate")
    rows = padded[..., 1:-1].lerp((padded[..., :-2] + padded[..., 2:]) / 2, 2 * weight)
    return rows[:, :, 1:-1].lerp((rows[:, :, :-2] + rows[:, :, 2:]) / 2, 2 * weight)


def _perturb_colours(pixels: Tensor) -> Tensor:
    """From [0, 1] to [-1, 1], with random sharpness, gamma, saturation, hue, contrast and noise."""
    shape, count, device = pixels.shape, len(pixels), pixels.device
    uniform = torch.rand(6, count, 1, 1, device=device)
    normal = torch.randn(2, count, 1, 1, device=device)
    # Resampled images are smoother than decoded ones, so most are sharpened.
    pixels = pixels.lerp(_blur(pixels, 0.8), 0.5 - 1.7 * uniform[0, ..., None]).clamp_(0, 1)
    pixels = pixels.pow_((0.25 * normal[0, ..., None]).exp()).flatten(2)
    saturation = torch.where(uniform[1] < 0.06, 0, 0.55 + 0.85 * uniform[2])
    hue = torch.eye(3, device=device) + 0.25 * torch.randn(count, 3, 3, device=device)
    mix = saturation * (hue - hue.mean(2, keepdim=True)) + 1 / 3
    contrast = (0.6 + 0.6 * uniform[3]) * (1 + 0.04 * torch.randn(count, 3, 1, device=device))
    offset = 0.1 * normal[1] - 1 + 2 * (1 - contrast.mean(1, keepdim=True)) * uniform[4]
    noise = torch.randn_like(pixels[:, :1]) * (0.05 * uniform[5] ** 2) + offset
    result = noise.expand_as(pixels).clone()
    for channel in range(3):
        result.addcmul_((2 * contrast * mix)[:, :, channel, None], pixels[:, channel, None])
    return result.clamp_(-1, 1).view(shape)

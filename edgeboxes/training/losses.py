"""The network's losses: edges, seed boxes, seed scores and DINOv2's tokens."""

from collections.abc import Mapping
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from edgeboxes.edges.encoding import (
    DISTANCE_SCALE,
    DISTANCE_UNIT,
    EDGE_CELL,
    EDGE_OUTPUT,
    SEED_OUTPUTS,
    SEED_STRIDES,
)
from edgeboxes.training.dataset import Batch
from edgeboxes.training.network import TOKEN_OUTPUTS

_EDGE_WEIGHT = 4.0  # A missed edge opens a contour, which costs more than a spurious edge.
# A box is assigned to the levels where its size is in this range of strides, and there to the
# cells within this many strides of its centre.
_MIN_SIZE, _MAX_SIZE, _CENTRE_RADIUS = 2.2, 6.5, 1.6


def compute_losses(outputs: Mapping[str, Tensor], batch: Batch) -> dict[str, Tensor]:
    """The weighted terms of the total loss."""
    token_targets = batch.tokens, functional.avg_pool2d(batch.tokens, 2, ceil_mode=True)
    token_loss = sum(
        functional.mse_loss(outputs[name].float(), target)
        for name, target in zip(TOKEN_OUTPUTS, token_targets, strict=True)
    )
    box_loss, score_loss = _compute_seed_losses([outputs[name] for name in SEED_OUTPUTS], batch)
    return {
        "edges": 14 * compute_edge_loss(outputs[EDGE_OUTPUT], batch.outlines),
        "boxes": 3 * box_loss,
        "scores": 0.4 * score_loss,
        "tokens": 1.5 * token_loss,
    }


def compute_edge_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Cross-entropy against N×1×H×W probabilities."""
    cells = functional.pixel_unshuffle(targets, EDGE_CELL)
    return functional.binary_cross_entropy_with_logits(
        logits.float(), cells, pos_weight=logits.new_full((), _EDGE_WEIGHT)
    )


def _compute_seed_losses(levels: list[Tensor], batch: Batch) -> tuple[Tensor, Tensor]:
    cells = _list_cells(tuple(level.shape[2:] for level in levels), batch.boxes.device)
    values = torch.cat([level.flatten(2) for level in levels], 2).float().transpose(0, 1)
    x, y, stride = cells
    distances = (values[:4] * DISTANCE_SCALE).clamp(max=2.5).exp() * (DISTANCE_UNIT * stride)
    predicted = torch.stack(
        [x - distances[0], y - distances[1], x + distances[2], y + distances[3]]
    )
    assigned, weights, targets = _assign_targets(predicted.detach(), cells, batch.boxes)
    box_loss = (weights * (1 - _compute_generalized_iou(predicted, assigned))).sum()
    score_loss = functional.binary_cross_entropy_with_logits(values[4:], targets, reduction="sum")
    return box_loss / (weights.sum() + 1), score_loss / (targets.sum() + 1)


@cache
def _list_cells(shapes: tuple[torch.Size, ...], device: torch.device) -> Tensor:
    """(3, cells): the centre's x and y, and the stride."""
    cells = [
        ((column + 0.5) * stride, (row + 0.5) * stride, stride)
        for (rows, columns), stride in zip(shapes, SEED_STRIDES, strict=True)
        for row in range(rows)
        for column in range(columns)
    ]
    return torch.tensor(cells, device=device).T.contiguous()


def _assign_targets(
    predicted: Tensor, cells: Tensor, boxes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For each cell: the box that it regresses to, that box's weight, and its two target scores."""
    x, y, stride = cells[:, :, None]
    columns = boxes.permute(2, 0, 1).contiguous()
    x0, y0, x1, y1, objectness = columns[:, :, None]
    intersection, union = _compute_overlap(predicted[..., None], columns[:4, :, None])
    iou = intersection.div_(union)
    size = ((x1 - x0) * (y1 - y0)).sqrt()
    min_size = torch.where(stride == SEED_STRIDES[0], 0, _MIN_SIZE * stride)
    max_size = torch.where(stride == SEED_STRIDES[-1], torch.inf, _MAX_SIZE * stride)
    offset = torch.maximum(
        (x - (x0 + x1) / 2).abs_() / torch.minimum(_CENTRE_RADIUS * stride, (x1 - x0) / 2 + 1),
        (y - (y0 + y1) / 2).abs_() / torch.minimum(_CENTRE_RADIUS * stride, (y1 - y0) / 2 + 1),
    )
    prior = ((offset < 1) & (size >= min_size) & (size <= max_size)) * objectness.sqrt()
    # Preferring the box that a cell already predicts prevents an average of two nested boxes.
    best = (prior * (iou + 0.3)).argmax(2)
    # The score is the seed's expected contribution to average recall. The confidence is the
    # probability that it matches an object.
    score = (((iou - 0.4) / 0.55).clamp_(0, 1) * objectness.sqrt()).amax(2)
    confidence = (((iou - 0.45) / 0.3).clamp_(0, 1) * objectness).amax(2)
    assigned = columns[:4].take_along_dim(best[None], 2)
    return assigned, prior.gather(2, best[..., None])[..., 0], torch.stack([score, confidence])


def _compute_overlap(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Intersection and union areas of boxes whose first axis is x0, y0, x1, y1."""
    width = torch.minimum(first[2], second[2]) - torch.maximum(first[0], second[0])
    height = torch.minimum(first[3], second[3]) - torch.maximum(first[1], second[1])
    intersection = width.relu() * height.relu()
    first_area, second_area = ((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second))
    return intersection, first_area + second_area - intersection


def _compute_generalized_iou(first: Tensor, second: Tensor) -> Tensor:
    intersection, union = _compute_overlap(first, second)
    width, height = torch.maximum(first[2:], second[2:]) - torch.minimum(first[:2], second[:2])
    return intersection / union - 1 + union / (width * height)

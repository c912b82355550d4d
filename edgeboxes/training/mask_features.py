"""Class-agnostic measurements that distinguish an object's mask from a part's or the background's.

Only similarities between DINOv2's tokens are used. The tokens themselves would let the objectness
model learn the classes of the dataset that it is fitted on.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from edgeboxes.training.masks import Masks, compute_mask_boxes
from edgeboxes.training.teachers import Tokens

_CONTAINED_FRACTION = 0.85
_TEMPERATURE = 0.12  # Of the affinity between two tokens.
_EPSILON = 1e-4


def compute_mask_features(masks: Masks, tokens: Tokens) -> dict[str, Tensor]:
    """One value for each mask under each feature's name."""
    grid = math.isqrt(len(tokens.patches))
    binary = masks.logits > 0
    boxes, pixels = compute_mask_boxes(binary), binary.float()
    area = pixels.mean((1, 2))
    border = torch.cat([pixels[:, 1], pixels[:, -2], pixels[:, :, 1], pixels[:, :, -2]], 1)
    cells = functional.adaptive_avg_pool2d(pixels, grid)
    inside = cells.flatten(1)
    ring = (functional.max_pool2d(cells, 5, 1, 2) - cells).flatten(1) * (1 - inside)

    coarse = functional.avg_pool2d(pixels, 2).flatten(1)
    intersection = coarse @ (coarse > 0).float().T / coarse.shape[1]
    # [i, j] is whether mask j contains mask i.
    contains = (intersection > _CONTAINED_FRACTION * area[:, None]) & (area > 1.1 * area[:, None])
    parent_area, parent = torch.where(contains, area, 1).min(1)
    parent_remainder = torch.where(contains.any(1, keepdim=True), inside[parent], 1) * (1 - inside)

    frame = torch.ones(grid, grid, device=area.device)
    frame[1:-1, 1:-1] = 0
    affinity = ((tokens.patches @ tokens.patches.T - 1) / _TEMPERATURE).exp().fill_diagonal_(0)
    transition = affinity / affinity.sum(1, keepdim=True)
    # Attention falls on a few parts. Averaging over similar tokens spreads it to the object.
    saliency = transition @ tokens.attention.sqrt()
    inflow = _average(inside, transition)
    mean_token = _average(inside, tokens.patches)

    def compute_similarity(weights: Tensor) -> Tensor:
        return functional.cosine_similarity(mean_token, _average(weights, tokens.patches))

    return {
        "log_area": area.log(),
        "fill": area / (boxes[:, 2:] - boxes[:, :2]).prod(1),
        "border_contact": border.mean(1) / area.sqrt(),
        "predicted_iou": masks.predicted_iou,
        "stability": masks.stability,
        "log_votes": masks.votes.sum(1).log(),
        "first_output": masks.votes[:, 0] / masks.votes.sum(1),
        "third_output": masks.votes[:, 2] / masks.votes.sum(1),
        "log_parent_count": contains.sum(1).log1p(),
        "log_child_count": contains.sum(0).log1p(),
        "log_parent_area": parent_area.log(),
        "log_attention": (_average(inside, tokens.attention) + _EPSILON).log(),
        "log_ring_attention": (_average(ring, tokens.attention) + 0.01).log(),
        "saliency": _average(inside, saliency),
        "ring_saliency": _average(ring, saliency),
        "coherence": mean_token.norm(dim=1),
        "ring_similarity": compute_similarity(ring),
        "parent_similarity": compute_similarity(parent_remainder),
        "frame_similarity": compute_similarity(frame.view(1, -1)),
        "class_similarity": functional.cosine_similarity(mean_token, tokens.class_token[None]),
        "inside_affinity": (inflow * inside).sum(1),
        "ring_affinity": (inflow * ring).sum(1),
    }


def _average(weights: Tensor, values: Tensor) -> Tensor:
    """The mean of `values`, one for each token, under each row of `weights`."""
    return weights / (weights.sum(1, keepdim=True) + _EPSILON) @ values

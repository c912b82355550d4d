"""The training loop, with checkpoints."""

import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

_MUON_RATE, _ADAM_RATE = 0.01, 0.004
_WEIGHT_DECAY = 0.04
_WARM_UP_STEPS = 100
_CHECKPOINT_INTERVAL = 250
# Batch statistics depend on the canvas size. The last steps use the running statistics, as
# inference does.
_FROZEN_NORMALIZATION_FRACTION = 0.08

# The named loss terms of one random batch.
LossFunction = Callable[[np.random.Generator], dict[str, Tensor]]


class TrainingConfig(NamedTuple):
    step_count: int
    seed: int


def train_model(
    model: nn.Module, compute_loss: LossFunction, config: TrainingConfig, weights_path: Path
) -> None:
    """Train `model`, resuming from the checkpoint beside `weights_path` if there is one."""
    torch.set_flush_denormal(True)
    kernels_by_shape = defaultdict(list)
    for kernel in (p for p in model.parameters() if p.ndim == 4):
        kernels_by_shape[kernel.shape].append(kernel)
    groups = list(kernels_by_shape.values())
    momenta = [torch.zeros_like(torch.stack(group).flatten(2)) for group in groups]
    adam = torch.optim.Adam([p for p in model.parameters() if p.ndim < 4], fused=True)

    # The checkpoint is kept afterwards: it has the weights as floats, which the export does not.
    step_count, seed = config
    checkpoint = weights_path.with_suffix(f".seed{seed}-steps{step_count}.pt")
    completed = 0
    if checkpoint.exists():
        completed, model_state, momenta, adam_state = torch.load(checkpoint, momenta[0].device)
        model.load_state_dict(model_state)
        adam.load_state_dict(adam_state)

    history, start_time = [], time.monotonic()
    for step in range(completed + 1, step_count + 1):
        remaining_fraction = 1 - (step - 1) / step_count
        model.train(remaining_fraction > _FROZEN_NORMALIZATION_FRACTION)
        losses = compute_loss(np.random.default_rng([seed, step]))
        terms = torch.stack(list(losses.values()))
        model.zero_grad()
        terms.sum().backward()
        lr_multiplier = min(step / _WARM_UP_STEPS, remaining_fraction)
        adam.param_groups[0]["lr"] = _ADAM_RATE * lr_multiplier
        adam.step()
        for group, momentum in zip(groups, momenta, strict=True):
            _apply_muon(group, momentum, _MUON_RATE * lr_multiplier)
        history.append(terms.detach())

        if step % _CHECKPOINT_INTERVAL == 0 or step == step_count:
            partial = checkpoint.with_suffix(".partial")
            torch.save((step, model.state_dict(), momenta, adam.state_dict()), partial)
            partial.replace(checkpoint)
            means = zip(losses, torch.stack(history).mean(0).tolist(), strict=True)
            report = "  ".join(f"{name} {mean:.4f}" for name, mean in means)
            seconds = time.monotonic() - start_time
            print(f"step {step}/{step_count}  {report}  {seconds:.0f} s", flush=True)
            history.clear()
    model.eval()


@torch.no_grad()
def _apply_muon(kernels: list[Tensor], momentum: Tensor, rate: float) -> None:
    """Muon for kernels of one shape: Nesterov momentum, orthogonalized by Newton-Schulz steps.

    `torch.optim.Muon` takes no convolution kernels and works in bfloat16, which most CPUs emulate.
    """
    gradient = torch.stack([kernel.grad for kernel in kernels]).flatten(2)
    update = gradient.lerp(momentum.lerp_(gradient, 0.07), 0.93)
    update /= update.norm(dim=(1, 2), keepdim=True) + 1e-12
    for _ in range(4):
        gram = update @ update.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        update = torch.baddbmm(update, polynomial, update, beta=3.4445)
    for kernel, change in zip(kernels, update, strict=True):
        kernel.mul_(1 - rate * _WEIGHT_DECAY).sub_(change.view(kernel.shape), alpha=rate)

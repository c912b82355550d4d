"""A network that predicts edges alone, trained on a user's own boundary labels."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from edgeboxes.edges.encoding import EDGE_CELL, EDGE_OUTPUT
from edgeboxes.training.edge_crops import sample_crop
from edgeboxes.training.edge_labels import Example
from edgeboxes.training.edge_pasting import paste_cutouts
from edgeboxes.training.layers import Convolution, Merge, Residual
from edgeboxes.training.loop import TrainingConfig, train_model
from edgeboxes.training.losses import compute_edge_loss
from edgeboxes.training.quantize import export_network

_BATCH_SIZE, _CALIBRATION_BATCH_COUNT = 8, 4
_PASTED_FRACTION = 0.5


class EdgeModel(nn.Module):
    """A U-shaped network from N×3×H×W pixels in [-1, 1] to N×16×H/4×W/4 edge logits."""

    def __init__(self) -> None:
        super().__init__()
        self.down4 = nn.Sequential(
            Convolution(3, 16, 2), Convolution(16, 16, 2), Convolution(16, 16)
        )
        self.down8 = nn.Sequential(Convolution(16, 32, 2), Convolution(32, 32))
        self.down16 = nn.Sequential(Convolution(32, 64, 2), Convolution(64, 64))
        self.down32 = nn.Sequential(Convolution(64, 64, 2), Residual(64))
        self.up16, self.merge16 = Convolution(64, 64), Merge(64, 64)
        self.up8, self.merge8 = Convolution(32, 32), Merge(64, 32)
        self.up4, self.merge4 = Convolution(16, 16), Merge(32, 16)
        self.head = nn.Conv2d(16, EDGE_CELL**2, 3, padding=1)
        nn.init.constant_(self.head.bias, -3.0)  # Few pixels are edges.

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        at4 = self.down4(pixels)
        at8 = self.down8(at4)
        at16 = self.down16(at8)
        at16 = self.up16(self.merge16(self.down32(at16), at16))
        at8 = self.up8(self.merge8(at16, at8))
        return {EDGE_OUTPUT: self.head(self.up4(self.merge4(at8, at4)))}


def train_edge_network(examples: list[Example], config: TrainingConfig, weights_path: Path) -> None:
    """Train a network, and write it in 8 bits to `weights_path`."""
    torch.manual_seed(config.seed)
    model = EdgeModel().to(memory_format=torch.channels_last)
    cutouts = [cutout for example in examples for cutout in example.cutouts]

    def sample_batch(rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        pairs = []
        for index in rng.integers(len(examples), size=_BATCH_SIZE):
            example = examples[index]
            if cutouts and rng.random() < _PASTED_FRACTION:
                example = paste_cutouts(example, cutouts, rng)
            pairs.append(sample_crop(example, rng))
        pixels, lines = (torch.from_numpy(np.stack(each)) for each in zip(*pairs, strict=True))
        return pixels.permute(0, 3, 1, 2), lines[:, None]

    def compute_loss(rng: np.random.Generator) -> dict[str, Tensor]:
        pixels, lines = sample_batch(rng)
        return {"edges": compute_edge_loss(model(pixels)[EDGE_OUTPUT], lines)}

    train_model(model, compute_loss, config, weights_path)
    rng = np.random.default_rng(config.seed)
    samples = (sample_batch(rng)[0] for _ in range(_CALIBRATION_BATCH_COUNT))
    export_network(model, [EDGE_OUTPUT], samples, weights_path)

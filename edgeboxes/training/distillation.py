"""Training the network on the teachers' labels."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from edgeboxes.edges.encoding import EDGE_OUTPUT, SEED_OUTPUTS
from edgeboxes.training.batches import sample_batch
from edgeboxes.training.dataset import TrainingSet
from edgeboxes.training.loop import TrainingConfig, train_model
from edgeboxes.training.losses import compute_losses
from edgeboxes.training.network import SeedModel
from edgeboxes.training.quantize import export_network

_CALIBRATION_BATCH_COUNT, _CALIBRATION_PIXEL_COUNT = 12, 1_000_000


def train_network(
    dataset: TrainingSet, config: TrainingConfig, batch_pixel_count: int, weights_path: Path
) -> SeedModel:
    """Train on the device that `dataset` is on, and write the 8-bit network to `weights_path`."""
    torch.manual_seed(config.seed)
    device = dataset.planes.device
    model = SeedModel().to(device, memory_format=torch.channels_last)

    def compute_loss(rng: np.random.Generator) -> dict[str, Tensor]:
        batch = sample_batch(dataset, batch_pixel_count, rng)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            outputs = model(batch.pixels.contiguous(memory_format=torch.channels_last))
        return compute_losses(outputs, batch)

    train_model(model, compute_loss, config, weights_path)
    rng = np.random.default_rng(config.seed)
    samples = (
        sample_batch(dataset, min(batch_pixel_count, _CALIBRATION_PIXEL_COUNT), rng).pixels
        for _ in range(_CALIBRATION_BATCH_COUNT)
    )
    export_network(model, [EDGE_OUTPUT, *SEED_OUTPUTS], samples, weights_path)
    return model

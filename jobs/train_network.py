"""Train the network of edges and seeds on the labels of jobs/label_images.py.

python jobs/train_network.py images labels network.onnx

See docs/networks.md.
"""

import argparse
from pathlib import Path

from edgeboxes.training.dataset import load_training_set
from edgeboxes.training.distillation import train_network
from edgeboxes.training.loop import TrainingConfig
from edgeboxes.training.objectness import COEFFICIENTS_PATH, read_coefficients
from edgeboxes.training.teachers import TokenModel, select_device


def main() -> None:
    device = select_device()
    is_gpu = device.type == "cuda"
    parser = argparse.ArgumentParser(description="Train the network. Run it again to resume.")
    parser.add_argument("images", type=Path, help="directory of the labelled images")
    parser.add_argument("labels", type=Path, help="directory that jobs/label_images.py wrote")
    parser.add_argument("weights", type=Path, help="the .onnx file to write")
    parser.add_argument("--objectness", type=Path, default=COEFFICIENTS_PATH, help="coefficients")
    parser.add_argument("--steps", type=int, default=8000)
    parser.add_argument("--batch-pixels", type=int, default=10_000_000 if is_gpu else 500_000)
    parser.add_argument("--token-grid", type=int, default=32 if is_gpu else 16, help="DINOv2's")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    try:
        coefficients = read_coefficients(options.objectness)
        token_model = TokenModel(options.token_grid, device)
        dataset = load_training_set(
            options.images, options.labels, coefficients, token_model, device
        )
    except (ValueError, OSError) as error:
        parser.error(str(error))
    print(f"training on {len(dataset.planes):,} images, on {device}", flush=True)
    config = TrainingConfig(options.steps, options.seed)
    train_network(dataset, config, options.batch_pixels, options.weights)


if __name__ == "__main__":
    main()

"""Train an edge network for `--edges`. See docs/networks.md.

python jobs/train_edges.py images labels weights.onnx
"""

import argparse
from pathlib import Path

import cv2
import torch

from edgeboxes.training.edge_labels import read_examples
from edgeboxes.training.edge_network import train_edge_network
from edgeboxes.training.loop import TrainingConfig


def main() -> None:
    parser = argparse.ArgumentParser(description="Train an edge network for --edges.")
    parser.add_argument("images", type=Path, help="directory of JPEG or PNG photographs")
    parser.add_argument(
        "labels", type=Path, help="directory of BSDS500 .mat files or boundary PNGs"
    )
    parser.add_argument("weights", type=Path, help="the .onnx file to write")
    parser.add_argument("--steps", type=int, default=80_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    cv2.setNumThreads(options.threads)
    try:
        examples = read_examples(options.images, options.labels)
    except (ValueError, OSError) as error:
        parser.error(str(error))
    train_edge_network(examples, TrainingConfig(options.steps, options.seed), options.weights)


if __name__ == "__main__":
    main()

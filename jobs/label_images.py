"""Label images with SAM 2.1 and DINOv2, for jobs/train_network.py. See docs/networks.md.

python jobs/label_images.py images labels
"""

import argparse
from pathlib import Path

from edgeboxes.training.labelling import LabellingConfig, label_directory
from edgeboxes.training.teachers import Segmenter, TokenModel, select_device


def main() -> None:
    default = LabellingConfig()
    parser = argparse.ArgumentParser(description="Label images. Run it again to resume.")
    parser.add_argument("images", type=Path, help="directory of unlabelled images")
    parser.add_argument("labels", type=Path, help="directory to write the label files to")
    parser.add_argument(
        "--side",
        type=int,
        default=default.side,
        choices=range(256, 1025, 64),
        help="SAM's input size",
    )
    parser.add_argument("--grid", type=int, default=default.grid, help="2 × GRID² prompts an image")
    parser.add_argument("--seed", type=int, default=default.seed)
    parser.add_argument(
        "--process-count", type=int, default=1, help="processes that share the work"
    )
    parser.add_argument("--process-index", type=int, default=0, help="this process's index, from 0")
    options = parser.parse_args()

    device = select_device()
    config = LabellingConfig(options.side, options.grid, options.seed)
    teachers = Segmenter(config.side, device), TokenModel(config.token_grid, device)
    partition = options.process_index, options.process_count
    try:
        label_directory(options.images, options.labels, teachers, config, partition)
    except (ValueError, OSError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()

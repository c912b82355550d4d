"""Feed images and their proposals through a PyTorch DataLoader, ready for RoI pooling.

python examples/data_loader.py OUTPUT IMAGE_DIRECTORY
"""

import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import DataLoader, Dataset

import edgeboxes

SHORT_SIDE, MAX_LONG_SIDE = 480, 1000
Pair = tuple[torch.Tensor, torch.Tensor]


class ImagesWithProposals(Dataset):
    def __init__(self, output: str, image_directory: str) -> None:
        self.proposals = edgeboxes.open_dataset(output, max_boxes=300)
        self.keys = sorted(set(self.proposals.keys()) - set(self.proposals.failures()))
        self.image_directory = Path(image_directory)

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Pair:
        """Return a 3×H×W image, and its (n, 4) boxes as x0, y0, x1, y1."""
        proposals = self.proposals[self.keys[index]]
        image: Image.Image = Image.open(self.image_directory / proposals.key)
        if proposals.exif_applied:
            image = ImageOps.exif_transpose(image)

        scale = min(SHORT_SIDE / min(image.size), MAX_LONG_SIDE / max(image.size))
        width, height = (max(round(side * scale), 1) for side in image.size)
        image = image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)
        factors = torch.tensor([width / proposals.width, height / proposals.height] * 2)
        boxes = torch.from_numpy(proposals.boxes) * factors

        if torch.rand(()) < 0.5:
            image = ImageOps.mirror(image)
            boxes[:, [0, 2]] = width - boxes[:, [2, 0]]  # The left and right edges are swapped.
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255, boxes


def collate_batch(pairs: list[Pair]) -> Pair:
    """Return images padded to one size, and (k, 5) regions: a batch index, then a box."""
    height, width = (max(image.shape[axis] for image, _ in pairs) for axis in (1, 2))
    images, regions = torch.zeros(len(pairs), 3, height, width), []
    for batch_index, (image, boxes) in enumerate(pairs):
        images[batch_index, :, : image.shape[1], : image.shape[2]] = image
        regions.append(torch.nn.functional.pad(boxes, (1, 0), value=batch_index))
    return images, torch.cat(regions)


def main(output: str, image_directory: str) -> None:
    dataset = ImagesWithProposals(output, image_directory)
    loader = DataLoader(
        dataset, batch_size=4, shuffle=True, num_workers=2, collate_fn=collate_batch
    )
    for step, (images, regions) in enumerate(loader):
        # With features at 1/16 size: torchvision.ops.roi_align(features, regions, 7, 1 / 16)
        if step % 50 == 0:
            print(f"batch {step}: images {tuple(images.shape)}, regions {tuple(regions.shape)}")
    print(f"{len(dataset):,} images in {len(loader):,} batches")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])

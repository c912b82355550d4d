"""Train a Fast R-CNN head on precomputed proposals, on a CPU, and print its AP50 and AP75.

edgeboxes run VOC2007 proposals --split trainval
python examples/train_detector.py proposals VOC2007 --train-split train --test-split val

The backbone is frozen, so each image's features are computed once and cached. The head classifies
each proposal from its pooled features, and regresses its box (Girshick, "Fast R-CNN", 2015).
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import cv2
import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

import edgeboxes

BACKBONE = "facebook/dinov2-small"
PATCH_SIZE, LONG_SIDE_PATCHES = 14, 24
CHANNEL_COUNT = 64  # The principal components of the backbone's features that are kept.
# Bin boundaries as fractions of a box's side: 3 bins inside the box, and context on either side.
BIN_EDGES = torch.tensor([-1 / 4, 0, 1 / 3, 2 / 3, 1, 5 / 4])

# Chosen on a held-out quarter of the training images, with Selective Search proposals.
HIDDEN_SIZE, DROPOUT = 256, 0.1
EPOCH_COUNT, BATCH_SIZE, LEARNING_RATE, WEIGHT_DECAY = 8, 512, 4e-3, 0.5
# Fast R-CNN's sampling: for each image and epoch, 64 regions, of which up to 16 are foreground.
REGIONS_PER_IMAGE, MAX_FOREGROUND_REGIONS, FOREGROUND_IOU = 64, 16, 0.5
DELTA_SCALE = torch.tensor([10.0, 10.0, 5.0, 5.0])  # Brings the targets near unit variance.
MIN_SCORE, NMS_IOU, MAX_DETECTIONS = 0.01, 0.3, 100


class Sample(NamedTuple):
    """An annotated image. All boxes are x0, y0, x1, y1, as fractions of its width and height."""

    image_id: str
    features: Tensor  # (height, width, channels)
    boxes: Tensor  # (n, 4)
    labels: Tensor  # (n,), from 1: label 0 is the background
    is_difficult: Tensor  # (n,)


class Detections(NamedTuple):
    boxes: Tensor
    labels: Tensor
    scores: Tensor


@cache
def load_backbone() -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained(BACKBONE).eval()


@torch.no_grad()
def compute_features(image: Image.Image) -> Tensor:
    """The backbone's (height, width, channels) feature map, which spans the whole image."""
    width, height = (max(round(LONG_SIDE_PATCHES * s / max(image.size)), 1) for s in image.size)
    resized = image.convert("RGB").resize((width * PATCH_SIZE, height * PATCH_SIZE))
    pixels = (np.array(resized) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    output = load_backbone()(torch.tensor(pixels, dtype=torch.float32).permute(2, 0, 1)[None])
    return output.last_hidden_state[0, 1:].reshape(height, width, -1)


def load_cached(path: Path, compute: Callable[[], Any]) -> Any:
    """The array in the .npy file `path`, which `compute` provides if the file does not exist."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(partial_path := path.with_suffix(".partial.npy"), compute())
        partial_path.replace(path)
    return np.load(path)


def read_split(voc: Path, split: str, cache_directory: Path, classes: list[str]) -> list[Sample]:
    """The samples of a VOC split. Appends each new class name to `classes`."""

    def read_sample(image_id: str) -> Sample:
        with Image.open(voc / "JPEGImages" / f"{image_id}.jpg") as image:
            path = cache_directory / "features" / f"{image_id}.npy"
            features = load_cached(path, lambda: compute_features(image).half().numpy())
        rows = []
        for item in ElementTree.parse(voc / "Annotations" / f"{image_id}.xml").iterfind("object"):
            if (name := item.findtext("name", "")) not in classes:
                classes.append(name)
            x0, y0, x1, y1 = (
                float(item.findtext(f"bndbox/{tag}", ""))
                for tag in ("xmin", "ymin", "xmax", "ymax")
            )
            is_difficult = int(item.findtext("difficult", "0"))
            # VOC counts pixels from 1.
            rows.append([x0 - 1, y0 - 1, x1, y1, classes.index(name) + 1, is_difficult])
        table = torch.tensor(rows).reshape(-1, 6)
        boxes = table[:, :4] / torch.tensor(image.size * 2)
        return Sample(image_id, torch.tensor(features), boxes, table[:, 4].long(), table[:, 5] > 0)

    return list(map(read_sample, (voc / f"ImageSets/Main/{split}.txt").read_text().split()))


def reduce_channels(train: list[Sample], test: list[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Project both splits on the training split's principal components, with unit variance."""
    vectors = torch.cat([sample.features.flatten(0, 1)[::5] for sample in train]).float()
    mean, (variances, axes) = vectors.mean(0), torch.linalg.eigh(vectors.T.cov())
    projection = (axes / (variances + 1e-6).sqrt())[:, -CHANNEL_COUNT:]

    def project(sample: Sample) -> Sample:
        return sample._replace(features=(sample.features.float() - mean) @ projection)

    return list(map(project, train)), list(map(project, test))


def read_proposals(output: str | Path, samples: list[Sample], max_boxes: int) -> list[Tensor]:
    dataset = edgeboxes.open_dataset(output, max_boxes=max_boxes)
    images = (dataset.by_id(sample.image_id) for sample in samples)
    return [torch.tensor(i.boxes) / torch.tensor([i.width, i.height] * 2) for i in images]


def pool_regions(features: Tensor, boxes: Tensor) -> Tensor:
    """For each box, the mean feature in each bin, and the box's position and size."""

    def compute_weights(start: Tensor, stop: Tensor, cell_count: int) -> Tensor:
        """(boxes, bins, cells): each cell's fraction of each bin, along one axis."""
        edges = (start[:, None] + (stop - start)[:, None] * BIN_EDGES) * cell_count
        lengths = (edges[..., None] - torch.arange(cell_count)).clamp(0, 1).diff(dim=1)
        return lengths / lengths.sum(2, keepdim=True).clamp(min=1e-6)

    height, width, channel_count = features.shape
    rows = compute_weights(boxes[:, 1], boxes[:, 3], height) @ features.flatten(1)
    rows = rows.reshape(len(boxes), len(BIN_EDGES) - 1, width, channel_count)
    pooled = compute_weights(boxes[:, 0], boxes[:, 2], width)[:, None] @ rows
    return torch.cat([pooled.flatten(1), boxes, (boxes[:, 2:] - boxes[:, :2]).log()], 1)


def compute_iou(first: Tensor, second: Tensor) -> Tensor:
    starts = torch.maximum(first[:, None, :2], second[:, :2])
    overlap = (torch.minimum(first[:, None, 2:], second[:, 2:]) - starts).clamp(min=0).prod(2)
    first_area, second_area = ((b[:, 2:] - b[:, :2]).prod(1) for b in (first, second))
    return overlap / (first_area[:, None] + second_area - overlap)


def encode_deltas(boxes: Tensor, targets: Tensor) -> Tensor:
    size, target_size = boxes[:, 2:] - boxes[:, :2], targets[:, 2:] - targets[:, :2]
    shift = targets[:, :2] + target_size / 2 - boxes[:, :2] - size / 2
    return torch.cat([shift / size, (target_size / size).log()], 1) * DELTA_SCALE


def apply_deltas(boxes: Tensor, deltas: Tensor) -> Tensor:
    size, (shift, scale) = boxes[:, 2:] - boxes[:, :2], (deltas / DELTA_SCALE).split(2, 1)
    center, half_size = boxes[:, :2] + size * (0.5 + shift), size * scale.exp() / 2
    return torch.cat([center - half_size, center + half_size], 1).clamp(0, 1)


def iter_batches(samples: list[Sample], proposals: list[Tensor]) -> Iterator[list[Tensor]]:
    """One epoch of pooled features, labels and regression targets."""
    regions = []
    for sample, boxes in zip(samples, proposals, strict=True):
        if not len(sample.boxes):
            continue
        boxes = torch.cat([sample.boxes, boxes])
        boxes = boxes[torch.randperm(len(boxes))]
        iou, nearest = compute_iou(boxes, sample.boxes).max(1)
        foreground = (iou >= FOREGROUND_IOU).nonzero()[:MAX_FOREGROUND_REGIONS, 0]
        chosen = torch.cat([foreground, (iou < FOREGROUND_IOU).nonzero()[:, 0]])[:REGIONS_PER_IMAGE]
        boxes, nearest = boxes[chosen], nearest[chosen]
        labels = sample.labels[nearest] * (iou[chosen] >= FOREGROUND_IOU)
        deltas = encode_deltas(boxes, sample.boxes[nearest])
        regions.append((pool_regions(sample.features, boxes), labels, deltas))
    columns = [torch.cat(column) for column in zip(*regions, strict=True)]
    for indices in torch.randperm(len(columns[0])).split(BATCH_SIZE):
        yield [column[indices] for column in columns]


def train_head(
    samples: list[Sample], proposals: list[Tensor], class_count: int, seed: int
) -> nn.Module:
    """A network from pooled features to 4 box deltas and a logit for each label."""
    torch.manual_seed(seed)
    head = nn.Sequential(
        *(nn.LazyLinear(HIDDEN_SIZE), nn.ReLU(), nn.Dropout(DROPOUT)),
        *(nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE), nn.ReLU()),
        nn.Linear(HIDDEN_SIZE, 4 + 1 + class_count),
    )
    optimizer = torch.optim.AdamW(head.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCH_COUNT)
    for _ in range(EPOCH_COUNT):
        for inputs, labels, deltas in iter_batches(samples, proposals):
            outputs, is_foreground = head(inputs), labels > 0
            box_errors = (outputs[:, :4] - deltas)[is_foreground].abs()
            loss = nn.functional.cross_entropy(outputs[:, 4:], labels)
            optimizer.zero_grad()
            (loss + box_errors.sum() / len(labels)).backward()
            optimizer.step()
        schedule.step()
    return head.eval()


@torch.no_grad()
def detect_objects(head: nn.Module, pooled: Tensor, proposals: Tensor) -> Detections:
    outputs = head(pooled)
    probabilities = outputs[:, 4:].softmax(1)[:, 1:]
    rows, classes = (probabilities > MIN_SCORE).nonzero().T
    boxes, scores = apply_deltas(proposals, outputs[:, :4])[rows], probabilities[rows, classes]
    rectangles = torch.cat([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]], 1).double().numpy()
    indices = cv2.dnn.NMSBoxesBatched(rectangles, scores.numpy(), classes.tolist(), 0, NMS_IOU)
    kept = torch.tensor(np.array(indices, int))[:MAX_DETECTIONS]  # In order of score.
    return Detections(boxes[kept], classes[kept] + 1, scores[kept])


def compute_mean_ap(samples: list[Sample], detections: Sequence[Detections], iou: float) -> float:
    """PASCAL VOC's mean AP, over all recall points. Each image's detections are best first."""
    rows = []  # The label and score of each detection, and whether it is correct.
    for sample, (boxes, labels, scores) in zip(samples, detections, strict=True):
        ious = compute_iou(boxes, sample.boxes) * (labels[:, None] == sample.labels)
        best, nearest = nn.functional.pad(ious, (0, 1)).max(1)  # Padded for images with no object.
        matched = set()
        for label, score, is_match, index in zip(
            labels.tolist(), scores.tolist(), (best >= iou).tolist(), nearest.tolist(), strict=True
        ):
            if not (is_match and sample.is_difficult[index]):
                rows.append((label, score, is_match and index not in matched))
            if is_match:
                matched.add(index)
    table = np.array(sorted(rows, key=lambda row: -row[1])).reshape(-1, 3)
    object_labels = torch.cat([sample.labels[~sample.is_difficult] for sample in samples])
    average_precisions = []
    for label, object_count in zip(*np.unique(object_labels, return_counts=True), strict=True):
        is_correct = table[table[:, 0] == label, 2]
        precision = is_correct.cumsum() / np.arange(1, len(is_correct) + 1)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        average_precisions.append(envelope @ is_correct / object_count)
    return float(np.mean(average_precisions))


def evaluate_heads(
    heads: list[nn.Module], samples: list[Sample], proposals: list[Tensor]
) -> list[list[float]]:
    """The AP50 and AP75 of each head."""
    detections = []
    for sample, boxes in zip(samples, proposals, strict=True):
        pooled = pool_regions(sample.features, boxes)
        detections.append([detect_objects(head, pooled, boxes) for head in heads])
    return [
        [compute_mean_ap(samples, head_detections, iou) for iou in (0.5, 0.75)]
        for head_detections in zip(*detections, strict=True)
    ]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a Fast R-CNN head on proposals.")
    parser.add_argument("output", help="an edgeboxes output that contains both splits")
    parser.add_argument("voc", type=Path, help="the VOC directory that was the run's source")
    parser.add_argument("--train-split", default="train")
    parser.add_argument("--test-split", default="val")
    parser.add_argument("--max-boxes", type=int, default=100, help="proposals per image")
    parser.add_argument("--cache", type=Path, help="for the features (default: VOC/cache)")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    classes: list[str] = []
    cache_directory = options.cache or options.voc / "cache"
    train, test = reduce_channels(
        read_split(options.voc, options.train_split, cache_directory, classes),
        read_split(options.voc, options.test_split, cache_directory, classes),
    )
    train_proposals = read_proposals(options.output, train, options.max_boxes)
    test_proposals = read_proposals(options.output, test, options.max_boxes)
    head = train_head(train, train_proposals, len(classes), options.seed)
    [[ap50, ap75]] = evaluate_heads([head], test, test_proposals)
    print(f"AP50 {ap50:.3f}, AP75 {ap75:.3f}")


if __name__ == "__main__":
    main()

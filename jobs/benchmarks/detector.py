"""A Fast R-CNN head, trained on VOC `fit` and tested on `check`, with each method's proposals.

Backbone features, OpenCV's proposals and results are cached in $EDGEBOXES_BENCHMARK_CACHE, or else
in ~/.cache/edgeboxes-benchmarks.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import edgeboxes
from examples import train_detector
from examples.train_detector import Sample, load_cached
from jobs.benchmarks import opencv
from jobs.benchmarks.figures import report_figure

PRESETS = ("default", "fast")
BOX_COUNTS = (100, 1000)
SEEDS = (0, 1, 2)
METRICS = ("AP50", "AP75")


def run(data: Path) -> None:
    torch.set_num_threads(1)  # The results then do not depend on the core count.
    root = os.environ.get("EDGEBOXES_BENCHMARK_CACHE", "~/.cache/edgeboxes-benchmarks")
    cache, voc = Path(root, "detector").expanduser(), data / "voc2007"
    classes: list[str] = []
    train, test = train_detector.reduce_channels(
        *(train_detector.read_split(voc, split, cache, classes) for split in ("fit", "check"))
    )

    print(f"{'Mean of 3 seeds ± standard deviation':<40} Boxes {'AP50':>15} {'AP75':>15}")
    means = {}
    for method, proposals in iter_proposals(data, cache, train + test):
        for box_count in BOX_COUNTS:
            boxes = [image_boxes[:box_count] for image_boxes in proposals]
            measure = partial(measure_seeds, train, test, boxes, len(classes))
            results = load_cached(cache / "results" / f"{hash_inputs(boxes)}.npy", measure)
            means[method, box_count] = results.mean(0)
            cells = "".join(f"   {r.mean():.3f} ± {r.std(ddof=1):.3f}" for r in results.T)
            print(f"{method:<40}{box_count:>6}{cells}", flush=True)

    peers = [mean for (name, count), mean in means.items() if name not in PRESETS and count == 1000]
    for preset in PRESETS:
        for metric, ours, best in zip(METRICS, means[preset, 100], np.max(peers, 0), strict=True):
            name = f"{metric} with 100 boxes of {preset}, against 1,000 of a peer"
            report_figure(name, f"{ours:.3f}", f"≥ {best:.3f}", bool(ours >= best))


def iter_proposals(
    data: Path, cache: Path, samples: list[Sample]
) -> Iterator[tuple[str, list[Tensor]]]:
    """Each method's name, and its first 1,000 boxes for each sample."""
    voc = data / "voc2007"
    peers: list[tuple[str, str, Callable[[Path], opencv.Boxes]]] = [
        ("OpenCV Selective Search", "selective-search", opencv.run_selective_search),
        ("OpenCV Edge Boxes", "opencv-edge-boxes", opencv.EdgeBoxes(data)),
    ]
    for name, directory, propose in peers:
        proposals = []
        for sample in samples:
            path = voc / "JPEGImages" / f"{sample.image_id}.jpg"
            cache_path = cache / "proposals" / directory / f"{sample.image_id}.npy"
            boxes = load_cached(cache_path, partial(propose, path))
            with Image.open(path) as image:
                proposals.append((torch.tensor(boxes) / torch.tensor(image.size * 2)).clamp(0, 1))
        yield name, proposals
    for preset in PRESETS:
        with tempfile.TemporaryDirectory() as output:
            edgeboxes.run(voc, output, split="trainval", preset=preset, workers=1)
            yield preset, train_detector.read_proposals(output, samples, max(BOX_COUNTS))


def measure_seeds(
    train: list[Sample], test: list[Sample], proposals: list[Tensor], class_count: int
) -> list[list[float]]:
    """The AP50 and AP75 of each seed. `proposals` is for `train`, followed by `test`."""
    heads = [
        train_detector.train_head(train, proposals[: len(train)], class_count, s) for s in SEEDS
    ]
    return train_detector.evaluate_heads(heads, test, proposals[len(train) :])


def hash_inputs(proposals: list[Tensor]) -> str:
    """A cache key that changes with the proposals, the seeds and the detector's code."""
    digest = hashlib.sha256(Path(train_detector.__file__).read_bytes() + bytes(SEEDS))
    for boxes in proposals:
        digest.update(boxes.numpy().tobytes())
    return digest.hexdigest()[:16]

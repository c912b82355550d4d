"""Speed and recall of each preset, and of the core alone, beside OpenCV."""

from pathlib import Path

import cv2
import numpy as np

import edgeboxes
from edgeboxes.evaluation.recall import compute_iou_matrix
from edgeboxes.parameters import PRESETS
from jobs.benchmarks import opencv
from jobs.benchmarks.figures import report_figure
from jobs.benchmarks.race import (
    Labelled,
    Method,
    compare_methods,
    make_method,
    print_table,
    read_coco,
    read_voc_check,
)

# The speed targets are higher on processors with 8-bit dot products.
HAS_VNNI = "vnni" in Path("/proc/cpuinfo").read_text()
_TARGET_METRICS = ("speed", "R@0.7", "AR", "AR100", "AR10", "First")
_TARGET_ROWS = {
    "default": (26 if HAS_VNNI else 15, 0.885, 0.735, 0.57, 0.37, 0.63),
    "fast": (55 if HAS_VNNI else 33, 0.84, 0.685, 0.52, 0.34, 0.60),
}
TARGETS = {
    **{name: dict(zip(_TARGET_METRICS, row, strict=True)) for name, row in _TARGET_ROWS.items()},
    "objects": {"R10@0.5": 0.56},
    "paper-50": {"R@0.5": 0.96},
    "paper-70": {"R@0.7": 0.795, "AR": 0.611},
    "default, gradient edges": {"AR": 0.658, "AR100": 0.486},
}
COCO_TARGETS = {"default": {"AR": 0.485, "AR100": 0.315}, "fast": {"AR": 0.40, "AR100": 0.26}}
TILE, TILES = (200, 150), 16  # The mosaic has this many on a side.


def run(data: Path) -> None:
    peer, images = opencv.EdgeBoxes(data), read_voc_check(data)
    presets = {name: make_method(preset=name) for name in PRESETS}
    variants: dict[str, Method] = {
        "default, no seeds": make_method(descriptors="none"),
        "default, gradient edges": make_method(edges="gradient"),
        "default, forest edges": make_method(edges=data / "forest.yml.gz"),
    }
    voc_table = print_table(
        "VOC check, JPEG file to boxes",
        compare_methods({"OpenCV": peer, **presets, **variants}, images),
    )
    cores: dict[str, Method] = {
        "OpenCV": opencv.boxes_from_maps,
        "paper-70": lambda maps: edgeboxes.boxes_from_edges(*maps, preset="paper-70").boxes,
    }
    maps = [(peer.compute_edge_maps(image), annotated) for image, annotated in images]
    baseline, core = print_table("VOC check, same edge maps", compare_methods(cores, maps)).values()
    methods: dict[str, Method] = {
        "OpenCV": peer,
        **{name: presets[name] for name in ("default", "fast")},
    }
    coco_table = print_table("COCO, JPEG file to boxes", compare_methods(methods, read_coco(data)))

    print()
    for method, targets in TARGETS.items():
        for name, target in targets.items():
            _report_minimum(f"{method}: {name}", voc_table[method][name], target)
    looser = max(voc_table[name]["R@0.9"] for name in ("paper-50", "paper-70"))
    _report_minimum("paper-90: R@0.9", voc_table["paper-90"]["R@0.9"], looser)
    _report_minimum("Core: speed", core["speed"], 10)
    for name in ("R@0.7", "AR"):
        _report_minimum(f"Core: {name} less OpenCV's", core[name] - baseline[name], -0.01)
    for method, targets in COCO_TARGETS.items():
        for name, target in targets.items():
            _report_minimum(f"{method} on COCO: {name}", coco_table[method][name], target)
    _report_minimum(
        "Mosaic, objects of 20 to 56 pixels: R@0.5", compute_mosaic_recall(images), 0.616
    )


def compute_mosaic_recall(images: Labelled) -> float:
    """Small objects in a large image, made of photographs reduced to tiles."""
    tiles, objects = [], []
    for index, (path, annotated) in enumerate(images[: TILES**2]):
        rgb = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
        tiles.append(cv2.resize(rgb, TILE, interpolation=cv2.INTER_AREA))
        scale, corner = (
            np.divide(TILE, rgb.shape[1::-1]),
            np.multiply(divmod(index, TILES)[::-1], TILE),
        )
        objects.append(annotated.boxes[~annotated.ignored] * np.tile(scale, 2) + np.tile(corner, 2))
    mosaic = np.vstack([np.hstack(tiles[i : i + TILES]) for i in range(0, len(tiles), TILES)])
    boxes = np.vstack(objects)
    sizes = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(axis=1))
    proposals = edgeboxes.propose(mosaic, box_size=(16, 64), max_boxes=10_000).boxes
    return float(
        (
            compute_iou_matrix(boxes[(sizes >= 20) & (sizes <= 56)], proposals).max(axis=1) >= 0.5
        ).mean()
    )


def _report_minimum(name: str, value: float, target: float) -> None:
    report_figure(name, f"{value:.3f}", f"≥ {target:.3g}", value >= target)

"""Fit the teacher's objectness on the labels of annotated images. See docs/networks.md.

python jobs/fit_objectness.py labels --dataset VOC/JPEGImages VOC fit
"""

import argparse
import json
from pathlib import Path

from PIL import Image

from edgeboxes.errors import UsageError
from edgeboxes.evaluation.recall import compute_iou_matrix
from edgeboxes.training.annotated import read_annotated_files
from edgeboxes.training.labels import list_label_files, read_labels
from edgeboxes.training.objectness import COEFFICIENTS_PATH, fit_objectness


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit the coefficients of the objectness.")
    parser.add_argument("labels", type=Path, nargs="+", help="written by jobs/label_images.py")
    parser.add_argument(
        "--dataset", nargs="+", action="append", required=True, help="IMAGES ANNOTATIONS [SPLIT]"
    )
    parser.add_argument("--output", type=Path, default=COEFFICIENTS_PATH, help="default: package's")
    options = parser.parse_args()
    try:
        files = {file.path.name: file for file in read_annotated_files(options.dataset)}
        paths = [path for directory in options.labels for path in list_label_files(directory)]
    except (UsageError, ValueError) as error:
        parser.error(str(error))

    images, best_ious, weights = [], [], []
    for labels in (each for path in paths for each in read_labels(path)):
        if file := files.get(Path(labels.name).name):
            with Image.open(file.path) as image:
                scale = [image.width / labels.width, image.height / labels.height] * 2
            ious = compute_iou_matrix(labels.boxes * scale, file.objects.boxes)
            images.append(labels)
            best_ious.append(ious.max(axis=1, initial=0))
            weights.append(file.weight)
    if not images:
        parser.error("no labelled image has the file name of an annotated image")
    coefficients = fit_objectness(images, best_ious, weights)
    options.output.write_text(json.dumps(coefficients, indent=1) + "\n")
    print(f"fitted on {len(images):,} images")


if __name__ == "__main__":
    main()

"""The annotated images on which the objectness and ranking coefficients are fitted."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from edgeboxes.annotations import Objects, read_annotations
from edgeboxes.errors import UsageError


class AnnotatedFile(NamedTuple):
    path: Path
    objects: Objects
    weight: float  # In a fit. A smaller dataset's images weigh more.


def read_annotated_files(datasets: Sequence[Sequence[str]]) -> list[AnnotatedFile]:
    """Each dataset is an image directory, a COCO file or VOC directory, and a VOC split if any."""
    files = []
    for dataset in datasets:
        if len(dataset) not in (2, 3):
            raise UsageError(f"--dataset takes IMAGES ANNOTATIONS [SPLIT], not {' '.join(dataset)}")
        directory, annotations, *split = dataset
        images = read_annotations(annotations, split[0] if split else None).images
        weight = (1000 / len(images)) ** 0.5
        files += [
            AnnotatedFile(Path(directory, image.file_name), image.objects, weight)
            for image in images
            if image.objects
        ]
    return files

"""Ultralytics' labels directory: one text file of `0 cx cy w h` lines per image, and a YAML file.

Ultralytics and FiftyOne find an image's label file by replacing the last `/images/` of its path
with `/labels/`.
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import yaml

from edgeboxes.annotations.names import has_image_suffix
from edgeboxes.exporting.base import ExportedImage, Exporter
from edgeboxes.exporting.ids import to_relative_path
from edgeboxes.exporting.records import ExportRecord, RecordTable
from edgeboxes.exporting.serialization import format_rows
from edgeboxes.fs import parse_location
from edgeboxes.matching import get_full_path

_YAML_NAME = "dataset.yaml"  # FiftyOne's default.
_TO_CENTER_AND_SIZE = np.array([[0.5, 0, -1, 0], [0, 0.5, 0, -1], [0.5, 0, 1, 0], [0, 0.5, 0, 1]])
_SPLIT_PATTERN = re.compile(r"(train|val|test)(?:ing|id|idation)?\d*(?:/|$)")


class YoloExporter(Exporter):
    loader = "opencv"
    is_dataset = True
    is_directory = True
    duplicate_id_hint = "yolo names a label file after its image, so rename one and run again"

    # Whether the destination is where Ultralytics looks for the labels of the source's images.
    _is_beside_images = False
    # Whether it stands for the whole dataset, because the images are in several `images`.
    _is_dataset_root = False

    def get_ids(self, records: RecordTable) -> Iterator[str]:
        """Each label file's path within the destination."""
        prefix = f"{self.destination.uri}/"

        def get_expected_path(record: ExportRecord) -> str:
            return _to_label_path(self._get_image_path(record))

        if all(get_expected_path(r).startswith(prefix) for r in records if not r.problem):
            self._is_beside_images = True
            return (to_relative_path(get_expected_path(r).removeprefix(prefix)) for r in records)

        def iter_names() -> Iterator[str]:
            return (f"/{to_relative_path(record.file_name)}" for record in records)

        # The part of each name that ends with its last `/images/`, which may be empty.
        heads = ("".join(name.rpartition("/images/")[:2]) for name in iter_names())
        first_head = next(heads)
        self._is_dataset_root = any(head != first_head for head in heads)
        start = 1 if self._is_dataset_root else len(first_head) or 1
        return (_to_label_path(name)[start:] for name in iter_names())

    def _get_image_path(self, record: ExportRecord) -> str:
        path = get_full_path(record.key, self.get_source(record))
        return posixpath.normpath(path) if path.startswith("/") else path

    def write(self, path: Path, records: RecordTable, images: Iterator[ExportedImage]) -> None:
        current_directory = None
        for record, proposals, _ in images:
            if (directory := posixpath.dirname(str(record.id))) != current_directory:
                (path / directory).mkdir(parents=True, exist_ok=True)
                current_directory = directory
            boxes = proposals.boxes @ _TO_CENTER_AND_SIZE / ((record.width, record.height) * 2)
            text = format_rows("0 %.7f %.7f %.7f %.7f\n", "", *boxes.T)
            # Exclusive creation detects ids that collide on a case-insensitive file system.
            with open(f"{path}/{record.id}", "xb") as file:  # noqa: PTH123
                file.write(text.encode())
        self._write_yaml(path, records)

    def _write_yaml(self, path: Path, records: RecordTable) -> None:
        uri = self.destination.uri
        image_root = "../images"
        if "/labels/" in f"{uri}/":
            image_root = posixpath.relpath(_replace_last(f"/{uri}/", "labels", "images"), f"/{uri}")
        splits = self._group_directories(records, image_root)

        if not self._is_beside_images:
            directory = posixpath.normpath(f"{self.destination.name}/{min(splits.values())[0]}")
            self.notes.append(
                f"{_YAML_NAME} expects a copy of the exported images in {directory}: Ultralytics "
                "finds labels only in a directory `labels` beside the directory `images`."
            )
        elif self.destination.is_local and self._count_images(splits) != len(records):
            # Ultralytics would train on the images that have no label file as backgrounds.
            splits = {
                split: [self._write_image_list(path, records, split, directories)]
                for split, directories in splits.items()
            }

        # Ultralytics requires both `train` and `val`, and resolves a relative `path` elsewhere.
        splits = dict.fromkeys(("train", "val"), splits.get("train", min(splits.values()))) | splits
        content: dict[str, object] = {"path": uri} if self.destination.is_local else {}
        content |= {
            split: paths[0] if len(paths) == 1 else [*paths] for split, paths in splits.items()
        }
        content["names"] = {0: "object"}
        (path / _YAML_NAME).write_text(yaml.safe_dump(content, sort_keys=False), "ascii")

    def _group_directories(self, records: RecordTable, image_root: str) -> dict[str, list[str]]:
        """The image directories of each split, relative to the destination."""
        splits = defaultdict(set)
        for record in records:
            label_path = str(record.id)
            match = _SPLIT_PATTERN.match(label_path)
            head, separator, _ = f"./{label_path}".rpartition("/labels/")
            if self._is_dataset_root and separator:
                splits[match[1] if match else "train"].add(f"{head}/images")
            elif match:
                splits[match[1]].add(f"{image_root}/{match[0].rstrip('/')}")
            else:
                return {"train": [image_root]}
        return {split: sorted(directories) for split, directories in sorted(splits.items())}

    def _resolve_directory(self, directory: str) -> str:
        return posixpath.normpath(f"{self.destination.uri}/{directory}")

    def _count_images(self, splits: dict[str, list[str]]) -> int:
        return sum(
            has_image_suffix(info.name)
            for directories in splits.values()
            for directory in directories
            for info in parse_location(self._resolve_directory(directory)).walk()
        )

    def _write_image_list(
        self, path: Path, records: RecordTable, split: str, directories: list[str]
    ) -> str:
        prefixes = tuple(f"{self._resolve_directory(directory)}/" for directory in directories)
        image_paths = filter(lambda p: p.startswith(prefixes), map(self._get_image_path, records))
        name = f"{split}.images.txt"
        with (path / name).open("xb") as file:
            file.writelines(os.fsencode(f"{image_path}\n") for image_path in image_paths)
        return name


def _replace_last(path: str, old_directory: str, new_directory: str) -> str:
    return f"/{new_directory}/".join(path.rsplit(f"/{old_directory}/", 1))


def _to_label_path(image_path: str) -> str:
    return posixpath.splitext(_replace_last(image_path, "images", "labels"))[0] + ".txt"


EXPORTER = YoloExporter

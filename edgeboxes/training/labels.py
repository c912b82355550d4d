"""Label files: Parquet, with one row for each mask."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

Polygon = NDArray[np.int32]  # (n, 2): pixel indices x, y
_GEOMETRY = ("name", "width", "height", "x", "y")


@dataclass(frozen=True)
class ImageLabels:
    name: str
    width: int
    height: int
    polygons: list[list[Polygon]]  # For each mask.
    features: dict[str, NDArray[np.float32]]  # One value for each mask.

    @cached_property
    def boxes(self) -> NDArray[np.float32]:
        """(n, 4) `x0, y0, x1, y1`."""
        vertices = (np.concatenate(mask) for mask in self.polygons)
        return np.array([[*each.min(0), *each.max(0) + 1] for each in vertices], np.float32)


def write_labels(images: Sequence[ImageLabels], path: Path) -> None:
    """Write atomically, so that a file that exists is complete."""
    tables = []
    for image in images:
        count = len(image.polygons)
        columns = {key: [getattr(image, key)] * count for key in _GEOMETRY[:3]}
        for axis, key in enumerate("xy"):
            columns[key] = [[each[:, axis] for each in mask] for mask in image.polygons]
        features = {key: values.astype(np.float16) for key, values in image.features.items()}
        tables.append(pa.table(columns | features))
    partial = path.with_suffix(".partial")
    pq.write_table(
        pa.concat_tables(tables) if tables else pa.table({key: [] for key in _GEOMETRY}),
        partial,
        compression="zstd",
        use_dictionary=["name"],
        column_encoding={f"{key}.list.element.list.element": "DELTA_BINARY_PACKED" for key in "xy"},
    )
    partial.replace(path)


def list_label_files(directory: Path) -> list[Path]:
    paths = sorted(directory.glob("*.parquet"))
    if not paths:
        raise ValueError(f"{directory} contains no label file: run jobs/label_images.py first")
    return paths


def read_labels(path: Path) -> Iterator[ImageLabels]:
    table = pq.read_table(path)
    if not len(table):
        return
    xs, ys = (table[key].combine_chunks() for key in "xy")
    vertices = np.column_stack([each.flatten().flatten().to_numpy() for each in (xs, ys)])
    polygons = np.split(vertices, xs.flatten().offsets.to_numpy()[1:-1])
    offsets = xs.offsets.to_numpy()
    features = {
        key: table[key].to_numpy().astype(np.float32)
        for key in table.column_names
        if key not in _GEOMETRY
    }
    starts = np.sort(np.unique(table["name"].to_numpy(), return_index=True)[1]).tolist()
    for start, stop in zip(starts, [*starts[1:], len(table)], strict=True):
        name, width, height = (table[key][start].as_py() for key in _GEOMETRY[:3])
        masks = [polygons[offsets[row] : offsets[row + 1]] for row in range(start, stop)]
        rows = {key: values[start:stop] for key, values in features.items()}
        yield ImageLabels(name, width, height, masks, rows)

"""Pickles, JSON and lines of numbers, for the exporters."""

import pickle
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from edgeboxes.exporting.base import ExportedImage
from edgeboxes.exporting.records import RecordTable


def collect_columns(
    records: RecordTable,
    images: Iterable[ExportedImage],
    convert_boxes: Callable[[NDArray], NDArray] = np.asarray,
) -> tuple[list[Any], list[Any], list[Any]]:
    """The ids, boxes and scores in file order, for the formats that trainers load into memory."""
    boxes: list[Any] = [None] * len(records)
    scores = boxes.copy()
    for record, proposals, _ in images:
        boxes[record.position] = convert_boxes(proposals.boxes)
        scores[record.position] = proposals.scores
    return [record.id for record in records], boxes, scores


class _PortablePickler(pickle.Pickler):
    """Refers to `numpy` only. NumPy 2's own pickles import `numpy._core`, which NumPy 1 lacks."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return NotImplemented
        # A bytearray makes the loaded array writable: pcl.pytorch clips it in place.
        return np.ndarray, (value.shape, value.dtype.str, bytearray(value.tobytes()))


def write_pickle(path: Path, content: object) -> None:
    with path.open("wb") as file:
        pickler = _PortablePickler(file, protocol=4)  # The newest that Python 3.7 reads.
        pickler.fast = True  # The memo would keep a copy of every array, here and in the loader.
        pickler.dump(content)


def to_xywh(boxes: NDArray[np.float32]) -> tuple[NDArray[np.int64], ...]:
    """Four columns of integers, which format faster than floats. Boxes are in whole pixels."""
    x0, y0, x1, y1 = boxes.T.astype(np.int64)
    return x0, y0, x1 - x0, y1 - y0


def format_rows(template: str, separator: str, *columns: NDArray[Any]) -> str:
    """Apply a `%` template to each row of `columns`, in one call, which is several times faster."""
    values = zip(*(column.tolist() for column in columns), strict=True)
    return separator.join([template] * len(columns[0])) % tuple(chain.from_iterable(values))


def write_json_items(file: IO[str], items: Iterable[str], brackets: str = "[]") -> None:
    """Write a JSON array or object from its encoded `items`, omitting empty strings."""
    file.write(brackets[0])
    file.writelines("," + item if index else item for index, item in enumerate(filter(None, items)))
    file.write("\n" + brackets[1])

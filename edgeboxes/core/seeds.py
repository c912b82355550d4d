"""The network's seed boxes: decoding them, choosing the best, and their support for a candidate.

Every cell of a pyramid predicts one box with a score. The seeds that could overlap a box closely
are in the cells near its centre, at the levels that match its size, so no other cell is visited.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeboxes.core.jit import Floats, Ints, fast_max, fast_min, inlined, kernel, uintp
from edgeboxes.core.nms import FloatBox, compute_float_area, compute_intersection, get_column

SCORE, CONFIDENCE = 4, 5  # The rows of `SeedGrid.cells` after the four sides.
SUPPORT_NAMES = ("sum of score * IoU^8", "sum of confidence * IoU^4", "sum of scores")
_WINDOW = 3  # Cells visited along each axis.
_MAX_SIZE_IN_STRIDES = 7.5
_FINE_LEVEL_COUNT, _FIRST_COARSE_LEVEL = 3, 1
_ZERO, _HALF = np.float32(0), np.float32(0.5)


class SeedGrid(NamedTuple):
    cells: Floats  # (6, n): x0, y0, x1, y1, score and confidence, level by level in row-major order
    levels: Ints  # (levels, 3): the index of the first cell, and the row and column counts
    strides: Floats  # (levels, 2): along x and y, in pixels
    areas: Floats  # (levels, 2): the range of box areas for which a level is visited


def decode_seeds(
    outputs: Sequence[NDArray[np.uint8]],
    strides: Sequence[int],
    distances: Floats,
    probabilities: Floats,
    size: tuple[int, int],
) -> SeedGrid:
    """From each level's rows × columns × 6 bytes, and the tables of what the bytes stand for."""
    grid = _decode_levels(tuple(outputs), tuple(strides), distances, probabilities, size)
    return SeedGrid(*grid, _compute_area_ranges(tuple(strides)))


@cache
def _compute_area_ranges(strides: tuple[int, ...]) -> Floats:
    """Every area is in the ranges of two levels."""
    limits = [(_MAX_SIZE_IN_STRIDES * stride) ** 2 for stride in strides[:-2]]
    return np.column_stack([[0, 0, *limits], [*limits, np.inf, np.inf]]).astype(np.float32)


def merge_seeds(fine: SeedGrid, coarse: SeedGrid, x_scale: float, y_scale: float) -> SeedGrid:
    """The small seeds of `fine`, and the large ones of `coarse`, predicted at another size.

    The scales convert the pixels of `coarse` to those of `fine`.
    """
    factors = np.array([x_scale, y_scale, x_scale, y_scale, 1, 1], np.float32)
    stop, start = fine.levels[_FINE_LEVEL_COUNT, 0], coarse.levels[_FIRST_COARSE_LEVEL, 0]
    kept, added = slice(_FINE_LEVEL_COUNT), slice(_FIRST_COARSE_LEVEL, None)
    return SeedGrid(
        np.hstack([fine.cells[:, :stop], coarse.cells[:, start:] * factors[:, None]]),
        np.vstack(
            [fine.levels[kept], coarse.levels[added] + np.array([stop - start, 0, 0], np.int32)]
        ),
        np.vstack([fine.strides[kept], coarse.strides[added] * factors[:2]]),
        np.vstack([fine.areas[kept], coarse.areas[added] * factors[:2].prod()]),
    )


@kernel
def _decode_levels(
    outputs: tuple[NDArray[np.uint8], ...],
    strides: tuple[int, ...],
    distances: Floats,
    probabilities: Floats,
    size: tuple[int, int],
) -> tuple[Floats, Ints, Floats]:
    levels, count = np.empty((len(outputs), 3), np.int32), 0
    for level in range(len(outputs)):
        rows, columns, _ = outputs[level].shape
        levels[level, 0], levels[level, 1], levels[level, 2] = count, rows, columns
        count += rows * columns
    cells, float_strides = np.empty((6, count), np.float32), np.empty((len(outputs), 2), np.float32)
    width, height, i = np.float32(size[0]), np.float32(size[1]), 0
    for level in range(len(outputs)):
        output, stride = outputs[level], np.float32(strides[level])
        float_strides[level, 0] = float_strides[level, 1] = stride
        for row in range(output.shape[0]):
            y = (np.float32(row) + _HALF) * stride
            for column in range(output.shape[1]):
                x, n = (np.float32(column) + _HALF) * stride, uintp(i)
                cells[0, n] = fast_max(x - stride * distances[output[row, column, 0]], _ZERO)
                cells[1, n] = fast_max(y - stride * distances[output[row, column, 1]], _ZERO)
                cells[2, n] = fast_min(x + stride * distances[output[row, column, 2]], width)
                cells[3, n] = fast_min(y + stride * distances[output[row, column, 3]], height)
                for channel in (SCORE, CONFIDENCE):
                    cells[channel, n] = probabilities[output[row, column, channel]]
                i += 1
    return cells, levels, float_strides


def select_seeds(seeds: SeedGrid, is_allowed: NDArray[np.bool_] | bool, count: int) -> Floats:
    """The (n, 4) boxes of the `count` allowed seeds with the highest scores."""
    # Unique integer keys sort identically on every processor, whereas tied floats do not.
    bits = (seeds.cells[SCORE] * is_allowed).view(np.int32).astype(np.int64)
    keys = np.sort(bits << 32 | np.arange(len(bits)))[::-1][:count]
    return np.ascontiguousarray(seeds.cells[:4].T[keys[keys >> 32 > 0] & 0xFFFFFFFF])


@inlined
def _find_nearest_cells(seeds: SeedGrid, level: int, box: FloatBox) -> tuple[int, int, int, int]:
    """The first cell's index, the row length, and the row and column counts of the window."""
    if not seeds.areas[level, 0] < compute_float_area(box) <= seeds.areas[level, 1]:
        return 0, 0, 0, 0
    first, rows, columns = seeds.levels[level, 0], seeds.levels[level, 1], seeds.levels[level, 2]
    column = int((box[0] + box[2]) * _HALF / seeds.strides[level, 0]) - _WINDOW // 2
    row = int((box[1] + box[3]) * _HALF / seeds.strides[level, 1]) - _WINDOW // 2
    column, row = max(min(column, columns - _WINDOW), 0), max(min(row, rows - _WINDOW), 0)
    return first + row * columns + column, columns, min(rows, _WINDOW), min(columns, _WINDOW)


@inlined
def _compute_iou(a: FloatBox, b: FloatBox) -> np.float32:
    intersection = compute_intersection(a, b)
    return intersection / (compute_float_area(a) + compute_float_area(b) - intersection)


@kernel
def average_seeds(seeds: SeedGrid, boxes: Floats) -> Floats:
    """Each box as the weighted mean of the seeds that agree with it, which is more accurate."""
    cells, averaged = seeds.cells, np.empty_like(boxes)
    for i in range(len(boxes)):
        box = boxes[i, 0], boxes[i, 1], boxes[i, 2], boxes[i, 3]
        total = np.float32(1e-9)
        x0, y0, x1, y1 = box[0] * total, box[1] * total, box[2] * total, box[3] * total
        for level in range(len(seeds.levels)):
            start, row_length, rows, columns = _find_nearest_cells(seeds, level, box)
            for row in range(rows):
                for column in range(columns):
                    n = uintp(start + row * row_length + column)
                    seed = get_column(cells, n)
                    iou = _compute_iou(box, seed)
                    iou4 = (iou * iou) * (iou * iou)
                    weight = cells[SCORE, n] * iou4 * iou4
                    total += weight
                    x0, y0 = x0 + weight * seed[0], y0 + weight * seed[1]
                    x1, y1 = x1 + weight * seed[2], y1 + weight * seed[3]
        for side, value in enumerate((x0, y0, x1, y1)):
            averaged[i, side] = value / total
    return averaged


@kernel
def compute_seed_support(seeds: SeedGrid, boxes: Ints) -> Floats:
    """(len(SUPPORT_NAMES), n): how strongly the nearby seeds agree with each box."""
    cells, support = seeds.cells, np.empty((len(SUPPORT_NAMES), len(boxes)), np.float32)
    for i in range(len(boxes)):
        box = (
            np.float32(boxes[i, 0]),
            np.float32(boxes[i, 1]),
            np.float32(boxes[i, 2]),
            np.float32(boxes[i, 3]),
        )
        score_sum = confidence_sum = total = _ZERO
        for level in range(len(seeds.levels)):
            start, row_length, rows, columns = _find_nearest_cells(seeds, level, box)
            for row in range(rows):
                for column in range(columns):
                    n = uintp(start + row * row_length + column)
                    iou = _compute_iou(box, get_column(cells, n))
                    iou4 = (iou * iou) * (iou * iou)
                    score, confidence = cells[SCORE, n], cells[CONFIDENCE, n]
                    score_sum += score * iou4 * iou4
                    confidence_sum += confidence * iou4
                    total += score
        for k, value in enumerate((score_sum, confidence_sum, total)):
            support[k, i] = value
    return support

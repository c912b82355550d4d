"""The sliding-window search (section 3.4 of the paper)."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeboxes.core.jit import Floats, Ints, fast_max, kernel, uintp
from edgeboxes.core.score import Candidates, Scorer, compute_box_score, score_boxes
from edgeboxes.core.thin_edges import MAX_SIDE

MIN_SIDE = 3  # Nothing is strictly inside a thinner box.
_MIN_STRIDE = 2.0


class Axis(NamedTuple):
    starts: Ints
    before: Ints  # [v] is the number of windows that start before v.


def compute_step_fraction(alpha: float) -> float:
    """The shift, as a fraction of the side, at which a window overlaps itself by `alpha`."""
    return (1 - alpha) / (1 + alpha)


@lru_cache(maxsize=1024)
def list_window_shapes(
    width: int, height: int, alpha: float, sizes: tuple[float, float], max_aspect: float
) -> NDArray[np.int64]:
    """(n, 2) widths and heights whose neighbours overlap by `alpha`, largest first.

    `sizes` are the minimum and maximum square root of their area.
    """
    w, h = np.minimum(_list_unclipped_shapes(alpha, sizes, max_aspect), (width, height)).T
    # One number for each shape, by which equal ones are merged and all are sorted.
    order = np.unique((-w * h << 32 | w << 16 | h)[np.minimum(w, h) >= MIN_SIDE])
    return np.column_stack([order >> 16 & 0xFFFF, order & 0xFFFF])


@lru_cache(maxsize=16)
def _list_unclipped_shapes(
    alpha: float, sizes: tuple[float, float], max_aspect: float
) -> NDArray[np.int64]:
    """The shapes for an image of any size."""
    aspect_step = (1 + alpha) / (2 * alpha)
    aspect_step_count = math.ceil(math.log(max_aspect) / (2 * math.log(aspect_step)))
    stretches = np.minimum(aspect_step ** np.arange(aspect_step_count + 1), math.sqrt(max_aspect))
    stretches = np.concatenate([stretches, 1 / stretches[1:]])
    min_size, max_size = sizes[0], min(sizes[1], MAX_SIDE)
    steps = max(math.ceil(2 * math.log(min_size / max_size) / math.log(alpha)), 0)
    sides = np.minimum(min_size * alpha ** (-np.arange(steps + 1) / 2), max_size)[:, None]
    return np.rint([sides * stretches, sides / stretches]).astype(np.int64).reshape(2, -1).T


def find_best_windows(
    scorer: Scorer,
    shapes: NDArray[np.int64],
    *,
    alpha: float,
    min_score: float,
    count: int,
    peak_preference: float,
) -> Candidates:
    """The `count` windows of the highest priority that score above `min_score`.

    A window's priority is its score, lowered by `peak_preference` where a neighbour scores higher:
    refinement would probably take both to the same box.
    """
    boxes, enclosed = _scan_windows(
        scorer, shapes, compute_step_fraction(alpha), min_score, count, peak_preference
    )
    return Candidates(boxes, enclosed, score_boxes(scorer, boxes, enclosed))


@kernel
def _make_axis(length: int, side: int, fraction: float) -> Axis:
    """Spread windows evenly from one end of an axis to the other."""
    gaps = math.ceil((length - side) / max(side * fraction, _MIN_STRIDE))
    stride = (length - side) / max(gaps, 1)
    starts, before = np.empty(gaps + 1, np.int32), np.zeros(length + 1, np.int32)
    for k in range(gaps + 1):
        starts[k] = int(k * stride + 0.5)
        before[uintp(starts[k] + 1)] += 1
    total = 0
    for v in range(length + 1):
        total += before[v]
        before[v] = total
    return Axis(starts, before)


@kernel
def _keep_best_windows(
    boxes: Ints, enclosed: Ints, scores: Floats, window_count: int, count: int
) -> np.float32:
    """Move the best `count` windows to the front, in order, and return the lowest score kept."""
    # Positive floats sort as their bits do, so the cut-off is found bit by bit.
    bits = scores.view(np.int32)
    cut = above = np.int32(0)
    for bit in range(30, -1, -1):
        trial, reached_count = np.int32(cut | 1 << bit), np.int32(0)
        for i in range(window_count):
            reached_count = np.int32(reached_count + (bits[uintp(i)] >= trial))
        if reached_count >= count:
            cut = trial
        else:
            above = reached_count
    ties, kept_count, lowest = count - above, 0, np.float32(np.inf)
    for i in range(window_count):
        keep = bits[i] > cut
        if bits[i] == cut and ties > 0:
            keep, ties, lowest = True, ties - 1, scores[i]
        for side in range(4):
            boxes[uintp(kept_count), side] = boxes[i, side]
        enclosed[uintp(kept_count)], scores[uintp(kept_count)] = enclosed[i], scores[i]
        kept_count += keep
    return lowest


@kernel
def _score_windows(
    scorer: Scorer, w: int, h: int, x_axis: Axis, y_axis: Axis
) -> tuple[Ints, Floats]:
    """Σ w·m for every window of one shape, and their scores within a frame of zeros."""
    integral, per_mass = scorer.integral, scorer.per_mass
    bounds, mass = scorer.rectangles
    (xs, before_x), (ys, before_y) = x_axis, y_axis

    # The windows that contain a rectangle form a block, which is four writes to a difference table.
    # An empty block's writes cancel.
    table = np.zeros((len(ys) + 1, len(xs) + 1), np.int32)
    for i in range(len(mass)):
        right, bottom = before_x[uintp(bounds[i, 0])], before_y[uintp(bounds[i, 1])]
        left = min(before_x[uintp(max(bounds[i, 2] + 2 - w, 0))], right)
        top = min(before_y[uintp(max(bounds[i, 3] + 2 - h, 0))], bottom)
        table[uintp(top), uintp(left)] += mass[i]
        table[uintp(top), uintp(right)] -= mass[i]
        table[uintp(bottom), uintp(left)] -= mass[i]
        table[uintp(bottom), uintp(right)] += mass[i]

    scores = np.zeros((len(ys) + 2, len(xs) + 2), np.float32)
    for row in range(len(ys)):
        total, y = 0, ys[row]
        for column in range(len(xs)):
            table[uintp(row + 1), column] += table[row, column]
            total += table[row, column]
            table[row, column] = total
            box = (xs[column], y, xs[column] + w, y + h)
            scores[uintp(row + 1), uintp(column + 1)] = compute_box_score(
                integral, per_mass, total, box
            )
    return table, scores


@kernel
def _scan_windows(
    scorer: Scorer,
    shapes: NDArray[np.int64],
    fraction: float,
    min_score: float,
    count: int,
    peak_preference: float,
) -> tuple[Ints, Ints]:
    capacity = 2 * count + scorer.width
    boxes, enclosed = np.empty((capacity, 4), np.int32), np.empty(capacity, np.int32)
    priorities, row_priorities = np.empty(capacity, np.float32), np.empty(scorer.width, np.float32)
    columns = np.empty(scorer.width + 1, np.int32)
    score_floor, preference, zero = (
        np.float32(min_score),
        np.float32(peak_preference),
        np.float32(0),
    )
    window_count, threshold = 0, zero

    for shape in range(len(shapes)):
        w, h = shapes[shape, 0], shapes[shape, 1]
        x_axis, y_axis = (
            _make_axis(scorer.width, w, fraction),
            _make_axis(scorer.height, h, fraction),
        )
        table, scores = _score_windows(scorer, w, h, x_axis, y_axis)
        xs, ys = x_axis.starts, y_axis.starts
        for row in range(len(ys)):
            above, here, below = uintp(row), uintp(row + 1), uintp(row + 2)
            for column in range(len(xs)):
                middle = uintp(column + 1)
                score = scores[here, middle]
                neighbour_max = fast_max(scores[above, middle], scores[below, middle])
                neighbour_max = fast_max(
                    neighbour_max, fast_max(scores[here, column], scores[here, uintp(column + 2)])
                )
                priority = score * (
                    score / (score + preference * fast_max(neighbour_max - score, zero))
                )
                row_priorities[column] = priority if score > score_floor else zero
            passed_count = 0
            for column in range(len(xs)):  # Without a branch, which would be unpredictable.
                columns[uintp(passed_count)] = column
                passed_count += row_priorities[column] > threshold
            for k in range(passed_count):
                n, index = uintp(window_count + k), uintp(columns[k])
                boxes[n, 0], boxes[n, 1] = xs[index], ys[row]
                boxes[n, 2], boxes[n, 3] = xs[index] + w, ys[row] + h
                enclosed[n], priorities[n] = table[row, index], row_priorities[index]
            window_count += passed_count
            if window_count >= 2 * count:
                window_count, threshold = (
                    count,
                    _keep_best_windows(boxes, enclosed, priorities, window_count, count),
                )
    if window_count > count:
        _keep_best_windows(boxes, enclosed, priorities, window_count, count)
        window_count = count
    return boxes[:window_count], enclosed[:window_count]

"""Choosing the final boxes: hard, adaptive and soft non-maximum suppression in one greedy loop.

Candidates of similar size and position share a block. A selected box visits only the blocks that
it could overlap by a relevant IoU, and each visit is a few vector instructions.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeboxes.core.jit import Floats, Ints, fast_max, fast_min, inlined, kernel, uintp

MIN_ADAPTIVE_BETA = 0.5
PART_FRACTION = np.float32(0.75)
_BLOCK_SIZE = 64
_ZERO, _ONE = np.float32(0), np.float32(1)

FloatBox = tuple[np.float32, np.float32, np.float32, np.float32]


class _Pool(NamedTuple):
    """The candidates, block after block.

    Priorities are stored as the bits of their floats. Those sort in the same order, and LLVM
    vectorises the maximum of integers but not of floats.
    """

    sides: Floats  # (4, n): x0, y0, x1, y1
    score: Floats  # 0 once selected
    overlap: Floats  # The largest IoU with a selected box.
    priority: Ints


class _Blocks(NamedTuple):
    size: int  # Passed as a value, since LLVM would unroll a constant instead of vectorising.
    hull: Floats  # (4, blocks): the box around all of a block's boxes
    min_area: Floats
    max_area: Floats
    top_priority: Ints


def apply_nms(
    boxes: Ints,
    scores: Floats,
    *,
    max_boxes: int,
    beta: float = 1,
    eta: float = 1,
    soft_overlap: float = 1,
    part_penalty: float = 0,
) -> tuple[NDArray[np.intp], Floats]:
    """The indices of the chosen boxes, best first, and their priorities when they were selected.

    With u a box's largest IoU with those selected so far, it is dropped when u > `beta`, and its
    priority is `score · min(1, (1 − u) / (1 − soft_overlap))`. After each selection `beta` is
    multiplied by `eta`, down to 0.5. Once more than `PART_FRACTION` of a box's area is inside a
    selected box, its score is multiplied by 1 − `part_penalty`.
    """
    order = np.sort(_compute_sort_keys(boxes)) & 0xFFFFFFFF
    pool, blocks = _make_blocks(boxes, scores, order, _BLOCK_SIZE)
    rule = map(float, (beta, eta, soft_overlap, part_penalty))
    selected, priorities = _select_greedily(pool, blocks, max_boxes, *rule)
    return order[selected], priorities


@kernel
def _compute_sort_keys(boxes: Ints) -> NDArray[np.int64]:
    """Size class, then position along a Z-order curve, then index."""
    keys = np.empty(len(boxes), np.int64)
    for i in range(len(boxes)):
        area = (boxes[i, 2] - boxes[i, 0]) * (boxes[i, 3] - boxes[i, 1])
        size_class = 0
        for power in range(2, 32, 2):
            size_class += area >> power > 0
        x, y = (boxes[i, 0] + boxes[i, 2]) >> 3, (boxes[i, 1] + boxes[i, 3]) >> 3
        z_index = 0
        for bit in range(13):
            z_index |= (x & 1 << bit) << bit | (y & 1 << bit) << (bit + 1)
        keys[i] = (size_class << 26 | z_index) << 32 | i
    return keys


@kernel
def _make_blocks(
    boxes: Ints, scores: Floats, order: NDArray[np.int64], block_size: int
) -> tuple[_Pool, _Blocks]:
    """The last block is padded with candidates of score 0."""
    count = -(-len(order) // block_size)
    sides, score = np.zeros((4, count * block_size), np.float32), _make_zeros(count * block_size)
    hull, min_area, max_area = (
        np.zeros((4, count), np.float32),
        _make_zeros(count),
        _make_zeros(count),
    )
    priority, top_priority = np.zeros(count * block_size, np.int32), np.zeros(count, np.int32)
    for i in range(len(order)):
        block, first = i // block_size, i % block_size == 0
        for side in range(4):
            sides[side, i] = boxes[order[i], side]
        for low, high in ((0, 2), (1, 3)):
            hull[low, block] = sides[low, i] if first else min(hull[low, block], sides[low, i])
            hull[high, block] = max(hull[high, block], sides[high, i])
        area = compute_float_area(get_column(sides, i))
        min_area[block] = area if first else min(min_area[block], area)
        max_area[block] = max(max_area[block], area)
        score[i] = scores[order[i]]
        priority[i] = _to_bits(score[i])
        top_priority[block] = max(top_priority[block], priority[i])
    pool = _Pool(sides, score, _make_zeros(len(score)), priority)
    return pool, _Blocks(block_size, hull, min_area, max_area, top_priority)


@kernel
def _select_greedily(
    pool: _Pool,
    blocks: _Blocks,
    max_boxes: int,
    beta: float,
    eta: float,
    soft_overlap: float,
    part_penalty: float,
) -> tuple[NDArray[np.intp], Floats]:
    last_beta = min(beta, MIN_ADAPTIVE_BETA) if eta < 1 else beta
    min_relevant_iou = np.float32(
        min(soft_overlap, last_beta) * 0.999
    )  # A smaller IoU changes nothing.
    if part_penalty:  # A part may have any IoU with its whole.
        min_relevant_iou = _ZERO
    part_scores = pool.score * np.float32(1 - part_penalty)
    slope = np.float32(1 / max(1 - soft_overlap, 1e-9))
    selected, priorities = np.empty(max_boxes, np.intp), np.empty(max_boxes, np.int32)
    affected = np.empty(len(blocks.top_priority) + 1, np.int32)
    count = 0
    while count < max_boxes:
        best = _find_best_candidate(pool, blocks)
        if best < 0:
            break
        box = get_column(pool.sides, best)
        pool.score[best] = 0
        if pool.overlap[best] > np.float32(beta):
            # Beta has fallen since its block was last visited. An empty box suppresses no other.
            box = (_ZERO, _ZERO, _ZERO, _ZERO)
        else:
            selected[count], priorities[count] = best, pool.priority[best]
            count += 1
            beta = max(beta * eta, last_beta)
        for k in range(
            _list_affected_blocks(blocks, box, best // blocks.size, min_relevant_iou, affected)
        ):
            if part_penalty:
                _demote_parts(pool, blocks, affected[k], box, part_scores)
            _suppress_block(pool, blocks, affected[k], box, np.float32(beta), slope)
    return selected[:count], priorities[:count].view(np.float32)


@inlined
def _find_best_candidate(pool: _Pool, blocks: _Blocks) -> int:
    """The first candidate of the highest priority, or -1 if none is left."""
    top, priority, highest = blocks.top_priority, pool.priority, np.int32(0)
    for block in range(len(top)):
        highest = max(highest, top[block])
    if highest == 0:
        return -1
    block = 0
    while top[uintp(block)] != highest:
        block += 1
    best = block * blocks.size
    while priority[uintp(best)] != highest:
        best += 1
    return best


@inlined
def _list_affected_blocks(
    blocks: _Blocks, box: FloatBox, own_block: int, min_relevant_iou: np.float32, affected: Ints
) -> int:
    """List the blocks whose IoU with `box` could exceed `min_relevant_iou`; return their count."""
    _, hull, min_area, max_area, top_priority = blocks
    area = compute_float_area(box)
    for block in range(len(top_priority)):
        max_intersection = fast_min(
            compute_intersection(box, get_column(hull, block)), max_area[block]
        )
        min_union = area + fast_max(min_area[block] - max_intersection, _ZERO)
        affected[block] = max_intersection > min_relevant_iou * min_union
    affected[own_block], count = 1, 0
    for block in range(len(top_priority)):  # From flags to a list, in place and with no branch.
        is_affected = affected[block] & (top_priority[block] > 0)
        affected[uintp(count)] = block
        count += is_affected
    return count


@inlined
def _suppress_block(
    pool: _Pool, blocks: _Blocks, block: int, box: FloatBox, beta: np.float32, slope: np.float32
) -> None:
    """Lower the priorities in one block by their overlap with the selected `box`."""
    sides, score, overlap, priority = pool
    highest, area = np.int32(0), compute_float_area(box)
    for lane in range(blocks.size):
        n = uintp(block * blocks.size + lane)
        other = get_column(sides, n)
        intersection = compute_intersection(box, other)
        iou = fast_max(intersection / (compute_float_area(other) + area - intersection), overlap[n])
        lowered = score[n] * fast_min((_ONE - iou) * slope, _ONE)
        bits = _to_bits(lowered if iou <= beta else _ZERO)
        overlap[n], priority[n] = iou, bits
        highest = max(highest, bits)
    blocks.top_priority[uintp(block)] = highest


@inlined
def _demote_parts(
    pool: _Pool, blocks: _Blocks, block: int, box: FloatBox, part_scores: Floats
) -> None:
    sides, score = pool.sides, pool.score
    for lane in range(blocks.size):
        n = uintp(block * blocks.size + lane)
        other = get_column(sides, n)
        is_part = compute_intersection(box, other) > PART_FRACTION * compute_float_area(other)
        score[n] = fast_min(score[n], part_scores[n]) if is_part else score[n]


@inlined
def _make_zeros(count: int) -> Floats:
    return np.zeros(count, np.float32)


@inlined
def _to_bits(value: np.float32) -> np.int32:
    return np.float32(value).view(np.int32)


@inlined
def get_column(sides: Floats, n: int | np.integer) -> FloatBox:
    return sides[0, n], sides[1, n], sides[2, n], sides[3, n]


@inlined
def compute_float_area(box: FloatBox) -> np.float32:
    return (box[2] - box[0]) * (box[3] - box[1])


@inlined
def compute_intersection(a: FloatBox, b: FloatBox) -> np.float32:
    width = fast_max(fast_min(a[2], b[2]) - fast_max(a[0], b[0]), _ZERO)
    return width * fast_max(fast_min(a[3], b[3]) - fast_max(a[1], b[1]), _ZERO)

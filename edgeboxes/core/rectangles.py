"""Eq. 2 for all boxes at once: the affinity graph, walked once, as weighted rectangles.

From each group, the others are visited in order of falling path weight. A box that contains all
groups down to weight w but not the next gives the first group the weight 1 − w. So the bounding
rectangles of those visits, each with a fraction of the group's magnitude, turn Σ w·m into the total
mass of the rectangles that are strictly inside the box.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeboxes.core.groups import EdgeGroups
from edgeboxes.core.jit import Floats, Ints, fast_max, kernel, uintp

# In a photograph a walk visits 10 groups on average and rarely 50. In a regular pattern each could
# cover the whole image, so all walks share a visit budget, which every group increases.
MAX_VISITS = 256
_INITIAL_VISIT_BUDGET, _VISIT_BUDGET_PER_GROUP = 8192, 20


class Rectangles(NamedTuple):
    bounds: NDArray[np.int16]  # (n, 4): first column, first row, last column, last row
    mass: Ints  # Integers, so that sums do not depend on their order.


def compute_rectangles(groups: EdgeGroups, mass_per_magnitude: float) -> Rectangles:
    corners, mass = _walk_graph(groups, mass_per_magnitude)
    corners, mass = _merge_equal_rectangles(corners, mass)
    return Rectangles(corners.view(np.int16).reshape(-1, 4), mass)


@kernel
def _walk_graph(groups: EdgeGroups, mass_per_magnitude: float) -> tuple[NDArray[np.int64], Ints]:
    """Every rectangle's bounds, packed into one integer, and its mass."""
    bounds, first_link = groups.bounds, groups.first_link
    neighbour, affinity = groups.neighbour, groups.affinity
    count = len(bounds)
    corners, masses = np.empty(8 * count, np.int64), np.empty(8 * count, np.int32)
    reached_from = np.full(count, -1, np.int32)
    weight = np.empty(count, np.float32)
    frontier = np.empty(count, np.int32)
    rectangle_count, visit_budget = 0, _INITIAL_VISIT_BUDGET

    for start in range(count):
        if rectangle_count + MAX_VISITS > len(masses):
            corners = np.concatenate((corners, np.empty(rectangle_count + MAX_VISITS, np.int64)))
            masses = np.concatenate((masses, np.empty(rectangle_count + MAX_VISITS, np.int32)))
        group_mass = groups.magnitude[start] * mass_per_magnitude
        remaining_mass = int(group_mass + 0.5)
        c0, r0, c1, r1 = bounds[start, 0], bounds[start, 1], bounds[start, 2], bounds[start, 3]
        reached_from[start], weight[start] = start, 1
        current, frontier_size = start, 0
        visit_budget += _VISIT_BUDGET_PER_GROUP
        visits = min(visit_budget, MAX_VISITS)
        for visit in range(visits):
            visit_budget -= 1
            for link in range(first_link[uintp(current)], first_link[uintp(current + 1)]):
                other, product = (
                    neighbour[uintp(link)],
                    weight[uintp(current)] * affinity[uintp(link)],
                )
                if product < groups.min_affinity:
                    continue
                if reached_from[uintp(other)] != start:
                    reached_from[uintp(other)], weight[uintp(other)] = start, product
                    frontier[uintp(frontier_size)] = other
                    frontier_size += 1
                else:
                    weight[uintp(other)] = fast_max(weight[uintp(other)], product)

            best, level = 0, np.float32(0)
            for k in range(frontier_size if visit + 1 < visits else 0):
                best = k if weight[uintp(frontier[k])] > level else best
                level = fast_max(level, weight[uintp(frontier[k])])
            packed = int(c0) | int(r0) << 16 | int(c1) << 32 | int(r1) << 48
            mass = remaining_mass - int(group_mass * level + 0.5)
            if mass > 0:
                # Where the rectangle did not grow, the last entry takes the mass.
                is_unchanged = rectangle_count > 0 and corners[uintp(rectangle_count - 1)] == packed
                rectangle_count -= is_unchanged
                masses[uintp(rectangle_count)] = mass + (
                    masses[uintp(rectangle_count)] if is_unchanged else 0
                )
                corners[uintp(rectangle_count)] = packed
                rectangle_count += 1
                remaining_mass -= mass
            if level == 0:
                break
            current = frontier[uintp(best)]
            frontier_size -= 1
            frontier[uintp(best)] = frontier[uintp(frontier_size)]
            c0, r0 = min(c0, bounds[uintp(current), 0]), min(r0, bounds[uintp(current), 1])
            c1, r1 = max(c1, bounds[uintp(current), 2]), max(r1, bounds[uintp(current), 3])
    return corners[:rectangle_count], masses[:rectangle_count]


@kernel
def _merge_equal_rectangles(
    corners: NDArray[np.int64], masses: Ints
) -> tuple[NDArray[np.int64], Ints]:
    """Sum the masses of equal rectangles, in place, through a hash table with linear probing."""
    bits = 4
    while 1 << bits < 2 * len(corners):
        bits += 1
    slots = np.full(1 << bits, -1, np.int32)
    unique_count = 0
    for i in range(len(corners)):
        packed, mass = corners[i], masses[i]
        slot = np.int64(np.uint64(packed) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(64 - bits))
        while slots[slot] >= 0 and corners[slots[slot]] != packed:
            slot = (slot + 1) & (len(slots) - 1)
        if slots[slot] >= 0:
            masses[slots[slot]] += mass
        else:
            slots[slot], corners[unique_count], masses[unique_count] = unique_count, packed, mass
            unique_count += 1
    return corners[:unique_count], masses[:unique_count]


def compute_group_weights(groups: EdgeGroups, box: Sequence[float]) -> Floats:
    """Each group's weight w for the box `x0, y0, x1, y1`, from 0 to 1.

    This is Eq. 2 as the paper has it, for one box. Only the figure of `show` needs it.
    """
    x0, y0, x1, y1 = box
    c0, r0, c1, r1 = groups.bounds.T
    path_weight = 1 - ((x0 < c0) & (y0 < r0) & (c1 < x1 - 1) & (r1 < y1 - 1)).astype(np.float32)
    owner = np.repeat(np.arange(len(path_weight)), np.diff(groups.first_link))
    while True:
        product = path_weight[owner] * groups.affinity
        is_stronger = (product >= groups.min_affinity) & (product > path_weight[groups.neighbour])
        if not is_stronger.any():
            return np.asarray(1 - path_weight, np.float32)
        np.maximum.at(path_weight, groups.neighbour[is_stronger], product[is_stronger])

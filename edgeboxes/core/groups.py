"""Edge groups and their affinities (section 3.1 of the paper)."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeboxes.core.elementary import raise_to_power
from edgeboxes.core.jit import Floats, Ints, fast_min, inlined, kernel, uintp
from edgeboxes.core.thin_edges import ThinEdges
from edgeboxes.parameters import Parameters

# Only a solid area of one angle, never a thin edge, fills the frontier. The cap keeps it linear.
_MAX_FRONTIER = 64
_PI = np.float32(np.pi)


class EdgeGroups(NamedTuple):
    pixel_groups: Ints  # -1 for a pixel of a weak group that touches no other
    magnitude: Floats
    bounds: Ints  # (n, 4): first column, first row, last column, last row
    # Group i's neighbours, and its affinities to them, are at first_link[i]:first_link[i + 1].
    first_link: Ints
    neighbour: Ints
    affinity: Floats
    min_affinity: float  # Smaller affinities, and products of them, count as zero.


class _Poses(NamedTuple):
    """Each group's mean position, and the mean angle θ of its edges themselves, not of normals."""

    x: NDArray[np.float64]
    y: NDArray[np.float64]
    cosine: NDArray[np.float64]
    sine: NDArray[np.float64]


def group_edges(edges: ThinEdges, parameters: Parameters) -> EdgeGroups:
    radius = parameters.affinity_radius
    # The margin lets kernels look at a pixel's neighbours without testing for the border.
    stride = edges.width + 2 * radius
    offsets = (edges.y + radius) * np.int32(stride) + edges.x + radius
    grid = np.zeros(stride * (edges.height + 2 * radius), np.int32)

    group, count, weak_pixels = _grow_groups(
        edges, offsets, grid, stride, parameters.max_turn, parameters.min_group_magnitude
    )
    _merge_weak_pixels(edges.angle, offsets, grid, stride, group, weak_pixels)
    magnitude, bounds, poses = _summarize_groups(edges, group, count)
    first_link, neighbour = _link_groups(offsets, grid, stride, group, count, radius)
    affinity = raise_to_power(_compute_alignments(poses, first_link, neighbour), parameters.gamma)
    affinity *= parameters.max_affinity
    return EdgeGroups(
        group, magnitude, bounds, first_link, neighbour, affinity, parameters.min_affinity
    )


@inlined
def _compute_angle_difference(a: np.float32, b: np.float32) -> np.float32:
    difference = abs(a - b)
    return fast_min(difference, _PI - difference)


@inlined
def _list_neighbour_offsets(stride: int) -> tuple[int, ...]:
    return (-stride - 1, -stride, -stride + 1, -1, 1, stride - 1, stride, stride + 1)


@kernel
def _grow_groups(
    edges: ThinEdges, offsets: Ints, grid: Ints, stride: int, max_turn: float, min_magnitude: float
) -> tuple[Ints, int, Ints]:
    """Join 8-connected pixels, smallest turn first, until the turns sum to `max_turn`.

    Returns each pixel's group, the group count, and the pixels of groups too weak to keep.
    """
    angle, magnitude = edges.angle, edges.magnitude
    pixel_count = len(offsets)
    for i in range(pixel_count):
        grid[uintp(offsets[i])] = i + 1  # Cleared while the pixel is in a group or on the frontier.
    group = np.full(pixel_count, -1, np.int32)
    weak_pixels = np.empty(pixel_count, np.int32)
    frontier = np.empty(_MAX_FRONTIER + 8, np.int32)
    turns = np.empty(_MAX_FRONTIER + 8, np.float32)
    count = weak_pixel_count = 0

    for seed in range(pixel_count):
        if grid[uintp(offsets[seed])] == 0:
            continue
        grid[uintp(offsets[seed])] = 0
        pixel, size, frontier_size, total_turn, total = seed, 0, 0, 0.0, 0.0
        while True:
            weak_pixels[uintp(weak_pixel_count + size)] = pixel
            size += 1
            total += magnitude[uintp(pixel)]
            previous_size, centre = frontier_size, offsets[uintp(pixel)]
            if frontier_size < _MAX_FRONTIER:
                for offset in _list_neighbour_offsets(
                    stride
                ):  # Without branches, which would be unpredictable.
                    label = grid[uintp(centre + offset)]
                    grid[uintp(centre + offset)] = 0
                    frontier[uintp(frontier_size)] = label - 1
                    frontier_size += label > 0
            for k in range(previous_size, frontier_size):
                turns[uintp(k)] = _compute_angle_difference(
                    angle[uintp(pixel)], angle[uintp(frontier[uintp(k)])]
                )
            if frontier_size == 0 or total_turn >= max_turn:
                break
            best, min_turn = 0, turns[0]
            for k in range(1, frontier_size):
                best = k if turns[uintp(k)] < min_turn else best
                min_turn = fast_min(min_turn, turns[uintp(k)])
            pixel = frontier[uintp(best)]
            total_turn += min_turn
            frontier_size -= 1
            frontier[uintp(best)], turns[uintp(best)] = (
                frontier[uintp(frontier_size)],
                turns[uintp(frontier_size)],
            )

        for k in range(frontier_size):
            grid[uintp(offsets[uintp(frontier[k])])] = frontier[k] + 1
        if total > min_magnitude:
            for k in range(weak_pixel_count, weak_pixel_count + size):
                group[uintp(weak_pixels[uintp(k)])] = count
            count += 1
        else:
            weak_pixel_count += size
    return group, count, weak_pixels[:weak_pixel_count]


@kernel
def _merge_weak_pixels(
    angle: Floats, offsets: Ints, grid: Ints, stride: int, group: Ints, weak_pixels: Ints
) -> None:
    """Assign each pixel of a weak group to the adjacent group with the closest angle."""
    for i in range(len(offsets)):
        grid[uintp(offsets[i])] = i + 1 if group[i] >= 0 else 0
    # Visit the pixels forwards and then backwards, since a weak group may touch at either end.
    for k in range(2 * len(weak_pixels)):
        pixel = weak_pixels[min(k, 2 * len(weak_pixels) - 1 - k)]
        if group[pixel] >= 0:
            continue
        min_turn = _PI
        for offset in _list_neighbour_offsets(stride):
            other = grid[uintp(offsets[pixel] + offset)] - 1
            if other >= 0 and _compute_angle_difference(angle[pixel], angle[other]) < min_turn:
                min_turn = _compute_angle_difference(angle[pixel], angle[other])
                group[pixel] = group[other]
                grid[offsets[pixel]] = pixel + 1


@inlined
def _compute_doubled_direction(angle: float) -> tuple[float, float]:
    """cos 2θ and sin 2θ to 1e-5, by series: libm's would be a third of grouping's time."""
    t = angle - math.pi / 2
    s = t * t
    sine = t * (1 + s * (-1 / 6 + s * (1 / 120 + s * (-1 / 5040 + s * (1 / 362880)))))
    cosine = 1 + s * (-1 / 2 + s * (1 / 24 + s * (-1 / 720 + s * (1 / 40320 - s * (1 / 3628800)))))
    return sine * sine - cosine * cosine, -2 * sine * cosine


@kernel
def _summarize_groups(edges: ThinEdges, group: Ints, count: int) -> tuple[Floats, Ints, _Poses]:
    """Each group's magnitude, bounds and pose. Means are weighted by magnitude."""
    total = np.zeros(count, np.float32)
    poses = _Poses(np.zeros(count), np.zeros(count), np.zeros(count), np.zeros(count))
    mean_x, mean_y, cosines, sines = poses
    bounds = np.zeros((count, 4), np.int32)
    for g in range(count):
        bounds[g, 0], bounds[g, 1] = edges.width, edges.height
    xs, ys, magnitudes, angles = edges.x, edges.y, edges.magnitude, edges.angle
    for i in range(len(group)):
        if group[i] < 0:
            continue
        index, x, y, m = uintp(group[i]), xs[i], ys[i], magnitudes[i]
        cosine, sine = _compute_doubled_direction(angles[i])
        total[index] += m
        mean_x[index] += m * x
        mean_y[index] += m * y
        # θ and θ + π are one direction, so it is the doubled angles that are averaged.
        cosines[index] += m * cosine
        sines[index] += m * sine
        bounds[index, 0], bounds[index, 1] = min(bounds[index, 0], x), min(bounds[index, 1], y)
        bounds[index, 2], bounds[index, 3] = max(bounds[index, 2], x), max(bounds[index, 3], y)
    for g in range(count):
        mean_x[g], mean_y[g] = mean_x[g] / total[g], mean_y[g] / total[g]
        # Halve the angle again, and turn it by π/2 from the normal to the edge.
        doubled = cosines[g] / (math.sqrt(cosines[g] ** 2 + sines[g] ** 2) + 1e-12)
        cosines[g] = -math.copysign(math.sqrt((1 - doubled) / 2), sines[g])
        sines[g] = math.sqrt((1 + doubled) / 2)
    return total, bounds, poses


@kernel
def _link_groups(
    offsets: Ints, grid: Ints, stride: int, group: Ints, count: int, radius: int
) -> tuple[Ints, Ints]:
    """List, for each group, the others that come within `radius` pixels of it."""
    last_pixel = np.full(count + 1, -1, np.int32)
    earlier_pixel = np.empty(len(offsets), np.int32)
    for i in range(len(offsets)):
        label = group[i] + 1
        grid[uintp(offsets[i])] = label
        earlier_pixel[i], last_pixel[uintp(label)] = last_pixel[uintp(label)], i

    first_link = np.zeros(count + 1, np.int32)
    neighbour = np.empty((2 * radius + 1) ** 2 * len(offsets), np.int32)
    seen_by = np.zeros(count + 1, np.int32)
    links = 0
    for label in range(1, count + 1):
        seen_by[0] = seen_by[label] = label
        pixel = last_pixel[label]
        while pixel >= 0:
            centre = offsets[uintp(pixel)]
            for dy in range(-radius, radius + 1):
                for dx in range(-radius, radius + 1):
                    other = grid[uintp(centre + dy * stride + dx)]
                    if seen_by[uintp(other)] != label:
                        seen_by[uintp(other)] = label
                        neighbour[uintp(links)] = other - 1
                        links += 1
            pixel = earlier_pixel[uintp(pixel)]
        first_link[label] = links
    return first_link, neighbour[:links].copy()


@kernel
def _compute_alignments(poses: _Poses, first_link: Ints, neighbour: Ints) -> Floats:
    """Eq. 1 before its exponent: |cos(θi − θij) · cos(θj − θij)|, for each link from i to j."""
    x, y, cosine, sine = poses
    alignment = np.empty(len(neighbour), np.float32)
    for i in range(len(x)):
        for link in range(first_link[i], first_link[i + 1]):
            j = neighbour[link]
            # θij is the direction from one group to the other.
            distance = math.sqrt((x[j] - x[i]) ** 2 + (y[j] - y[i]) ** 2) + 1e-12
            cos_ij, sin_ij = (x[j] - x[i]) / distance, (y[j] - y[i]) / distance
            cos_i_ij = cosine[i] * cos_ij + sine[i] * sin_ij  # cos(θi − θij)
            cos_j_ij = cosine[j] * cos_ij + sine[j] * sin_ij  # cos(θj − θij)
            alignment[link] = min(abs(cos_i_ij * cos_j_ij), 1.0)
    return alignment

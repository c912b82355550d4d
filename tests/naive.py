"""Slow, obvious versions of the kernels, written from the paper."""

import itertools
import math

import numpy as np


def compute_angle_difference(a, b):
    difference = abs(a - b) % math.pi
    return min(difference, math.pi - difference)


def list_group_pixels(edges, of_pixel):
    """For each group, its pixels as (x, y, magnitude, angle)."""
    groups = [[] for _ in range(of_pixel.max(initial=-1) + 1)]
    pixels = zip(*(column.tolist() for column in edges[2:]), strict=True)
    for group, pixel in zip(of_pixel, pixels, strict=True):
        if group >= 0:
            groups[group].append(pixel)
    return groups


def compute_affinities(groups, gamma):
    """Eq. 1, for every ordered pair of groups within 2 pixels."""
    poses = []
    for pixels in groups:
        x, y, m, angle = np.array(pixels).T
        doubled = math.atan2(m @ np.sin(2 * angle), m @ np.cos(2 * angle))
        poses.append((m @ x / m.sum(), m @ y / m.sum(), doubled / 2))
    result = {}
    for i, j in itertools.permutations(range(len(groups)), 2):
        if any(
            abs(p[0] - q[0]) <= 2 and abs(p[1] - q[1]) <= 2 for p in groups[i] for q in groups[j]
        ):
            (xi, yi, ti), (xj, yj, tj) = poses[i], poses[j]
            between = math.atan2(yj - yi, xj - xi) + math.pi / 2
            result[i, j] = abs(math.cos(ti - between) * math.cos(tj - between)) ** gamma
    return result


def compute_weights(groups, affinity, box):
    """Eq. 2, with paths that start at any group not strictly inside the box."""
    x0, y0, x1, y1 = box
    path_weight = [
        0.0 if all(x0 < x < x1 - 1 and y0 < y < y1 - 1 for x, y, _, _ in pixels) else 1.0
        for pixels in groups
    ]
    changed = True
    while changed:
        changed = False
        for (i, j), a in affinity.items():
            if path_weight[i] * a >= 0.05 and path_weight[i] * a > path_weight[j]:
                path_weight[j], changed = path_weight[i] * a, True
    return [1 - t for t in path_weight]


def compute_score(groups, affinity, box, kappa):
    """Eq. 3 and 4."""
    x0, y0, x1, y1 = box
    w, h = x1 - x0, y1 - y0
    enclosed = sum(
        weight * sum(m for _, _, m, _ in pixels)
        for weight, pixels in zip(compute_weights(groups, affinity, box), groups, strict=True)
    )
    across, down = math.floor(w / 4 + 0.5), math.floor(h / 4 + 0.5)
    centre = sum(
        m
        for pixels in groups
        for x, y, m, _ in pixels
        if x0 + across <= x < x1 - across and y0 + down <= y < y1 - down
    )
    return (enclosed - centre) / ((w + h) / 2) ** kappa


def compute_enclosed_mass(rectangles, box):
    x0, y0, x1, y1 = box
    c0, r0, c1, r1 = rectangles.bounds.T
    return int(rectangles.mass[(x0 < c0) & (y0 < r0) & (c1 < x1 - 1) & (r1 < y1 - 1)].sum())


def refine_box(score_function, box, size, first_step, min_step):
    box = list(box)
    steps = np.float32([box[2] - box[0], box[3] - box[1]]) * np.float32(first_step)
    while steps.max() > min_step:
        for side in (1, 3, 0, 2):
            axis, step = side % 2, max(int(steps[side % 2] + 0.5), 1)
            if side < 2:
                positions = max(box[side] - step, 0), min(box[side] + step, box[side + 2] - 3)
            else:
                positions = min(box[side] + step, size[axis]), max(box[side] - step, box[axis] + 3)
            box = max(
                [box, *([*box[:side], p, *box[side + 1 :]] for p in positions)], key=score_function
            )
        steps /= 2
    return box


def compute_intersection(a, b):
    return max(min(a[2], b[2]) - max(a[0], b[0]), 0) * max(min(a[3], b[3]) - max(a[1], b[1]), 0)


def compute_iou(a, b):
    intersection = compute_intersection(a, b)
    return intersection / (
        (a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - intersection
    )


def apply_nms(boxes, scores, max_boxes, beta, eta, soft_overlap, part_penalty):
    parts = set()
    overlap = dict.fromkeys(range(len(boxes)), 0.0)

    def get_priority(i):
        return (
            scores[i]
            * (1 - part_penalty * (i in parts))
            * min(1, (1 - overlap[i]) / max(1 - soft_overlap, 1e-9))
        )

    selected = []
    while len(selected) < max_boxes:
        overlap = {i: u for i, u in overlap.items() if u <= beta and u < 1}
        if not overlap:
            break
        best = max(overlap, key=get_priority)
        selected.append((best, get_priority(best)))
        overlap = {i: max(u, compute_iou(boxes[i], boxes[best])) for i, u in overlap.items()}
        parts |= {
            i
            for i in overlap
            if compute_intersection(boxes[i], boxes[best])
            > 0.75 * compute_intersection(boxes[i], boxes[i])
        }
        if beta > 0.5:
            beta = max(beta * eta, 0.5)
    return selected

"""The pipeline's stages for one image, as a PNG."""

import io
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.patheffects import withStroke
from numpy.typing import NDArray

from edgeboxes.api import Stages, compute_stages
from edgeboxes.core.rectangles import compute_group_weights
from edgeboxes.errors import UsageError
from edgeboxes.image.decode import DecodedImage
from edgeboxes.parameters import Parameters
from edgeboxes.show import GENERATOR

# Blue and orange, which colour-blind readers can distinguish.
INSIDE_COLOUR, CROSSING_COLOUR, OUTSIDE_COLOUR = "#0066cc", "#e66100", "#c8c8c8"
_CHOSEN_COLOUR, _PROPOSAL_COLOUR = "#00d060", "#ffd500"
_PANEL_INCHES, _DPI = 5, 110

Box = Sequence[float]


def draw_stages(
    image: DecodedImage,
    parameters: Parameters,
    top: int,
    box: Box | None,
    score_threshold: float | None = None,
) -> bytes:
    """Six panels. The last two explain `box`, or else the best proposal."""
    if box and not (0 <= box[0] < box[2] <= image.width and 0 <= box[1] < box[3] <= image.height):
        raise UsageError(f"--box must be X0 Y0 X1 Y1 within the {image.width}×{image.height} image")
    stages = compute_stages(image, parameters)
    boxes, scores = stages.proposals
    best = boxes[scores >= (score_threshold or 0)][:top].tolist()
    chosen = box or (best[0] if best else None)

    shape = np.clip(image.height / image.width, 0.2, 1.3)
    size = 3 * _PANEL_INCHES, 2 * _PANEL_INCHES * shape + 1.1
    figure = Figure(figsize=size, dpi=_DPI, layout="constrained")
    original, edges, groups, proposals, choice, contours = panels = figure.subplots(2, 3).ravel()
    for panel in (original, proposals, choice):
        panel.imshow(image.rgb, extent=(0, image.width, image.height, 0))
    original.set_title(f"Image, {image.width}×{image.height}")

    magnitude = stages.edges.magnitude
    darkness = np.sqrt(magnitude / magnitude.max(initial=1e-6))
    _draw_edge_pixels(edges, image, stages, np.repeat(1 - darkness[:, None], 3, axis=1))
    edges.set_title(f"Thinned edges: {len(magnitude):,} pixels")

    group = stages.groups.pixel_groups
    palette = colormaps["tab10"](group % 10)[:, :3]
    _draw_edge_pixels(
        groups, image, stages, np.where(group[:, None] < 0, to_rgb(OUTSIDE_COLOUR), palette)
    )
    groups.set_title(f"Edge groups: {len(stages.groups.magnitude):,}")

    for rank in reversed(range(len(best))):
        _draw_box(proposals, best[rank], _PROPOSAL_COLOUR)
    total = len(stages.proposals.boxes)
    proposals.set_title(f"The best {len(best):,} of {total:,} boxes")

    choice.set_title("No box")
    if chosen:
        _draw_edge_pixels(
            contours,
            image,
            stages,
            compute_contour_colours(image, stages, chosen, parameters.inset),
        )
        for panel in (choice, contours):
            _draw_box(panel, chosen, _CHOSEN_COLOUR)
        corners = ", ".join(f"{side:.0f}" for side in chosen)
        choice.set_title(f"{'Chosen' if box else 'Best'} box: {corners}")
        contours.set_title("Its contours")
        meanings = {INSIDE_COLOUR: "Wholly inside: counts", CROSSING_COLOUR: "Crosses the boundary"}
        handles = [Patch(color=colour, label=text) for colour, text in meanings.items()]
        figure.legend(handles=handles, loc="outside lower right", ncols=2, frameon=False)

    for panel in panels:
        panel.set(xlim=(0, image.width), ylim=(image.height, 0), aspect=1, xticks=[], yticks=[])
    file = io.BytesIO()
    figure.savefig(file, format="png", metadata={"Software": GENERATOR})
    return file.getvalue()


def compute_contour_colours(
    image: DecodedImage, stages: Stages, box: Box, inset: int
) -> NDArray[np.float64]:
    """Each edge pixel's colour: by Eq. 2's weight, or `OUTSIDE_COLOUR` away from `box`."""
    edges, group = stages.edges, stages.groups.pixel_groups
    scale = np.tile([edges.width / image.width, edges.height / image.height], 2)
    # A proposal's sides were moved in by `inset` after it was scored.
    scored = np.rint(scale * box) + inset * np.array([-1, -1, 1, 1])
    x0, y0, x1, y1 = working_box = scored.clip(0, [edges.width, edges.height] * 2).tolist()
    inside = (x0 <= edges.x) & (edges.x < x1) & (y0 <= edges.y) & (edges.y < y1)
    involved = np.isin(group, group[inside]) & (group >= 0)
    weight = compute_group_weights(stages.groups, working_box)[group[involved], None]
    colours = np.tile(to_rgb(OUTSIDE_COLOUR), (len(group), 1))
    colours[involved] = (
        weight * to_rgb(INSIDE_COLOUR) + (1 - weight) * to_rgb(CROSSING_COLOUR)
    ).clip(0, 1)
    return colours


def _draw_edge_pixels(panel: Axes, image: DecodedImage, stages: Stages, colours: NDArray) -> None:
    """Edge pixels as dots, which stay visible where a downscaled bitmap would lose thin lines."""
    edges = stages.edges
    x = (edges.x + 0.5) * image.width / edges.width
    y = (edges.y + 0.5) * image.height / edges.height
    points = max(1.2, 72 * _PANEL_INCHES / max(edges.width, edges.height))
    panel.scatter(x, y, points**2, colours, marker="s", linewidths=0)


def _draw_box(panel: Axes, box: Box, colour: str) -> None:
    x0, y0, x1, y1 = box
    outline = Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, edgecolor=colour, linewidth=1.5)
    outline.set_path_effects(
        [withStroke(linewidth=2.7, foreground="black")]
    )  # Shows on any colour.
    panel.add_patch(outline)

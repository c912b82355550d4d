"""The public functions, and the same pipeline for the job and for `show`."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from edgeboxes.core import thin_edges
from edgeboxes.core.groups import EdgeGroups, group_edges
from edgeboxes.core.jit import acquire_compile_lock
from edgeboxes.core.limits import Sizes
from edgeboxes.core.ranking import Appearance, get_model_name, read_ranking_model
from edgeboxes.core.search import BoxSearch
from edgeboxes.core.thin_edges import MAX_SIDE, ThinEdges
from edgeboxes.edges.colours import integrate_colours
from edgeboxes.edges.detectors import predict_edges_and_seeds
from edgeboxes.edges.thinning import thin_edge_map
from edgeboxes.image.decode import DecodedImage, load_image
from edgeboxes.parameters import Parameters, Proposals, resolve_parameters

_DROPPED_SCORE_BITS = 12  # Leaves 11 of the mantissa, which halves the space scores take.


class Stages(NamedTuple):
    """`edges` and `groups` are at the size that was worked on; `proposals` are at full size."""

    edges: ThinEdges
    groups: EdgeGroups
    proposals: Proposals


def propose(
    image: Any, *, preset: str = "default", exif: str = "apply", **parameters: Any
) -> Proposals:
    """Object proposals for one image, best first.

    Args:
        image: An H×W×3 uint8 RGB array (or grey, or RGBA), a PIL image, a path, or a file's bytes.
        preset: `default`, `fast`, `objects`, `paper-50`, `paper-70` or `paper-90`.
        exif: `apply` gives boxes in the upright frame, and `ignore` in the stored one.
        **parameters: Any field of `Parameters`, such as `max_boxes`, in place of the preset's.

    >>> proposals = propose("examples/photographs/cat.jpg", max_boxes=10)
    >>> proposals.boxes.shape, proposals.scores.shape
    ((10, 4), (10,))
    """
    settings = resolve_parameters(preset, **parameters)
    image = load_image(image, working_pixels=settings.get_working_pixels, exif=exif)
    return propose_decoded_image(image, settings)


def boxes_from_edges(
    magnitude: ArrayLike, orientation: ArrayLike, *, preset: str = "paper-70", **parameters: Any
) -> Proposals:
    """Object proposals from any detector's thinned edges, at their own size.

    Args:
        magnitude: H×W edge strengths from 0 to 1, zero away from the ridges' maxima.
        orientation: H×W angles of the edges' normals in radians, from +x towards +y (down):
            0 for a vertical edge and π/2 for a horizontal one.
        preset, **parameters: As for `propose`. Colours and seeds are not used.
    """
    settings = replace(resolve_parameters(preset, **parameters), descriptors="none")
    edges = thin_edges.from_maps(magnitude, orientation, settings.min_edge_magnitude)
    return _search_edges(edges, Appearance(), (edges.width, edges.height), settings).proposals


def propose_decoded_image(image: DecodedImage, parameters: Parameters) -> Proposals:
    return compute_stages(image, parameters).proposals


def compute_stages(image: DecodedImage, parameters: Parameters) -> Stages:
    edges, appearance = analyze_pixels(image.rgb, parameters)
    return _search_edges(edges, appearance, (image.width, image.height), parameters)


def analyze_pixels(rgb: NDArray[np.uint8], parameters: Parameters) -> tuple[ThinEdges, Appearance]:
    """Everything that the search needs from an image's pixels."""
    height, width, _ = rgb.shape
    scale = min(1.0, MAX_SIDE / max(width, height))
    if scale < 1:
        size = (math.ceil(width * scale), math.ceil(height * scale))
        rgb = cv2.resize(rgb, size, interpolation=cv2.INTER_LINEAR_EXACT)
    strength, seeds = predict_edges_and_seeds(rgb, parameters)
    # The network's zero padding leaves faint ridges along the border of a constant image.
    if (rgb[0] == rgb[0, 0]).all() and (rgb == rgb[0]).all():
        strength = np.zeros_like(strength)
    edges = thin_edge_map(strength, parameters.min_edge_magnitude, parameters.thinning_radius)
    return edges, Appearance(integrate_colours(rgb) if parameters.colour_contrast else None, seeds)


def warm_up(parameters: Parameters) -> None:
    """Load the model and the kernels. On each machine one process compiles; the others wait."""
    cv2.setNumThreads(1)
    square = np.zeros((96, 96, 3), np.uint8)
    square[24:72, 24:72] = 255
    with acquire_compile_lock(repr(parameters)):
        propose_decoded_image(DecodedImage(square, 96, 96), parameters)


def _search_edges(
    edges: ThinEdges, appearance: Appearance, size: tuple[int, int], parameters: Parameters
) -> Stages:
    groups, sizes = group_edges(edges, parameters), Sizes((edges.width, edges.height), size)
    is_calibrated = parameters.has_calibrated_scores
    model = read_ranking_model(get_model_name(parameters)) if is_calibrated else None
    boxes, scores = BoxSearch(edges, groups, appearance, sizes, parameters, model).find_boxes()
    return Stages(edges, groups, Proposals(boxes.astype(np.float32), _round_scores(scores)))


def _round_scores(scores: NDArray[np.float32]) -> NDArray[np.float32]:
    """Rounded here rather than when stored, so that stored rows equal `propose`'s exactly."""
    bits = scores.view(np.int32) + (1 << _DROPPED_SCORE_BITS - 1)
    return (bits >> _DROPPED_SCORE_BITS << _DROPPED_SCORE_BITS).view(np.float32)

"""An image's edges and seeds, from the models that the parameters name."""

import math
from functools import lru_cache
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgeboxes.core.seeds import SeedGrid, merge_seeds
from edgeboxes.edges.forest import Forest
from edgeboxes.edges.gradient import compute_gradient_strength
from edgeboxes.edges.models import SHIPPED_NETWORK, get_model_path
from edgeboxes.edges.network import SIZE_MULTIPLE, Network, Prediction
from edgeboxes.errors import UsageError
from edgeboxes.parameters import Parameters

_MAX_SECOND_PASS_SCALE = 0.85  # A copy this similar in size would repeat the first pass.


def predict_edges_and_seeds(rgb: NDArray[np.uint8], parameters: Parameters) -> Prediction:
    detector = load_model(parameters.edges, "edges")
    seed_network = load_model(parameters.descriptors, "descriptors")
    seeds = None
    if isinstance(seed_network, Network):
        strength, seeds = seed_network.predict(rgb)
        seeds = seeds and _add_large_seeds(seeds, seed_network, rgb, parameters.descriptor_pixels)
        if seed_network is detector:
            return Prediction(strength, seeds)
    if isinstance(detector, Network):
        return Prediction(detector.predict(rgb).edge_strength, seeds)
    return Prediction(detector(rgb) if detector else compute_gradient_strength(rgb), seeds)


def load_model(value: str, parameter: str) -> Network | Forest | None:
    """The model for a value of `edges` or `descriptors`. It is reloaded if its file changes."""
    if value == "net":  # It never changes, and a `stat` for each image would cost 2% of `fast`.
        return _load_shipped_network()
    if (path := get_model_path(value, parameter)) is None:
        return None
    is_network = parameter == "descriptors" or path.suffix.lower() == ".onnx"
    model = _load_file(Network if is_network else Forest, path.absolute(), path.stat().st_mtime_ns)
    if parameter == "descriptors" and not model.has_seeds:
        raise UsageError(f"descriptors: {path} predicts no seeds. Use jobs/train_network.py")
    return model


@lru_cache(maxsize=1)
def _load_shipped_network() -> Network:
    return Network(SHIPPED_NETWORK)


@lru_cache(maxsize=8)
def _load_file(kind: type[Network | Forest], path: Path, _mtime: int) -> Any:
    return kind(path)


def _add_large_seeds(
    seeds: SeedGrid, network: Network, rgb: NDArray[np.uint8], pixel_count: int
) -> SeedGrid:
    """Large objects are found better in a copy of the image with about `pixel_count` pixels."""
    height, width, _ = rgb.shape
    scale = math.sqrt(pixel_count / (width * height))
    if scale > _MAX_SECOND_PASS_SCALE:
        return seeds
    max_cell_count = pixel_count // SIZE_MULTIPLE**2
    cell_counts = (round(side * scale / SIZE_MULTIPLE) for side in (width, height))
    size = [SIZE_MULTIPLE * min(max(count, 1), max_cell_count) for count in cell_counts]
    # Interpolation is much faster than averaging, and suffices until it skips most pixels.
    method = cv2.INTER_LINEAR_EXACT if scale > 0.3 else cv2.INTER_AREA
    large = network.predict_seeds(cv2.resize(rgb, size, interpolation=method))
    return merge_seeds(seeds, large, width / size[0], height / size[1])

"""The teacher's objectness: the probability that a mask is a whole object."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from scipy.special import expit

from edgeboxes.training.labels import ImageLabels
from edgeboxes.training.logistic import Array, fit_logistic

COEFFICIENTS_PATH = Path(__file__).with_name("objectness.json")
_PENALTY = 10.0
_CONTAINED_FRACTION = 0.9

# For each feature, its coefficient and the coefficient of its product with the mask's log size.
Coefficients = Mapping[str, Sequence[float]]


def read_coefficients(path: Path = COEFFICIENTS_PATH) -> Coefficients:
    return dict(json.loads(path.read_text()))


def compute_objectness(labels: ImageLabels, coefficients: Coefficients) -> Array:
    features = _collect_features(labels)
    matrix = _make_design_matrix({name: features[name] for name in coefficients}, labels)
    return np.asarray(expit(matrix @ np.ravel(list(coefficients.values()))))


def fit_objectness(
    images: Sequence[ImageLabels], best_ious: Sequence[Array], weights: Sequence[float]
) -> Coefficients:
    """`best_ious` has each mask's largest IoU with an annotated box, and `weights` each image's."""
    matrix = np.vstack([_make_design_matrix(_collect_features(each), each) for each in images])
    targets = np.clip((np.concatenate(best_ious) - 0.5) / 0.3, 0, 1)
    mask_weights = np.repeat(weights, list(map(len, best_ious)))
    pairs = fit_logistic(matrix, targets, mask_weights, _PENALTY).reshape(-1, 2).round(4).tolist()
    return dict(zip(_collect_features(images[0]), pairs, strict=True))


def _collect_features(labels: ImageLabels) -> dict[str, Array]:
    low, high = labels.boxes[:, :2], labels.boxes[:, 2:]
    width, height = (high - low).T
    area = width * height
    overlap = np.minimum(high[:, None], high) - np.maximum(low[:, None], low)
    # [i, j] is whether box j contains box i.
    contains = overlap.clip(0).prod(2) > _CONTAINED_FRACTION * area[:, None]
    contains &= area > 1.2 * area[:, None]
    features = labels.features
    contrast = (features["saliency"] - features["ring_saliency"]).clip(0) * features["stability"]
    return {
        "constant": np.ones_like(area),
        "elongation": np.abs(np.log(width / height)),
        "tallness": np.log(height / width),
        "parent_contrast": np.sqrt((contains * contrast).max(1)),
        **features,
    }


def _make_design_matrix(features: Mapping[str, Array], labels: ImageLabels) -> Array:
    log_size = labels.features["log_area"] / 2 + 2
    return np.column_stack(
        [each * factor for each in features.values() for factor in (1, log_size)]
    )

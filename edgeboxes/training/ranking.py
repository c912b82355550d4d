"""Fitting the ranking's logistic models and their calibration on annotated images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import logit

from edgeboxes.api import analyze_pixels
from edgeboxes.core.groups import group_edges
from edgeboxes.core.limits import Sizes
from edgeboxes.core.ranking import FEATURE_NAMES, FIRST_SEED_FEATURE, RankingModel
from edgeboxes.core.search import BoxSearch
from edgeboxes.evaluation.recall import compute_iou_matrix
from edgeboxes.image.decode import load_image
from edgeboxes.parameters import Parameters
from edgeboxes.training.annotated import AnnotatedFile
from edgeboxes.training.logistic import Array, fit_logistic

_UNCALIBRATED = np.array([[0, 1, 0]] * 2, np.float32)  # A score's logit is then log p.
_NEGATIVE_FRACTION = 0.05  # Of the candidates that match no object, this sample is fitted.
_TYPICAL_MATCH_COUNT = 10
_PENALTY = 10.0


def fit_ranking_model(
    files: Sequence[AnnotatedFile],
    configurations: Sequence[Parameters],
    distinct: Parameters,
    seed: int,
) -> dict[str, Any]:
    """One entry of `core/ranking.json`, shared by all `configurations`.

    `distinct` has the parameters for which the second calibration is fitted.
    """
    has_seeds = configurations[0].descriptors != "none"
    names = FEATURE_NAMES if has_seeds else FEATURE_NAMES[:FIRST_SEED_FEATURE]
    # The first model only chooses the boxes to be recombined.
    coefficients = np.zeros((len(names), 2), np.float32)
    coefficients[names.index("edge score"), 0] = 1
    cases = [(file, parameters) for file in files for parameters in configurations]
    rng = np.random.default_rng(seed)

    model = RankingModel(coefficients, _UNCALIBRATED)
    samples = [_sample_candidates(*case, model, rng) for case in cases]
    coefficients = _fit_samples(samples).reshape(-1, 2)
    model = RankingModel(coefficients.astype(np.float32), _UNCALIBRATED)
    calibrations = [
        _fit_calibration([_sample_selected_boxes(*case, model) for case in group]).tolist()
        for group in (cases, [(file, distinct) for file in files])
    ]
    return {
        "coefficients": dict(zip(names, coefficients.tolist(), strict=True)),
        "calibrations": calibrations,
    }


def _fit_samples(samples: list[tuple[Array, Array, Array]]) -> Array:
    features, targets, weights = map(np.concatenate, zip(*samples, strict=True))
    return fit_logistic(features, targets, weights, _PENALTY).round(4)


def _fit_calibration(samples: list[tuple[Array, Array, Array]]) -> Array:
    """A feature with a negative coefficient is dropped, so that scores increase with priority."""
    is_kept = np.append(True, _fit_samples(samples)[1:] >= 0)
    return _fit_samples([(x * is_kept, targets, weights) for x, targets, weights in samples])


def _start_search(
    file: AnnotatedFile, parameters: Parameters, model: RankingModel
) -> tuple[BoxSearch, Sizes]:
    image = load_image(file.path, working_pixels=parameters.get_working_pixels)
    edges, appearance = analyze_pixels(image.rgb, parameters)
    sizes = Sizes((edges.width, edges.height), (image.width, image.height))
    groups = group_edges(edges, parameters)
    return BoxSearch(edges, groups, appearance, sizes, parameters, model), sizes


def _sample_candidates(
    file: AnnotatedFile, parameters: Parameters, model: RankingModel, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """Features, targets and weights. A target increases with the IoU with an object."""
    search, sizes = _start_search(file, parameters, model)
    ranked = search.rank_candidates(parameters.alpha)
    ious = compute_iou_matrix(sizes.to_full(ranked.boxes), file.objects.boxes)
    # Recall counts an object once, so a candidate is worth less if many others match its object.
    rarity = np.sqrt(_TYPICAL_MATCH_COUNT / (ious > 0.5).sum(0).clip(_TYPICAL_MATCH_COUNT))
    targets = (np.clip((ious - 0.45) / 0.5, 0, 1) ** 2 * rarity).max(1, initial=0)
    rates = np.where(targets > 0, 0.3, _NEGATIVE_FRACTION)
    kept = rng.random(len(targets)) < rates
    features = ranked.features.T[kept]
    products = features * features[:, [FEATURE_NAMES.index("size")]]
    products[:, 0] = 0  # It would repeat the feature "size".
    matrix = np.dstack([features, products]).reshape(len(features), 2 * len(ranked.features))
    return matrix, targets[kept], file.weight / rates[kept]


def _sample_selected_boxes(
    file: AnnotatedFile, parameters: Parameters, model: RankingModel
) -> tuple[Array, Array, Array]:
    """Features, targets and weights. A target is whether the box has IoU 0.5 with an object."""
    boxes, scores = _start_search(file, parameters, model)[0].find_boxes()
    is_object = compute_iou_matrix(boxes, file.objects.boxes).max(1, initial=0) >= 0.5
    # Thresholds are set among the first boxes, so calibration matters most there.
    weights = file.weight / np.arange(1, len(boxes) + 1)
    log_probability = logit(scores)
    features = np.ones(len(boxes)), log_probability, np.exp(log_probability / 2)
    return np.column_stack(features), is_object * 1.0, weights

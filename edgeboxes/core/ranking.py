"""Ranking candidates: the paper's score times further cues, and a logistic model on top of it."""

import json
import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from edgeboxes.core.elementary import exp, log, raise_to_power, sigmoid
from edgeboxes.core.jit import Floats, Ints, kernel, uintp
from edgeboxes.core.limits import MAX_TUNED_PIXELS
from edgeboxes.core.score import Candidates, Scorer, compute_area, get_box
from edgeboxes.core.seeds import SUPPORT_NAMES, SeedGrid, compute_seed_support
from edgeboxes.core.surround import compute_clutter, compute_colour_contrast
from edgeboxes.core.sweep import Sides, compute_reaches, sum_mass_inside
from edgeboxes.parameters import Parameters

MODELS_PATH = Path(__file__).with_name("ranking.json")  # Written by jobs/fit_ranking.py.
FEATURE_NAMES = ("constant", "size", "edge score", "elongation", "vertical offset", *SUPPORT_NAMES)
FIRST_SEED_FEATURE = FEATURE_NAMES.index(SUPPORT_NAMES[0])

_MAX_DISTINCT_IOU = 0.6
_BAND = 0.08  # The fraction of a box's width or height that counts as near a side.
_MIN_SIDE_SUPPORT = 0.02  # A box with one side without edges may be a partly occluded object.
_MIN_SCORE = np.float32(0.002)  # A seed may be an object although its Eq. 4 is not positive.
_MIN_SEED_SUPPORT = np.float32(0.002)
_UNIT_AREA_FRACTION = 0.02  # The feature "size" is 0 for a box of this fraction of the image.
_TYPICAL_CENTRE = 1.2  # Of (top + bottom) / height. Objects are mostly a little below the middle.
# In 8-bit Lab. Some objects match their background, and more contrast than this adds no evidence.
_MIN_CONTRAST, _MAX_CONTRAST = 5, 105


class Appearance(NamedTuple):
    """The ranking's inputs besides edges. Each is None when it is not used."""

    colours: NDArray[np.float64] | None = None
    seeds: SeedGrid | None = None


class RankingModel(NamedTuple):
    # (features, 2): each feature's coefficient, and that of its product with the box's log size.
    coefficients: Floats
    # (2, 3): for `calibrate_scores`, in lists with near-duplicates and lists of distinct boxes.
    # A near-duplicate of an object has a low priority, although it is that object too.
    calibrations: Floats

    def get_calibration(self, parameters: Parameters) -> Floats:
        return np.asarray(self.calibrations[int(parameters.beta <= _MAX_DISTINCT_IOU)])


def get_model_name(parameters: Parameters) -> str:
    """Each kind of evidence has its own model, so that scores stay calibrated."""
    if parameters.descriptors == "none":
        return "no seeds"
    return "gradient edges" if parameters.edges == "gradient" else "default"


@cache
def read_ranking_model(name: str) -> RankingModel:
    stored = json.loads(MODELS_PATH.read_text())[name]
    coefficients = np.array(list(stored["coefficients"].values()), np.float32)
    return RankingModel(coefficients, np.array(stored["calibrations"], np.float32))


def compute_edge_scores(
    scorer: Scorer,
    sides: Sides,
    candidates: Candidates,
    colours: NDArray[np.float64] | None,
    parameters: Parameters,
) -> Floats:
    """Eq. 4, times each cue to the power that its parameter gives."""
    boxes, scores = candidates.boxes, candidates.scores
    if parameters.has_calibrated_scores:
        scores = np.maximum(scores, 0) + _MIN_SCORE
    if parameters.score_weight != 1:
        scores = raise_to_power(scores, parameters.score_weight)
    if parameters.side_support:
        support = compute_side_support(scorer, sides, candidates, _BAND) + _MIN_SIDE_SUPPORT
        scores = scores * raise_to_power(support, parameters.side_support)
    if parameters.clutter_penalty:
        scores = scores * raise_to_power(
            compute_clutter(scorer, boxes), -parameters.clutter_penalty
        )
    if colours is not None:
        contrast = np.minimum(
            compute_colour_contrast(colours, boxes) + _MIN_CONTRAST, _MAX_CONTRAST
        )
        scores = scores * raise_to_power(
            np.float32(1 / _MAX_CONTRAST) * contrast, parameters.colour_contrast
        )
    size, tall = parameters.size_preference, parameters.tall_preference
    if size or tall:
        width, height = np.ascontiguousarray((boxes[:, 2:] - boxes[:, :2]).T, np.float32)
        scores = scores * raise_to_power(width, size - tall) * raise_to_power(height, size + tall)
    return scores


def compute_features(
    boxes: Ints, edge_scores: Floats, seeds: SeedGrid | None, size: tuple[int, int]
) -> Floats:
    """The rows of `FEATURE_NAMES`, for boxes in an image of this width and height."""
    support = np.empty((0, 0), np.float32) if seeds is None else compute_seed_support(seeds, boxes)
    return _stack_features(boxes, edge_scores, support, *size)


def compute_probabilities(features: Floats, model: RankingModel, seed_weight: float) -> Floats:
    """Each candidate's probability of being a tight box around an object."""
    return _apply_model(features, model.coefficients, seed_weight)


@kernel
def _stack_features(
    boxes: Ints, edge_scores: Floats, support: Floats, width: int, height: int
) -> Floats:
    # An image far above the tuned sizes is searched for small objects, which can be anywhere in it.
    # An object of a given size in pixels is then as likely as in the largest tuned image.
    tuned_fraction = min(MAX_TUNED_PIXELS / (width * height), 1)
    unit_area = _UNIT_AREA_FRACTION * width * height * tuned_fraction
    features = np.empty((FIRST_SEED_FEATURE + len(support), len(boxes)), np.float32)
    for i in range(len(boxes)):
        x0, y0, x1, y1 = box = get_box(boxes, i)
        offset = (y0 + y1) / height - _TYPICAL_CENTRE
        features[0, i] = 1
        features[1, i] = math.sqrt(compute_area(box) / unit_area)
        features[2, i] = edge_scores[i]
        features[3, i] = max(x1 - x0, y1 - y0) / min(x1 - x0, y1 - y0)
        features[4, i] = offset * offset * tuned_fraction
    for k in (1, 2, 3):
        row = features[k]
        for i in range(len(boxes)):
            row[i] = log(row[i])
    for k in range(len(support)):
        source, row = support[k], features[FIRST_SEED_FEATURE + k]
        for i in range(len(boxes)):
            row[i] = log(source[i] + _MIN_SEED_SUPPORT)
    return features


@kernel
def _apply_model(features: Floats, coefficients: Floats, seed_weight: float) -> Floats:
    logits, sizes = np.zeros(features.shape[1], np.float32), features[1]
    for k in range(len(features)):
        weight = np.float32(seed_weight if k >= FIRST_SEED_FEATURE else 1)
        constant, slope, row = weight * coefficients[k, 0], weight * coefficients[k, 1], features[k]
        for i in range(len(logits)):
            logits[i] += row[i] * (constant + slope * sizes[i])
    for i in range(len(logits)):
        logits[i] = sigmoid(logits[i])
    return logits


@kernel
def calibrate_scores(priorities: Floats, exponent: float, calibration: Floats) -> Floats:
    """From descending priorities, which are probabilities p to `exponent`, to scores in 0 to 1.

    A score's logit is the dot product of `calibration` with (1, log p, √p).
    """
    scores = np.empty_like(priorities)
    for i in range(len(priorities)):
        log_probability = log(priorities[i]) / np.float32(exponent)
        root = exp(np.float32(0.5) * log_probability)
        scores[i] = sigmoid(
            calibration[0] + calibration[1] * log_probability + calibration[2] * root
        )
    for i in range(1, len(scores)):  # Rounding errors must not reverse the order.
        scores[i] = min(scores[i], scores[i - 1])
    return scores


@kernel
def compute_side_support(
    scorer: Scorer, sides: Sides, candidates: Candidates, band: float
) -> Floats:
    """The smallest fraction of its Σ w·m that each box loses when one side moves in by `band`.

    An object's contour reaches all four sides of its box. Unrelated contours that a box happens
    to enclose mostly reach one or two each.
    """
    boxes, enclosed, _ = candidates
    min_loss = enclosed.copy()
    for side in range(4):
        before, others, mass = sides[side]
        for i in range(len(boxes)):
            box = get_box(boxes, i)
            own, following, opposite, preceding = compute_reaches(
                box, side, scorer.width, scorer.height
            )
            length = box[3] - box[1] if side & 1 else box[2] - box[0]
            start, stop = before[uintp(own - int(length * band + 0.5))], before[uintp(own)]
            loss = sum_mass_inside(others, mass, start, stop, (following, opposite, preceding))
            min_loss[i] = min(min_loss[i], loss)
    fractions = np.empty(len(boxes), np.float32)
    for i in range(len(boxes)):
        fractions[i] = min_loss[i] / max(enclosed[i], 1)
    return fractions

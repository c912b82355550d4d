"""Parameters, presets and the result type. Light enough for `--help` to import."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NamedTuple

from edgeboxes.errors import UsageError
from edgeboxes.options import Options, check_known_keywords, make_option

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# Raise it whenever the same image and parameters give other boxes: outputs record it.
ALGORITHM_REVISION = 3

# The parameters that name a model, each with its value that needs none.
MODEL_PARAMETERS = {"edges": "gradient", "descriptors": "none"}
_MIN_BOX_SIZE, _MAX_BOX_SIZE = 4, 1e6  # The second stands for infinity, which JSON cannot hold.


class Proposals(NamedTuple):
    """Boxes, best first: (n, 4) `x0, y0, x1, y1` in whole pixels, and (n,) scores."""

    boxes: NDArray[np.float32]
    scores: NDArray[np.float32]


@dataclass(frozen=True)
class NumericRange:
    """The check of a numeric parameter."""

    low: float
    high: float
    kind: type

    def __call__(self, value: Any, name: str) -> float:
        allowed, noun = (Integral, "an integer") if self.kind is int else (Real, "a number")
        is_number: bool = isinstance(value, allowed) and not isinstance(value, bool)
        if not (is_number and self.low <= value <= self.high):
            raise UsageError(f"{name} must be {noun} from {self.low} to {self.high}: {value!r}")
        return self.kind(value)  # So that 2, 2.0 and a NumPy scalar are recorded identically.


def _make_number(default: float | None, low: float, high: float, meaning: str) -> Any:
    kind = int if isinstance(default, int) else float
    return make_option(default, NumericRange(low, high, kind), "N", meaning, type=kind)


def _parse_model(value: Any, name: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise UsageError(f"{name} must be 'net', {MODEL_PARAMETERS[name]!r} or a path: {value!r}")
    return os.fspath(value)


def _parse_size_range(value: Any, name: str) -> tuple[float, float]:
    pair = tuple(value) if isinstance(value, Iterable) else ()
    if len(pair) == 2 and all(isinstance(size, Real) for size in pair):
        min_size, max_size = float(pair[0]), min(float(pair[1]), _MAX_BOX_SIZE)
        if 0 <= min_size <= max_size and max_size >= _MIN_BOX_SIZE:
            return min_size, max_size
    raise UsageError(f"{name} must be (MIN, MAX), MAX at least MIN and {_MIN_BOX_SIZE}: {value!r}")


@dataclass(frozen=True)
class Parameters(Options):
    """Everything that decides an image's boxes. The defaults are the paper's Edge Boxes 70."""

    max_boxes: int = _make_number(1000, 1, 100_000, "maximum number of boxes per image")
    box_size: tuple[float, float] | None = make_option(
        None,
        _parse_size_range,
        ("MIN", "MAX"),
        "minimum and maximum square root of a box's area",
        type=float,
        nargs=2,
    )
    box_aspect: float | None = _make_number(None, 1, 1000, "largest ratio of a box's sides")
    edges: str = make_option(
        "net", _parse_model, "MODEL", "the edge detector: net, gradient or a path"
    )
    descriptors: str = make_option(
        "none", _parse_model, "MODEL", "the network that seeds and ranks: net, none or a path"
    )
    working_pixels: int = _make_number(
        640 * 480, 1024, 250_000_000, "larger images are reduced to this many pixels"
    )
    thinning_radius: int = _make_number(
        2, 1, 3, "an edge pixel is the strongest within this distance"
    )
    min_edge_magnitude: float = _make_number(0.1, 0, 1, "weaker edge pixels are dropped")

    max_turn: float = _make_number(
        math.pi / 2, 0.01, 7, "radians that an edge group may turn in all"
    )
    min_group_magnitude: float = _make_number(0.5, 0, 1000, "weaker groups join their neighbours")
    affinity_radius: int = _make_number(2, 1, 4, "groups within this many pixels have an affinity")
    gamma: float = _make_number(2.0, 0.1, 16, "how quickly affinity falls as contours bend")
    max_affinity: float = _make_number(1.0, 0, 1, "affinity of two groups in one straight line")
    min_affinity: float = _make_number(0.05, 0.001, 1, "smaller products of affinities count as 0")
    kappa: float = _make_number(1.5, 0, 3, "exponent of the box size that divides the score")

    alpha: float = _make_number(0.65, 0.3, 0.9, "IoU of neighbouring windows")
    min_area: float = _make_number(1000.0, 9, 250_000_000, "smallest window, in working pixels")
    max_aspect: float = _make_number(3.0, 1, 20, "largest ratio of a window's sides")
    min_score: float = _make_number(
        0.01,
        0,
        1000,
        "only windows whose Eq. 4 is higher are refined. This does not filter boxes: "
        "use --score-threshold with export or show",
    )
    windows: int = _make_number(5000, 1, 100_000, "windows refined for each 1,000 boxes requested")
    peak_preference: float = _make_number(0.0, 0, 100, "favours windows that beat their neighbours")
    first_step: float = _make_number(0.5, 0, 2, "refinement's first step, in window strides")
    min_step: float = _make_number(2.0, 0.5, 1000, "refinement stops at steps of this many pixels")

    seeds: int = _make_number(1000, 1, 100_000, "seeds ranked for each 1,000 boxes requested")
    seed_step: float = _make_number(0.2, 0, 0.5, "refinement's first step, as a fraction of a seed")
    recombined: int = _make_number(
        0, 0, 1000, "best boxes whose sides are recombined with their neighbours'"
    )

    score_weight: float = _make_number(1.0, 0.1, 2, "exponent of the paper's score in the ranking")
    side_support: float = _make_number(
        0.0, 0, 4, "favours boxes whose contours reach all four sides"
    )
    clutter_penalty: float = _make_number(0.0, 0, 2, "demotes boxes with many edges around them")
    colour_contrast: float = _make_number(
        0.0, 0, 2, "favours boxes of another colour than around them"
    )
    size_preference: float = _make_number(
        0.0, -1, 1, "favours large boxes, or small ones if negative"
    )
    tall_preference: float = _make_number(
        0.0, -1, 1, "favours tall boxes, or wide ones if negative"
    )
    descriptor_pixels: int = _make_number(
        64_000, 4096, 4_000_000, "size at which large seeds are predicted"
    )
    descriptor_weight: float = _make_number(1.0, 0, 2, "weight of the seeds' cues in the ranking")
    calibrated: int = _make_number(0, 0, 1, "1 gives scores as probabilities, even without seeds")
    tail_lift: float = _make_number(1.2, 0, 10, "raises low probabilities, for a more varied list")
    inset: int = _make_number(0, 0, 1, "pixels by which sides move in, onto the contour")
    beta: float = _make_number(0.75, 0, 1, "IoU above which the worse of two boxes is dropped")
    eta: float = _make_number(1.0, 0.5, 1, "multiplies beta after each kept box, down to 0.5")
    soft_overlap: float = _make_number(
        1.0, 0, 1, "IoU above which the worse of two boxes is demoted"
    )
    part_penalty: float = _make_number(0.0, 0, 1, "demotes boxes that are inside a better box")

    @property
    def has_calibrated_scores(self) -> bool:
        return bool(self.calibrated) or self.descriptors != "none"

    @property
    def priority_exponent(self) -> float:
        """Selection is by probability to this power, so a lower one makes overlap matter more."""
        return 1 / (1 + self.tail_lift)

    @property
    def limits_boxes(self) -> bool:
        return self.box_size is not None or self.box_aspect is not None

    def get_working_pixels(self, size: tuple[int, int]) -> int:
        """The most pixels that an image of this full (width, height) is worked on at."""
        if self.box_size is None:
            return self.working_pixels
        # Enough for the smallest requested box to fill the preset's smallest window.
        fraction = min(self.min_area / max(self.box_size[0], 1) ** 2, 1)
        return max(self.working_pixels, math.ceil(size[0] * size[1] * fraction))


# What most users need. The rest are for tuning.
COMMON_PARAMETERS = (
    "max_boxes",
    "box_size",
    "box_aspect",
    "working_pixels",
    "beta",
    "soft_overlap",
    "edges",
    "descriptors",
)

# Tuned on the benchmark's `fit` and `coco` images: see docs/networks.md.
_DEFAULT = Parameters(
    descriptors="net",
    calibrated=1,
    min_edge_magnitude=0.07,
    max_turn=1.5,
    min_group_magnitude=1,
    gamma=1.7,
    max_affinity=0.95,
    alpha=0.6,
    min_area=500,
    max_aspect=3.2,
    min_score=0,
    windows=1000,
    peak_preference=1.5,
    kappa=1.6,
    seeds=1300,
    first_step=0.42,
    min_step=2.5,
    recombined=50,
    score_weight=0.7,
    side_support=0.45,
    tall_preference=0.14,
    inset=1,
    beta=1,
    soft_overlap=0.35,
)
_FAST = replace(
    _DEFAULT,
    working_pixels=320 * 200,
    min_group_magnitude=0.6,
    min_area=340,
    max_aspect=3,
    windows=1100,
    min_step=2,
    seeds=600,
    recombined=15,
    soft_overlap=0.45,
)
# Without seeds, a preset that was tuned with them needs more windows and further cues.
_WITHOUT_SEEDS = {"windows": 2500, "colour_contrast": 0.18, "clutter_penalty": 0.13}
# A search for small boxes in a large image has many more objects to find.
_WITH_BOX_SIZE = {"windows": 2500, "min_step": 2}

PRESETS = {
    "default": _DEFAULT,
    "fast": _FAST,
    "objects": replace(_DEFAULT, max_boxes=30, beta=0.48, part_penalty=0.35),
    # Strong suppression needs more windows to fill the list.
    "paper-50": Parameters(beta=0.55, windows=20_000),
    "paper-70": Parameters(),
    "paper-90": Parameters(alpha=0.85, beta=0.95),
}


def resolve_parameters(preset: str = "default", **overrides: Any) -> Parameters:
    """The preset's parameters with `overrides` applied, validated."""
    if preset not in PRESETS:
        raise UsageError(f"unknown preset {preset!r}: choose from {', '.join(PRESETS)}")
    check_known_keywords(overrides, Parameters.get_keywords(), "parameter")
    if overrides.get("descriptors") == "none" and PRESETS[preset].descriptors != "none":
        overrides = _WITHOUT_SEEDS | overrides
    if overrides.get("box_size") is not None and PRESETS[preset].descriptors != "none":
        overrides = _WITH_BOX_SIZE | overrides
    return replace(PRESETS[preset], **overrides) if overrides else PRESETS[preset]

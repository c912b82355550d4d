"""Samples of any type and range to 8 bits, keeping contrast despite no-data values and outliers."""

import math
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

STRIP_PIXELS = 1 << 22  # A large image is converted in strips, so it is never in memory twice.
SAMPLE_PIXELS = 1 << 16  # Enough to estimate a band's range.
MAX_OUTLIER_FRACTION = 0.01  # Of a band, at each end.
# A greater fraction beyond the range is small objects or a border, and gets a distinct intensity.
MIN_REGION_FRACTION = 0.0025
# Values that span less than this fraction of their type's default scale are stretched.
MIN_CONTRAST = 0.25
MAX_FILL_VALUES = 3  # At each end.
# A fill value's gap to the other values is at least this multiple of their span. An image with
# few distinct values, such as a drawing, may have large gaps by design.
FILL_GAP_RATIO, DRAWING_FILL_GAP_RATIO, MAX_DRAWING_VALUES = 4, 100, 32


def scale_to_full_range(values: NDArray[Any]) -> NDArray[np.uint8]:
    """For alpha, inks and palettes: 0 stays 0, and the top of the values' default scale is 255."""
    if values.dtype == np.uint8:
        return values
    black, gain = _get_default_scale(float(np.fmax.reduce(values, axis=None)), values.dtype)
    return _map_to_uint8(values, black, gain)


def rescale_to_uint8(values: NDArray[Any], no_data: float | None = None) -> NDArray[np.uint8]:
    """H×W×C photographs keep their brightness. Measurements, such as heat, are stretched."""
    if values.dtype == np.bool_ or (values.dtype == np.uint8 and no_data is None):
        return scale_to_full_range(values)
    step = math.ceil(math.sqrt(values[..., 0].size / SAMPLE_PIXELS))
    ranges = []
    for band in np.moveaxis(values, -1, 0):
        valid = _select_valid(band[::step, ::step], no_data)
        if not valid.size or valid.min() == valid.max():  # The sample may have missed every detail.
            valid = _select_valid(band, no_data)
        ranges.append(
            (*_estimate_range(valid), float(np.median(valid))) if valid.size else (0, 0, 0)
        )
    low, high, median = np.array(ranges, np.float64).T
    black, gain = _get_default_scale(high.max(), values.dtype)
    if low.min() >= 0 and (high - low).max() * gain >= 255 * MIN_CONTRAST:
        return _map_to_uint8(values, black, gain, no_data, median)
    return _map_to_uint8(values, low, 255 / np.where(high > low, high - low, 1), no_data, median)


def _get_default_scale(top: float, dtype: np.dtype[Any]) -> tuple[float, float]:
    """Black and gain for floats from 0 to 1, or else for the top 8 of the bits in use."""
    if dtype.kind in "bf" and not top > 1.001:  # Slightly more is rounding, as after a resize.
        return -0.5 / 255, 255
    return 0, 2.0 ** -max(int(top).bit_length() - 8, 0)


def _estimate_range(values: NDArray[Any]) -> tuple[float, float]:
    """The minimum and maximum of the values that are not outliers."""
    minimum, maximum = _get_range_without_fill_values(np.unique(values).astype(np.float64))
    # Saturation is one of the extremes, and may be common.
    inner = values[(values > minimum) & (values < maximum)].astype(np.float64)
    low, high = (
        np.quantile(inner, [MAX_OUTLIER_FRACTION, 1 - MAX_OUTLIER_FRACTION])
        if inner.size
        else (0, 0)
    )
    if low == high:
        low, high = minimum, maximum
    span = high - low
    below, above = values < low - span, values > high + span
    inliers = values[~(below | above)]
    return (
        float(inliers.min()) - span / 4 * (below.mean() > MIN_REGION_FRACTION),
        float(inliers.max()) + span / 4 * (above.mean() > MIN_REGION_FRACTION),
    )


def _get_range_without_fill_values(distinct: NDArray[np.float64]) -> tuple[float, float]:
    """The minimum and maximum, excluding a few values that are very far from all others.

    That is how undeclared no-data values look, however many pixels have them.
    """
    gap_ratio = FILL_GAP_RATIO if len(distinct) > MAX_DRAWING_VALUES else DRAWING_FILL_GAP_RATIO
    ends = range(MAX_FILL_VALUES, -1, -1)
    for first, dropped in product(ends, ends):
        if first < (last := len(distinct) - 1 - dropped):
            gaps = [distinct[first] - distinct[first - 1]] if first else []
            gaps += [distinct[last + 1] - distinct[last]] if dropped else []
            if all(gap / gap_ratio > distinct[last] - distinct[first] for gap in gaps):
                return distinct[first], distinct[last]
    return distinct[0], distinct[-1]


def _select_valid(values: NDArray[Any], no_data: float | None) -> NDArray[Any]:
    return values[~_is_missing(values, no_data)]


def _is_missing(values: NDArray[Any], no_data: float | None) -> NDArray[np.bool_]:
    missing = ~np.isfinite(values)
    with np.errstate(over="ignore"):  # The declared value may not fit the type.
        return missing if no_data is None else missing | (values == no_data)


def _map_to_uint8(
    values: NDArray[Any], black: Any, gain: Any, no_data: float | None = None, fill: Any = None
) -> NDArray[np.uint8]:
    """Missing values become `fill`, which makes the weakest edges.

    The declared value counts only where every band has it, since 0 is also a valid channel value.
    """
    result = np.empty(values.shape, np.uint8)
    strip_height = max(STRIP_PIXELS // values[0].size, 1)
    for top in range(0, len(values), strip_height):
        strip = values[top : top + strip_height]
        intensities = strip.astype(np.float64)
        if fill is not None and (no_data is not None or strip.dtype.kind == "f"):
            absent = _is_missing(strip, no_data).all(axis=-1, keepdims=True) | ~np.isfinite(strip)
            np.copyto(intensities, fill, where=absent)
        with np.errstate(over="ignore"):
            intensities -= black
            intensities *= gain
        result[top : top + strip_height] = np.fmin(
            np.fmax(intensities, 0, out=intensities), 255, out=intensities
        )
    return result

"""Logarithms and powers by polynomials, to about 1e-6.

NumPy's and libm's results differ between processors in their last bit, which is enough to reorder
boxes. These use IEEE arithmetic alone, so they are identical everywhere, and LLVM vectorises them.
"""

import math

import numpy as np

from edgeboxes.core.jit import Floats, fast_max, fast_min, inlined, kernel

_ONE, _TINY = np.float32(1), np.float32(1e-30)
_LOG_2, _INVERSE_LOG_2 = np.float32(math.log(2)), np.float32(1 / math.log(2))
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127
_SQRT_HALF_BITS = np.float32(math.sqrt(0.5)).view(np.int32)
_MAX_ARGUMENT = np.float32(80)
_ATANH_SERIES = tuple(np.float32(2 / n) for n in (7, 5, 3, 1))
_EXP_SERIES = tuple(np.float32(1 / math.factorial(n)) for n in range(6, -1, -1))


@inlined
def log(value: np.float32) -> np.float32:
    """The natural logarithm. A `value` below 1e-30 is treated as 1e-30."""
    bits = np.float32(fast_max(np.float32(value), _TINY)).view(np.int32)
    exponent = np.int32(bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    mantissa = np.int32(bits - (exponent << _MANTISSA_BITS)).view(np.float32)
    ratio = (mantissa - _ONE) / (mantissa + _ONE)
    total = np.float32(0)
    for coefficient in _ATANH_SERIES:
        total = total * (ratio * ratio) + coefficient
    return np.float32(exponent) * _LOG_2 + total * ratio


@inlined
def exp(value: np.float32) -> np.float32:
    """The exponential. `value` is clipped to ±80."""
    clipped = fast_min(fast_max(np.float32(value), -_MAX_ARGUMENT), _MAX_ARGUMENT)
    exponent = np.rint(clipped * _INVERSE_LOG_2)
    remainder, total = clipped - exponent * _LOG_2, np.float32(0)
    for coefficient in _EXP_SERIES:
        total = total * remainder + coefficient
    power = np.int32(np.int32(exponent) + _EXPONENT_BIAS << _MANTISSA_BITS).view(np.float32)
    return total * power


@inlined
def sigmoid(logit: np.float32) -> np.float32:
    return _ONE / (_ONE + exp(-logit))


@kernel
def raise_to_power(values: Floats, exponent: float) -> Floats:
    """`values ** exponent` for non-negative `values`."""
    powers = np.empty_like(values)
    for i in range(len(values)):
        powers[i] = exp(log(values[i]) * np.float32(exponent))
    return powers

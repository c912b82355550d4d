"""Logistic regression, by Newton's method."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit

Array = NDArray[np.floating]
_ITERATION_COUNT = 12


def fit_logistic(features: Array, targets: Array, weights: Array, penalty: float) -> Array:
    """Coefficients for (n, m) `features`, of which the first is constant.

    `targets` are probabilities, and `penalty` is the L2 penalty on standardized coefficients.
    """
    features = features.astype(np.float64)
    ridge = np.diag(penalty * features.var(axis=0) + 1e-6)
    coefficients = np.zeros(features.shape[1])
    for _ in range(_ITERATION_COUNT):
        predicted = expit(features @ coefficients)
        gradient = features.T @ (weights * (predicted - targets)) + ridge @ coefficients
        hessian = (features.T * (weights * predicted * (1 - predicted))) @ features + ridge
        coefficients -= np.linalg.solve(hessian, gradient)
    return coefficients

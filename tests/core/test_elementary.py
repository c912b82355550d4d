import numpy as np
import pytest
from scipy.special import expit

from edgeboxes.core.elementary import exp, log, raise_to_power, sigmoid


@pytest.mark.parametrize(
    ("function", "reference", "values"),
    [
        (log, np.log, np.geomspace(1e-29, 1e30, 500)),
        (exp, np.exp, np.linspace(-80, 80, 500)),
        (sigmoid, expit, np.linspace(-30, 30, 500)),
    ],
)
def test_function_matches_numpy(function, reference, values):
    values = np.float32(values)
    np.testing.assert_allclose(list(map(function, values)), reference(np.float64(values)), 1e-5)


def test_power_of_zero_is_negligible_and_finite():
    assert raise_to_power(np.float32([0, 0.25, 1]), 1.5) == pytest.approx([0, 0.125, 1], abs=1e-6)

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from edgeboxes.edges.blur import blur_plane


@pytest.mark.parametrize("shape", [(1, 1), (2, 9), (37, 70)])
@pytest.mark.parametrize(("sigma", "radius"), [(1.0, 2), (1.5, 6)])
def test_blur_matches_scipy(shape, sigma, radius):
    plane = np.random.default_rng(0).random(shape, np.float32)
    expected = gaussian_filter(plane, sigma, mode="nearest", radius=radius)
    np.testing.assert_allclose(blur_plane(plane, sigma, radius), expected, atol=1e-6)

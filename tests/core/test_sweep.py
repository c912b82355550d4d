import numba
import numpy as np
import pytest

from edgeboxes.core.sweep import LANES, sort_sides, sum_mass_inside
from tests.support.edge_maps import make_random_maps, prepare_scorer


@numba.njit
def sum_with_vectors(others, mass, start, stop, limits):
    return sum_mass_inside(others, mass, start, stop, limits)


@pytest.mark.parametrize("seed", range(3))
def test_vector_code_matches_numpy_version_for_every_range(seed):
    rng, count = np.random.default_rng(seed), 3 * LANES + 5
    others = rng.integers(31_990, 32_000, (3, count + LANES), np.int16)
    mass = rng.integers(1, 1 << 24, count + LANES, np.int32)
    for start in range(count + 1):
        for stop in range(start, count + 1):
            run = others, mass, start, stop, tuple(rng.integers(31_993, 32_001, 3).tolist())
            assert sum_with_vectors(*run) == sum_mass_inside(*run)


def test_sorted_sides_have_layout_that_vector_code_requires():
    _, _, scorer = prepare_scorer(make_random_maps(0))
    for _, others, mass in sort_sides(scorer):
        assert others.shape == (3, len(mass)) == (3, len(scorer.rectangles.mass) + LANES)
        assert others.flags.c_contiguous


def test_vector_code_rejects_strided_arrays():
    with pytest.raises((TypeError, numba.TypingError), match="contiguous"):
        sum_with_vectors(
            np.zeros((3, 64), np.int16)[:, ::2], np.zeros(32, np.int32), 0, 4, (1, 1, 1)
        )

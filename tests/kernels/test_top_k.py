import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bsf_jax.kernels.choice import Kernels
from bsf_jax.kernels.top_k.common import top_k_by_groups
from tests.helpers import stable_top_k
from tests.kernels.back_ends import GPU, TPU, pallas


def hard_energies(rows, width, seed=0):
    rng = np.random.default_rng(seed)
    energies = rng.random((9, width), np.float32)
    energies[0] = np.round(3 * energies[0])
    energies[1] = 0
    energies[2, rng.integers(width, size=3)] = np.inf
    energies[2, rng.integers(width, size=2)] = np.nan, -np.nan
    energies[3].sort()
    energies[4, :-2] = 0
    energies[5] = np.nan
    energies[6] = np.round(width / 3 * energies[6])
    energies[7] = np.inf
    return np.resize(energies, (rows, width))


@pytest.mark.parametrize("platform", ["reference", "gpu without Pallas", "numba", TPU, GPU])
@pytest.mark.parametrize(
    ("rows", "width", "k"),
    [
        (1, 1, 1),
        (9, 7, 7),
        (9, 128, 16),
        (9, 1000, 3),
        (9, 1025, 1),
        (9, 4099, 17),
        (9, 8192, 16),
        (3, 32768, 32),
        (3, 1500, 130),
    ],
)
def test_selection_is_exact(platform, rows, width, k):
    others = {"reference": Kernels(), "numba": Kernels(select="numba"), "gpu without Pallas": Kernels(platform="gpu")}
    kernels, energies = others.get(platform) or pallas(platform, "select"), hard_energies(rows, width)
    np.testing.assert_array_equal(jax.jit(kernels.top_k, static_argnums=1)(energies, k), stable_top_k(energies, k))


def test_the_tpu_kernel_covers_several_tiles_of_rows():
    energies = hard_energies(141, 1024)
    np.testing.assert_array_equal(pallas("tpu", "select").top_k(energies, 5), stable_top_k(energies, 5))


@settings(max_examples=15)
@given(st.integers(1025, 70000), st.floats(0, 1), st.integers(0, 9))
def test_narrowing_by_groups_loses_nothing(width, exponent, seed):
    k, energies = int(min(width, 3000) ** exponent), hard_energies(9, width, seed)
    found = jax.jit(lambda e: top_k_by_groups(lambda keys, k: jax.lax.top_k(keys, k)[1], e, k))(energies)
    np.testing.assert_array_equal(found, stable_top_k(energies, k))

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bsf_jax.config import default_config
from bsf_jax.kernels.choice import Kernels
from bsf_jax.kernels.cpu import calls
from bsf_jax.training.optimizer import BlockMoments, step_frames
from tests.helpers import random_frames

SETTINGS = default_config().optimizer
NUMBA = Kernels(energy="numba", decode="numba", update="numba")


def best_blocks(rows, gains, x, k, bias=None, is_rectified=False):
    run = jax.jit(lambda rows, gains, bias, x: NUMBA.best_blocks(rows, gains, bias, is_rectified, x, k))
    return jax.device_get(run(rows, gains, bias, x))


@settings(max_examples=25)
@given(*(st.integers(1, most) for most in (300, 70, 220, 7, 7, 9)), st.booleans(), st.booleans())
def test_the_best_blocks_are_those_of_float64(tokens, width, num_blocks, size, ranked, k, has_bias, is_rectified):
    rng, ranked, k = np.random.default_rng(0), min(ranked, size), min(k, num_blocks)
    rows = rng.standard_normal((num_blocks, size, width)) * rng.lognormal(size=(num_blocks, size, 1))
    x = rng.standard_normal((tokens, width)) * rng.lognormal(0, 3, (tokens, 1))
    gains, bias = rng.uniform(0.5, 2, (num_blocks, ranked)), has_bias * rng.standard_normal((num_blocks, size))
    blocks, energies = best_blocks(rows, gains, x, k, bias if has_bias else None, is_rectified)

    codes = (np.einsum("nd,gbd->ngb", x, rows) + bias)[..., :ranked]
    norms = np.linalg.norm(gains * (codes.clip(min=0) if is_rectified else codes), axis=-1)
    longest = (
        np.linalg.norm(x, axis=1)[:, None] * np.linalg.norm(gains[..., None] * rows[:, :ranked], axis=(1, 2)).max()
    )
    tolerance = 6e-5 * longest + 1e-6 * norms.max(1, keepdims=True)
    assert (np.abs(np.sqrt(energies) - np.take_along_axis(norms, blocks, 1)) <= tolerance).all()
    assert (np.abs(np.sqrt(energies) + np.sort(-norms)[:, :k]) <= tolerance).all()
    assert (np.diff(np.sort(blocks)) > 0).all()


@pytest.mark.parametrize("width", [1, 8192])
def test_the_largest_inner_products_do_not_overflow(width):
    x = np.stack([np.ones(width), np.eye(1, width)[0], -np.ones(width)])
    _, energies = best_blocks(x[:, None], np.ones((3, 1)), x, 1)
    np.testing.assert_allclose(energies[:, 0], [width**2, 1, width**2], rtol=1e-2)


def test_ties_go_to_the_lower_id_and_nan_ranks_first():
    rows = np.tile(np.eye(4)[:, None], (50, 1, 1))
    x = np.array([[0, 2, 0, 1], [0, 0, 0, 0]])
    assert best_blocks(rows, np.ones((200, 1)), x, 3)[0].tolist() == [[1, 5, 9], [0, 1, 2]]
    rows[150, 0, 0] = np.nan
    blocks, energies = best_blocks(rows, np.ones((200, 1)), x, 2, is_rectified=True)
    assert blocks[0].tolist() == [150, 1]
    assert np.isnan(energies[:, 0]).all()


def test_no_bit_depends_on_the_number_of_cores(monkeypatch):
    rng = np.random.default_rng(0)
    frames, x = random_frames(rng, 50, 3, 77), rng.standard_normal((301, 77), np.float32)

    def step(frames, x):
        blocks, _ = NUMBA.best_blocks(frames, jnp.ones((50, 3)), None, False, x, 5)
        gradient = jax.grad(lambda f: ((NUMBA.reconstruct(f, jnp.ones(50), blocks, x) - x) ** 2).sum())(frames)
        return step_frames(NUMBA, SETTINGS, frames, gradient, BlockMoments(0 * frames, jnp.zeros(50)), jnp.float32(0.1))

    def with_cores(cores):
        monkeypatch.setattr(calls, "_CORES", cores)
        monkeypatch.setattr(calls, "_LEAST_WORK_FOR_A_CORE", 1)
        return jax.jit(lambda *arrays: step(*arrays))(frames, x)

    jax.tree.map(np.testing.assert_array_equal, with_cores(1), with_cores(7))


def test_an_update_leaves_its_inputs_as_they_were():
    rng = np.random.default_rng(0)
    original = random_frames(rng, 5, 2, 16)
    frames, moments = jnp.array(original), BlockMoments(jnp.zeros((5, 2, 16)), jnp.zeros(5))
    moved, _ = jax.jit(lambda *a: step_frames(NUMBA, SETTINGS, *a))(frames, frames[::-1], moments, jnp.float32(0.1))
    assert np.abs(moved - original).max() > 0.01
    np.testing.assert_array_equal(frames, original)
    assert not moments.momentum.any()

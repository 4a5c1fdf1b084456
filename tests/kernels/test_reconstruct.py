import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bsf_jax.kernels.choice import Kernels
from tests.helpers import random_frames, relative_error
from tests.kernels.back_ends import needs_new_jax, pallas


def plain(frames, gain, blocks, x):
    chosen, gains = (a.at[blocks].get(mode="fill", fill_value=0) for a in (frames, gain))
    return jnp.einsum("nk,nkbd,nkbe,ne->nd", gains, chosen, chosen, x, precision="highest")


def assert_matches_autodiff(kernels, tokens, width, num_blocks, size, k, tolerance=1e-5):
    rng = np.random.default_rng(0)
    frames, gain = random_frames(rng, num_blocks, size, width), rng.uniform(0.5, 2, num_blocks).astype(np.float32)
    x, cotangent = rng.standard_normal((2, tokens, width), np.float32)
    blocks = rng.random((tokens, num_blocks + k)).argsort()[:, :k]  # some slots are empty
    blocks[0] = np.arange(k)
    blocks = np.sort(np.minimum(blocks, num_blocks))

    def with_gradients(function, frames, gain, x):
        output, backward = jax.vjp(
            lambda frames, gain, x: function(frames, gain, jnp.array(blocks), x), frames, gain, x
        )
        return output, *backward(cotangent)

    found, expected = (
        jax.jit(with_gradients, static_argnums=0)(f, frames, gain, x) for f in (kernels.reconstruct, plain)
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert relative_error(ours, theirs) < tolerance


@pytest.mark.parametrize("decode", ["dense", "sparse", "numba"])
@settings(max_examples=8)
@given(st.integers(1, 70), st.integers(5, 40), st.integers(5, 30), st.integers(1, 5), st.integers(1, 5))
def test_gradients_equal_plain_autodiff(decode, tokens, width, num_blocks, size, k):
    assert_matches_autodiff(Kernels(decode=decode), tokens, width, num_blocks, size, k)


@pytest.mark.parametrize("decode", ["sparse", "numba"])
def test_sparse_gradients_when_the_work_is_cut_into_pieces(decode):
    assert_matches_autodiff(Kernels(decode=decode), tokens=131, width=300, num_blocks=40, size=8, k=17)


@pytest.mark.parametrize("decode", ["dense", "sparse"])
def test_bfloat16_is_close(decode):
    assert_matches_autodiff(Kernels(decode=decode, dtype="bfloat16"), 32, 64, 20, 4, 3, tolerance=2e-2)


@needs_new_jax
@pytest.mark.parametrize(
    ("dtype", "sizes", "tolerance"),
    [("float32", (5, 200, 7, 3, 3), 1e-5), ("float32", (1, 9, 1, 1, 1), 1e-5), ("bfloat16", (3, 5120, 3, 4, 2), 2e-2)],
)
def test_gpu_gradients_equal_plain_autodiff(dtype, sizes, tolerance):
    assert_matches_autodiff(pallas("gpu", "decode", dtype=dtype), *sizes, tolerance)


def test_every_dense_matmul_is_in_bfloat16_going_back_too():
    def loss(frames, gain, x):
        return (Kernels(dtype="bfloat16").reconstruct(frames, gain, jnp.zeros((5, 2), int), x) ** 2).sum()

    program = jax.jit(jax.grad(loss)).trace(jnp.ones((3, 2, 8)), jnp.ones(3), jnp.ones((5, 8)))
    matmuls = [line for line in program.lower(lowering_platforms=("cuda",)).as_text().splitlines() if "dot_gen" in line]
    assert len(matmuls) == 5
    assert all(line.count("xbf16>") == 2 for line in matmuls)

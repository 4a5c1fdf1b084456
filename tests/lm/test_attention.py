"""On a GPU this runs cuDNN's kernel. Elsewhere, XLA's attention takes its place, with the same blocks and masks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bsf_jax.lm.attention import Attention, fused_if_possible


@pytest.mark.parametrize(("length", "window", "width"), [(128, None, 256), (2112, None, 64), (2112, 100, 64)])
def test_the_gpu_path_matches_float64(length, window, width):
    attention = fused_if_possible(Attention(4, 2, width, width**-0.5, sliding_window=window))
    assert attention.is_fused
    rng = np.random.default_rng(0)
    queries, keys, values = (rng.standard_normal((1, heads, length, width)).astype(jnp.bfloat16) for heads in (4, 2, 2))
    sizes = [length // 5, length // 2]
    positions = np.concatenate([*map(np.arange, sizes), np.full(length - sum(sizes), -1)])
    found = np.asarray(jax.jit(attention._attend)(queries, keys, values, positions[None], None))
    assert np.isfinite(found).all()

    for rows in np.split(np.arange(sum(sizes)), sizes[:1]):
        q, k, v = (array[0][:, rows].astype(float) for array in (queries, keys.repeat(2, 1), values.repeat(2, 1)))
        distances = rows[:, None] - rows
        shares = np.exp(q @ k.mT * width**-0.5) * ((distances >= 0) & (distances < (window or length)))
        np.testing.assert_allclose(found[0][:, rows], shares / shares.sum(-1, keepdims=True) @ v, atol=0.03)

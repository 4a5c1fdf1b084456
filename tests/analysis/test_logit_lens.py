import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bsf_jax.analysis.blocks import logit_lens as module
from bsf_jax.analysis.blocks.logit_lens import logit_lens
from bsf_jax.errors import BsfError


@given(st.integers(1, 40), st.integers(0, 9), st.integers(1, 50), st.integers(0, 99))
def test_it_agrees_with_sorting_in_float64(vocabulary_size, directions, count, seed):
    rng = np.random.default_rng(seed)
    unembedding = rng.standard_normal((vocabulary_size, 5), np.float32) + 3
    vectors = rng.standard_normal((directions, 5))
    logits = vectors @ (unembedding - unembedding.mean(0, dtype=np.float64)).T
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_LOGITS_AT_ONCE", 64)
        top = logit_lens(unembedding, vectors, count)
    np.testing.assert_array_equal(top.promoted, np.argsort(-logits)[:, :count])
    np.testing.assert_array_equal(top.suppressed, np.argsort(logits)[:, :count])
    np.testing.assert_allclose(top.promoted_logits, -np.sort(-logits)[:, :count], atol=1e-4)
    np.testing.assert_allclose(top.suppressed_logits, np.sort(logits)[:, :count], atol=1e-4)


def test_directions_of_another_width_are_refused():
    with pytest.raises(BsfError, match=r"directions must have shape \[n, 5\]"):
        logit_lens(np.ones((7, 5)), np.ones(5))

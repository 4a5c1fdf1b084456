import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from bsf_jax.kernels.choice import Kernels, Sizes
from bsf_jax.model.selection import Growth
from tests.helpers import new_dictionary, relative_error

RNG = np.random.default_rng(0)
X = (RNG.standard_normal((400, 16)) * np.r_[6, 4, np.ones(14)]).astype(np.float32)


@pytest.mark.parametrize(("decode", "mesh"), [("dense", (1, 1)), ("sparse", (2, 2)), ("numba", (1, 4))])
def test_the_gradient_early_in_a_run_is_that_of_the_stated_loss(decode, mesh):
    dictionary = new_dictionary("anchored", Sizes(12, 3, 16, 5), mesh, Kernels(decode=decode))
    dictionary.log_gain[...] += 0.3 * RNG.standard_normal(12, np.float32)
    dictionary.offset[...] += 0.3 * RNG.standard_normal(16, np.float32)
    dictionary.fit_to_sample(X)
    structure, params, x = nnx.graphdef(dictionary), dictionary.parameters, X[:8]

    # The four loudest axes are turned down to the variance of the fifth, but to no less than a tenth.
    variances, axes = np.linalg.eigh(X.T.astype(float) @ X / len(X))
    weights = (axes * np.clip(variances[-5] / variances, 0.1, 1)) @ axes.T

    def plain(params):
        gain, frames = jnp.exp(params["log_gain"]), params["frames"]
        centred = x - jax.lax.stop_gradient(params["offset"])
        anchors = jax.lax.stop_gradient(gain * (centred @ frames[:, 0].T))
        is_active = (anchors >= jnp.sort(anchors)[:, -5:-4]) & (anchors > 0)
        # Each token sees frames of the same value, whose later rows pass on only a share of its gradient.
        shares = (anchors**2 / (centred**2).sum(1, keepdims=True))[..., None, None] ** np.c_[[0, 0.75, 0.75]]
        seen = shares * frames + jax.lax.stop_gradient((1 - shares) * frames)
        residuals = x - params["offset"] - jnp.einsum("ng,g,ngbd,ngbe,ne->nd", is_active, gain, seen, seen, centred)
        errors = jnp.einsum("nd,de,ne->n", residuals, weights, residuals)
        mean = jax.lax.stop_gradient(errors.mean())
        return mean / 0.3 * ((errors / mean + 0.05) ** 0.3).sum()

    def ours(params):
        each, early = nnx.merge(structure, params), Growth(run_left=0.9)
        return each.loss(x - each(x, np.ones(8, bool), early)[0], early)

    found, expected = (jax.jit(jax.grad(loss))(params) for loss in (ours, plain))
    # Subspace iteration only estimates the fifth variance, which lies in a flat part of the spectrum.
    assert all(relative_error(found[name], expected[name]) < 0.02 for name in ("frames", "log_gain", "offset"))
    assert relative_error(found["frames"][:, 1:], expected["frames"][:, 1:]) < 0.02  # they are far smaller


def test_a_run_ends_on_the_plain_squared_error():
    dictionary = new_dictionary("anchored", Sizes(12, 3, 16, 5))
    dictionary.fit_to_sample(X)
    assert dictionary.loss(X, Growth()) == pytest.approx((X**2).sum(), rel=1e-5)


def test_a_batch_of_masked_tokens_gives_no_gradient():
    dictionary = new_dictionary("anchored", Sizes(12, 3, 16, 5))
    assert not jax.grad(dictionary.loss)(jnp.zeros((8, 16)), Growth(run_left=0.9)).any()


def test_an_error_that_rounds_below_zero_leaves_the_gradient_finite():
    dictionary = new_dictionary("anchored", Sizes(12, 3, 16, 5), kernels=Kernels(dtype="bfloat16"))
    dictionary.loud_axes[...] = jnp.eye(4, 16)
    residuals = jnp.eye(16) * np.r_[1003, np.ones(15)]  # bfloat16 rounds 1003 up
    assert jnp.isfinite(jax.grad(dictionary.loss)(residuals, Growth(run_left=0.9))).all()

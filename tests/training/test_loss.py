import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from bsf_jax.config import load_config
from bsf_jax.kernels.choice import Kernels, Sizes
from bsf_jax.training.loss import Forward, squared_error
from tests.helpers import new_dictionary, relative_error

X = (np.random.default_rng(0).standard_normal((400, 16)) * np.r_[6, 4, np.ones(14)]).astype(np.float32)
SETTINGS = load_config("recommended").loss
SIZES = Sizes(12, 3, 16, 5)
MASK = np.ones(8, bool)


def with_later_rows_weighted(array, shares):
    """Returns a copy of the array for each token, of the same value. Later rows pass on a share of the gradient."""
    weights = jnp.where(jnp.arange(3) == 0, 1, shares[..., None])
    weights = jnp.expand_dims(weights, range(3, array.ndim + 1))
    return weights * array + jax.lax.stop_gradient((1 - weights) * array)


@pytest.mark.parametrize(("decode", "mesh"), [("dense", (1, 1)), ("sparse", (2, 2)), ("numba", (1, 4))])
def test_the_gradient_with_anchors_and_emphasis_is_that_of_the_stated_loss(decode, mesh):
    rng = np.random.default_rng(1)
    dictionary = new_dictionary("anchored", SIZES, mesh, Kernels(decode=decode), model__offset=True)
    dictionary.log_gain[...] += 0.3 * rng.standard_normal(12, np.float32)
    dictionary.offset[...] += 0.3 * rng.standard_normal(16, np.float32)
    structure, params, x = nnx.graphdef(dictionary), dictionary.parameters, X[:8]

    def plain(params):
        gain = jnp.exp(params["log_gain"])
        centred = x - jax.lax.stop_gradient(params["offset"])
        anchors = jax.lax.stop_gradient(gain * (centred @ params["frames"][:, 0].T))
        is_active = (anchors >= jnp.sort(anchors)[:, -5:-4]) & (anchors > 0)
        frames = with_later_rows_weighted(params["frames"], (anchors**2 / (centred**2).sum(1, keepdims=True)) ** 0.75)
        errors = x - params["offset"] - jnp.einsum("ng,g,ngbd,ngbe,ne->nd", is_active, gain, frames, frames, centred)
        return (errors**2).sum()

    def ours(params):
        each = nnx.merge(structure, params)
        prediction, selection = each(x, MASK, emphasis_power=SETTINGS.emphasis_power)
        return squared_error(SETTINGS, Forward(each, x, MASK, selection, x - prediction))

    found, expected = (jax.jit(jax.grad(loss))(params) for loss in (ours, plain))
    assert all(relative_error(found[name], expected[name]) < 1e-4 for name in ("frames", "log_gain", "offset"))
    assert relative_error(found["frames"][:, 1:], expected["frames"][:, 1:]) < 1e-3  # they are far smaller


def test_emphasis_weighs_the_later_rows_of_a_free_encoder_too():
    dictionary = new_dictionary("vanilla", SIZES, kernels=Kernels(decode="sparse"))
    structure, params, x = nnx.graphdef(dictionary), dictionary.parameters, X[:8]

    def plain(params):
        energies = jax.lax.stop_gradient(
            ((jnp.einsum("gbd,nd->ngb", params["encoder"], x) + params["bias"]) ** 2).sum(-1)
        )
        shares = energies / (x**2).sum(1, keepdims=True)
        encoder, bias, frames = (
            with_later_rows_weighted(params[name], shares) for name in ("encoder", "bias", "frames")
        )
        codes = jnp.einsum("ngbd,nd->ngb", encoder, x) + bias
        return jnp.einsum("ng,ngb,ngbd->nd", energies >= jnp.sort(energies)[:, -5:-4], codes, frames) + params["offset"]

    def gradient(predict):
        return jax.jit(jax.grad(lambda params: ((predict(params) - x) ** 2).sum()))(params)

    found, expected = gradient(lambda each: nnx.merge(structure, each)(x, MASK, emphasis_power=2)[0]), gradient(plain)
    assert all(relative_error(found[name], expected[name]) < 1e-4 for name in params)
    assert relative_error(found["encoder"][:, 1:], expected["encoder"][:, 1:]) < 1e-3  # they are far smaller

"""Train steps in JAX. Each function returns a step that takes a batch on the device and waits for its result."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bsf_jax.data.batch import Batch
from bsf_jax.devices.mesh import make_mesh
from bsf_jax.formats.normalization import Normalization
from bsf_jax.training.build import make_trainer
from bsf_jax.training.defaults import derive_settings


def trainer_for(shape, mesh=None, target_hardware=None, kind="", **overrides):
    config = shape.config(**overrides)
    config.update_from_flattened_dict(derive_settings(config, shape.d, config.train.tokens))
    return make_trainer(config, shape.d, mesh or make_mesh(shape.G, 1, 1), target_hardware, kind)


def ours(shape, **overrides):
    trainer = trainer_for(shape, **overrides)
    unchanged = Normalization(np.zeros(shape.d, np.float32), np.float32(1), np.float32(1e9))
    state = trainer.initial_state(unchanged)

    def step(x):
        nonlocal state
        state, _ = jax.block_until_ready(trainer.step(state, Batch(x)))

    return step


def floor(shape, dtype):
    """The encoder matmul alone."""
    weights = jax.random.normal(jax.random.key(0), (shape.d, shape.G * shape.b), dtype)
    result_type = jnp.float32 if jax.default_backend() == "cpu" else dtype  # the faster on each
    matmul = jax.jit(lambda x, weights: jnp.matmul(x.astype(dtype), weights, preferred_element_type=result_type))
    return lambda x: matmul(x, weights).block_until_ready()


def dense(shape, dtype):
    """The paper's method: QR in each forward pass, every block's code, a mask, and autodiff."""

    def loss(params, x):
        frames = jnp.linalg.qr(params["raw"])[0].mT.reshape(-1, shape.d).astype(dtype)
        codes = (x.astype(dtype) @ frames.T).reshape(len(x), shape.G, shape.b) * params["gain"][:, None]
        chosen = jax.lax.top_k(jax.lax.stop_gradient((codes**2).sum(-1)), shape.k)[1]
        mask = jnp.zeros((len(x), shape.G), bool).at[jnp.arange(len(x))[:, None], chosen].set(True)
        return (((codes * mask[..., None]).reshape(len(x), -1).astype(dtype) @ frames - x) ** 2).mean()

    def update(params, moments, x):
        updates, moments = adam.update(jax.grad(loss)(params, x), moments)
        return optax.apply_updates(params, updates), moments

    adam, update = optax.adam(1e-2), jax.jit(update, donate_argnums=(0, 1))
    params = {"raw": jax.random.normal(jax.random.key(0), (shape.G, shape.d, shape.b)), "gain": jnp.ones(shape.G)}
    state = params, adam.init(params)

    def step(x):
        nonlocal state
        state = jax.block_until_ready(update(*state, x))

    return step

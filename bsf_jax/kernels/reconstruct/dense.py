"""The reference: every block's code times a mask, differentiated by autodiff. It is all matmuls, which TPUs like."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from bsf_jax.kernels.energy.reference import project_all
from bsf_jax.kernels.matmul import matmul


def reconstruct(
    dtype: Any,
    frames: Float[Array, "G b d"],
    gain: Float[Array, " G"],
    blocks: Int[Array, "B k"],
    x: Float[Array, "B d"],
) -> Float[Array, "B d"]:
    frames = frames.astype(dtype)
    # A comparison for each slot, since a TPU scatters one element at a time.
    is_chosen = (blocks[:, :, None] == jnp.arange(len(frames))).any(1)
    codes = project_all(frames, x) * jnp.where(is_chosen, gain, 0)[..., None]
    return matmul(codes.reshape(len(x), -1), frames.reshape(-1, x.shape[1]), dtype)


def reconstruct_untied(
    dtype: Any,
    encoder: Float[Array, "G b d"],
    bias: Float[Array, "G b"],
    frames: Float[Array, "G b d"],
    blocks: Int[Array, "B k"],
    gates: Float[Array, "B k"],
    x: Float[Array, "B d"],
) -> Float[Array, "B d"]:
    by_block = jnp.where(blocks[:, :, None] == jnp.arange(len(frames)), gates[..., None], 0).sum(1)
    codes = (project_all(encoder.astype(dtype), x) + bias) * by_block[..., None]
    return matmul(codes.reshape(len(x), -1), frames.reshape(-1, x.shape[1]), dtype)

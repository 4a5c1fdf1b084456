"""One pre-norm transformer decoder. A family of models is an `Architecture` and a way to name its weights."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from bsf_jax.kernels.matmul import matmul

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


@dataclasses.dataclass(frozen=True)
class Architecture:
    width: int
    mlp_width: int
    num_layers: int
    num_heads: int
    vocabulary_size: int
    max_positions: int
    norm_epsilon: float
    activation: str
    attention_scales: tuple[float, ...]  # one a layer


class Affine(NamedTuple):
    weight: Float[Array, "*inputs outputs"]
    bias: Float[Array, " outputs"]


class Embedding(NamedTuple):
    tokens: Float[Array, "vocabulary d"]
    positions: Float[Array, "T d"]


class Layer(NamedTuple):
    attention_norm: Affine
    query_key_value: Affine
    attention_out: Affine
    mlp_norm: Affine
    mlp_in: Affine
    mlp_out: Affine


@jax.jit
def embed(embedding: Embedding, token_ids: Int[Array, "n T"]) -> Float[Array, "n T d"]:
    """The residual stream stays in float32 whatever the weights' type."""
    return embedding.tokens[token_ids].astype(jnp.float32) + embedding.positions[: token_ids.shape[1]]


@functools.partial(jax.jit, static_argnames=("architecture", "attention_scale"), donate_argnames="residual")
def apply_layer(
    layer: Layer, residual: Float[Array, "n T d"], architecture: Architecture, attention_scale: float
) -> Float[Array, "n T d"]:
    """Compiled once, and run for every layer."""
    normed = _layer_norm(layer.attention_norm, residual, architecture.norm_epsilon)
    residual += _linear(layer.attention_out, _attend(layer, normed, architecture.num_heads, attention_scale))
    normed = _layer_norm(layer.mlp_norm, residual, architecture.norm_epsilon)
    return residual + _linear(layer.mlp_out, ACTIVATIONS[architecture.activation](_linear(layer.mlp_in, normed)))


def _attend(layer: Layer, x: Float[Array, "n T d"], num_heads: int, scale: float) -> Float[Array, "n T d"]:
    n, length, _ = x.shape
    dtype = layer.query_key_value.weight.dtype
    heads = _linear(layer.query_key_value, x).reshape(n, length, 3, num_heads, -1)
    query, key, value = heads.transpose(2, 0, 3, 1, 4)
    scores = scale * matmul(query, key.mT, dtype)
    weights = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf))
    return matmul(weights, value, dtype).swapaxes(1, 2).reshape(x.shape)


def _layer_norm(norm: Affine, x: Float[Array, "n T d"], epsilon: float) -> Float[Array, "n T d"]:
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + epsilon) * norm.weight + norm.bias


def _linear(linear: Affine, x: Float[Array, "n T inputs"]) -> Float[Array, "n T outputs"]:
    return matmul(x, linear.weight, linear.weight.dtype) + linear.bias

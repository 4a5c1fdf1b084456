"""One pre-norm transformer decoder. A family of models is an `Architecture` and a way to name its weights."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from bsf_jax.kernels.matmul import matmul
from bsf_jax.lm.rotary import Rotary, rotate

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_fast": jax.nn.gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}
_HIDDEN = -1e30  # not -inf: padding sees no key at all, and must still stay finite


@dataclasses.dataclass(frozen=True)
class Attention:
    """What may differ from layer to layer."""

    scale: float
    rotary: Rotary | None = None
    window: int | None = None  # how many keys a token sees, its own included
    cap: float | None = None


@dataclasses.dataclass(frozen=True)
class Architecture:
    width: int
    mlp_width: int
    num_heads: int
    num_key_heads: int
    head_width: int
    attention: tuple[Attention, ...]
    activation: str
    norm_epsilon: float
    is_gated: bool = False
    centres_norms: bool = False  # LayerNorm does, and RMSNorm does not
    norm_offset: float = 0.0  # Gemma stores a norm's weight less one
    is_parallel: bool = False  # the MLP reads the residual from before attention
    embedding_scale: float = 1.0
    logit_cap: float | None = None


class Affine(NamedTuple):
    weight: Float[Array, "*inputs outputs"]
    bias: Float[Array, " outputs"] | None = None


class Embedding(NamedTuple):
    tokens: Float[Array, "vocabulary d"]
    positions: Float[Array, "T d"] | None = None


class Layer(NamedTuple):
    attention_norm: Affine
    query: Affine
    key: Affine
    value: Affine
    attention_out: Affine
    mlp_norm: Affine
    mlp_in: Affine
    mlp_out: Affine
    mlp_gate: Affine | None = None
    query_norm: Affine | None = None
    key_norm: Affine | None = None
    attention_out_norm: Affine | None = None
    mlp_out_norm: Affine | None = None


class Cache(NamedTuple):
    """A layer's keys and values so far, with room for those to come."""

    keys: Float[Array, "n heads S width"]
    values: Float[Array, "n heads S width"]
    positions: Int[Array, "n S"]  # -1 for padding, and for room that is not yet used
    used: Int[Array, ""] | int


@functools.partial(jax.jit, static_argnames=("architecture", "by_sequence"))
def embed(
    embedding: Embedding,
    token_ids: Int[Array, "n T"],
    positions: Int[Array, "n T"],
    architecture: Architecture,
    by_sequence: jax.NamedSharding,
) -> Float[Array, "n T d"]:
    """The residual stream stays in float32 whatever the weights' type."""
    residual = embedding.tokens[token_ids].astype(jnp.float32) * architecture.embedding_scale
    if embedding.positions is not None:
        residual += embedding.positions[jnp.maximum(positions, 0)]
    return jax.lax.with_sharding_constraint(residual, by_sequence)


@functools.partial(jax.jit, static_argnames=("architecture", "attention", "replicated"), donate_argnames="cache")
def apply_layer(
    layer: Layer,
    residual: Float[Array, "n T d"],
    positions: Int[Array, "n T"],
    cache: Cache | None,
    architecture: Architecture,
    attention: Attention,
    replicated: jax.NamedSharding,
) -> tuple[Float[Array, "n T d"], Cache | None]:
    """Compiled once, and run for every layer. Only now are the layer's weights whole on a device. Padding is at -1."""
    layer = jax.lax.with_sharding_constraint(layer, replicated)
    norm = functools.partial(_norm, architecture)
    attended, cache = _attend(layer, norm(layer.attention_norm, residual), positions, cache, architecture, attention)
    attended = residual + norm(layer.attention_out_norm, _linear(layer.attention_out, attended))
    x = norm(layer.mlp_norm, residual if architecture.is_parallel else attended)
    activate, hidden = ACTIVATIONS[architecture.activation], _linear(layer.mlp_in, x)
    hidden = activate(_linear(layer.mlp_gate, x)) * hidden if layer.mlp_gate else activate(hidden)
    return attended + norm(layer.mlp_out_norm, _linear(layer.mlp_out, hidden)), cache


@functools.partial(jax.jit, static_argnames="architecture")
def unembed(
    norm: Affine, rows: Float[Array, "vocabulary d"], residual: Float[Array, "n T d"], architecture: Architecture
) -> Float[Array, "n T vocabulary"]:
    return _capped(matmul(_norm(architecture, norm, residual), rows.T, rows.dtype), architecture.logit_cap)


def _attend(
    layer: Layer,
    x: Float[Array, "n T d"],
    positions: Int[Array, "n T"],
    cache: Cache | None,
    architecture: Architecture,
    attention: Attention,
) -> tuple[Float[Array, "n T inner"], Cache | None]:
    (n, length, _), dtype, width = x.shape, layer.query.weight.dtype, architecture.head_width

    def heads(linear: Affine, norm: Affine | None = None, rotary: Rotary | None = None) -> Array:
        split = _norm(architecture, norm, _linear(linear, x).reshape(n, length, -1, width)).swapaxes(1, 2)
        return rotate(split, positions, rotary) if rotary else split

    query = heads(layer.query, layer.query_norm, attention.rotary)
    keys, values, key_positions = heads(layer.key, layer.key_norm, attention.rotary), heads(layer.value), positions
    if cache:
        put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=cache.used)
        keys, values = put(cache.keys, keys, axis=2), put(cache.values, values, axis=2)
        key_positions = put(cache.positions, positions, axis=1)
        cache = Cache(keys, values, key_positions, cache.used + length)
    distances = positions[:, :, None] - key_positions[:, None]
    is_seen = (key_positions[:, None] >= 0) & (distances >= 0) & (distances < (attention.window or 2**30))
    if not cache:  # a row may hold several windows
        windows = jnp.cumsum(positions == 0, axis=1)
        is_seen &= windows[:, :, None] == windows[:, None]
    # The queries that share a key head are stacked, so its keys are never copied.
    scores = attention.scale * matmul(query.reshape(n, architecture.num_key_heads, -1, width), keys.mT, dtype)
    by_head = _capped(scores, attention.cap).reshape(n, architecture.num_heads, length, -1)
    weights = jax.nn.softmax(jnp.where(is_seen[:, None], by_head, _HIDDEN)).reshape(scores.shape)
    return matmul(weights, values, dtype).reshape(query.shape).swapaxes(1, 2).reshape(n, length, -1), cache


def _norm(architecture: Architecture, norm: Affine | None, x: Float[Array, "... d"]) -> Float[Array, "... d"]:
    if norm is None:
        return x
    if architecture.centres_norms:
        x -= x.mean(-1, keepdims=True)
    x *= jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + architecture.norm_epsilon)
    x *= norm.weight.astype(jnp.float32) + architecture.norm_offset
    return x if norm.bias is None else x + norm.bias


def _linear(linear: Affine, x: Float[Array, "n T inputs"]) -> Float[Array, "n T outputs"]:
    product = matmul(x, linear.weight, linear.weight.dtype)
    return product if linear.bias is None else product + linear.bias


def _capped(x: Array, cap: float | None) -> Array:
    return cap * jnp.tanh(x / cap) if cap else x

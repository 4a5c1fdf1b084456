"""One pre-norm transformer decoder. A family of models is an `Architecture` and a way to name its weights."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from bsf_jax.lm.attention import Attention, AttentionWeights, KeyCache
from bsf_jax.lm.linear_attention import LinearAttention, LinearAttentionWeights, StateCache
from bsf_jax.lm.parts import Affine, Norm, capped, linear

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_fast": jax.nn.gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}
Cache = KeyCache | StateCache


@dataclasses.dataclass(frozen=True)
class Architecture:
    width: int
    mlp_width: int
    attention: tuple[Attention | LinearAttention, ...]  # one for each layer
    activation: str
    norm: Norm
    is_gated: bool = False
    is_parallel: bool = False  # the MLP reads the residual from before attention
    embedding_scale: float = 1.0
    logit_cap: float | None = None


class Embedding(NamedTuple):
    tokens: Float[Array, "vocabulary d"]
    positions: Float[Array, "T d"] | None = None


class Layer(NamedTuple):
    attention_norm: Affine
    attention: AttentionWeights | LinearAttentionWeights
    attention_out: Affine
    mlp_norm: Affine
    mlp_in: Affine
    mlp_out: Affine
    mlp_gate: Affine | None = None
    attention_out_norm: Affine | None = None
    mlp_out_norm: Affine | None = None


@functools.partial(jax.jit, static_argnames=("architecture", "by_row"))
def embed(
    embedding: Embedding,
    token_ids: Int[Array, "n T"],
    positions: Int[Array, "n T"],
    architecture: Architecture,
    by_row: NamedSharding,
) -> Float[Array, "n T d"]:
    """Returns the residual stream that enters the first layer. It is float32, whatever the weights' type."""
    residual = jax.lax.with_sharding_constraint(embedding.tokens[token_ids], by_row)
    residual = residual.astype(jnp.float32) * architecture.embedding_scale
    if embedding.positions is not None:
        residual += embedding.positions[jnp.maximum(positions, 0)]
    return jax.lax.with_sharding_constraint(residual, by_row)


@functools.partial(jax.jit, static_argnames=("architecture", "attention", "by_row"), donate_argnames="cache")
def apply_layer(
    layer: Layer,
    residual: Float[Array, "n T d"],
    positions: Int[Array, "n T"],
    cache: Cache | None,
    architecture: Architecture,
    attention: Attention | LinearAttention,
    by_row: NamedSharding,
) -> tuple[Float[Array, "n T d"], Cache | None]:
    """Runs a layer. Each device gathers the layer's weights, and then works on its own rows alone.

    `positions` counts from 0 in each window of a row, and is -1 for padding. Layers of one kind share a program.
    """
    rows = by_row.spec
    on_each_device = jax.shard_map(
        functools.partial(_layer, architecture, attention),
        mesh=by_row.mesh,
        in_specs=(PartitionSpec(), rows, rows, rows),
        out_specs=rows,
        check_vma=False,
    )
    return on_each_device(layer, residual, positions, cache)


@functools.partial(jax.jit, static_argnames="architecture")
def unembed(
    norm: Affine, rows: Float[Array, "vocabulary d"], residual: Float[Array, "n T d"], architecture: Architecture
) -> Float[Array, "n T vocabulary"]:
    """Returns the logits for what left the last layer."""
    return capped(linear(Affine(rows), architecture.norm(norm, residual), jnp.float32), architecture.logit_cap)


def _layer(
    architecture: Architecture,
    attention: Callable[..., tuple[Array, Any]],
    layer: Layer,
    residual: Float[Array, "n T d"],
    positions: Int[Array, "n T"],
    cache: Cache | None,
) -> tuple[Float[Array, "n T d"], Cache | None]:
    norm = architecture.norm
    heads, cache = attention(layer.attention, norm(layer.attention_norm, residual), positions, cache, norm)
    attended = residual + norm(layer.attention_out_norm, linear(layer.attention_out, heads, jnp.float32))
    x = norm(layer.mlp_norm, residual if architecture.is_parallel else attended)
    activate = ACTIVATIONS[architecture.activation]
    hidden = linear(layer.mlp_in, x)
    hidden = activate(linear(layer.mlp_gate, x)) * hidden if layer.mlp_gate else activate(hidden)
    return attended + norm(layer.mlp_out_norm, linear(layer.mlp_out, hidden, jnp.float32)), cache

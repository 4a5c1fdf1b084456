"""A pre-norm transformer decoder, as pure functions of one layer's weights.

A layer computes:

    attention_output = attention(norm(x))                   the `attention` site
    mlp_output = mlp(norm(x + attention_output))            the `mlp` site; a parallel layer reads norm(x)
    x + attention_output + mlp_output                       the `residual` site
"""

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
from bsf_jax.lm.reads_and_edits import SITES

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
class DecoderSpec:
    """A model's sizes and options. It holds no weights, so it is a static argument of every program."""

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
    """The embeddings of tokens, and of positions if the model learns them."""

    tokens: Float[Array, "vocabulary d"]
    positions: Float[Array, "T d"] | None = None


class Layer(NamedTuple):
    """The weights of one layer."""

    attention_norm: Affine
    attention: AttentionWeights | LinearAttentionWeights
    attention_out: Affine
    mlp_norm: Affine
    mlp_in: Affine
    mlp_out: Affine
    mlp_gate: Affine | None = None
    attention_out_norm: Affine | None = None
    mlp_out_norm: Affine | None = None


@functools.partial(jax.jit, static_argnames=("spec", "by_row"))
def embed(
    embedding: Embedding,
    token_ids: Int[Array, "n T"],
    positions: Int[Array, "n T"],
    spec: DecoderSpec,
    by_row: NamedSharding,
) -> Float[Array, "n T d"]:
    """Returns the residual stream that enters the first layer. It is float32, whatever the weights' type."""
    residual = jax.lax.with_sharding_constraint(embedding.tokens[token_ids], by_row)
    residual = residual.astype(jnp.float32) * spec.embedding_scale
    if embedding.positions is not None:
        residual += embedding.positions[jnp.maximum(positions, 0)]
    return jax.lax.with_sharding_constraint(residual, by_row)


class State(NamedTuple):
    """A pass that has run up to a site. The activations can be read or replaced before it goes on."""

    activations: Float[Array, "n T d"]
    stream: Float[Array, "n T d"] | None = None  # the residual stream that they are added to, unless they are it


class Stage(NamedTuple):
    """The part of a layer that is run at once. It is a static argument, so layers of one kind share a program."""

    spec: DecoderSpec
    attention: Attention | LinearAttention
    by_row: NamedSharding
    sites: tuple[str, ...] = SITES  # those that it computes, in order


@functools.partial(jax.jit, static_argnames="stage", donate_argnames="cache")
def advance(
    stage: Stage, layer: Layer, state: State, positions: Int[Array, "n T"], cache: Cache | None
) -> tuple[State, Cache | None]:
    """Runs a layer, or a part of it. Returns the state at the stage's last site, and the cache with these tokens added.

    `positions` counts from 0 in each window of a row, and is -1 for padding.
    """
    return _on_each_device(functools.partial(_advance, stage), stage.by_row, layer, state, positions, cache)


@functools.partial(jax.jit, static_argnames="stage")
def advance_gradient(stage: Stage, layer: Layer, state: State, positions: Int[Array, "n T"], gradient: State) -> State:
    """Carries a gradient from the result of `advance` back to `state`. It runs the stage again to do so."""

    def backward(layer: Layer, state: State, positions: Array, gradient: State) -> State:
        _, pull_back = jax.vjp(lambda state: _advance(stage, layer, state, positions, None)[0], state)
        return pull_back(gradient)[0]

    return _on_each_device(backward, stage.by_row, layer, state, positions, gradient)


class Head(NamedTuple):
    """The final norm's weights, and the output matrix."""

    norm: Affine
    rows: Float[Array, "vocabulary d"]


@functools.partial(jax.jit, static_argnames="spec")
def unembed(
    spec: DecoderSpec, head: Head, residual: Float[Array, "n T d"], columns: Int[Array, " n"] | None
) -> Float[Array, "n *T vocabulary"]:
    """Returns the logits for the residual stream that left the last layer: all, or those of one column in each row."""
    if columns is not None:
        return unembed(spec, head, jnp.take_along_axis(residual, columns[:, None, None], axis=1), None)[:, 0]
    return capped(linear(Affine(head.rows), spec.norm(head.norm, residual), jnp.float32), spec.logit_cap)


@functools.partial(jax.jit, static_argnames="spec")
def unembed_gradient(
    spec: DecoderSpec,
    head: Head,
    residual: Float[Array, "n T d"],
    columns: Int[Array, " n"] | None,
    gradient: Float[Array, "n *T vocabulary"],
) -> Float[Array, "n T d"]:
    """Carries a gradient from the result of `unembed` back to `residual`."""
    _, pull_back = jax.vjp(lambda residual: unembed(spec, head, residual, columns), residual)
    return pull_back(gradient)[0]


def _on_each_device(function: Callable[..., Any], by_row: NamedSharding, layer: Layer, *arrays: Any) -> Any:
    """Calls `function(layer, *arrays)`. Each device gathers the layer's weights, and works on its own rows alone."""
    in_specs = (PartitionSpec(), *[by_row.spec] * len(arrays))
    mapped = jax.shard_map(function, mesh=by_row.mesh, in_specs=in_specs, out_specs=by_row.spec, check_vma=False)
    return mapped(layer, *arrays)


def _advance(
    stage: Stage, layer: Layer, state: State, positions: Int[Array, "n T"], cache: Cache | None
) -> tuple[State, Cache | None]:
    norm = stage.spec.norm
    activations, stream = state
    if "attention" in stage.sites:
        stream = activations
        attend: Callable[..., tuple[Array, Cache | None]] = stage.attention
        heads, cache = attend(layer.attention, norm(layer.attention_norm, stream), positions, cache, norm)
        activations = norm(layer.attention_out_norm, linear(layer.attention_out, heads, jnp.float32))
    assert stream is not None
    if "mlp" in stage.sites:
        attended = stream + activations
        activations = _mlp(stage.spec, layer, norm(layer.mlp_norm, stream if stage.spec.is_parallel else attended))
        stream = attended
    if "residual" in stage.sites:
        return State(stream + activations), cache
    return State(activations, stream), cache


def _mlp(spec: DecoderSpec, layer: Layer, x: Float[Array, "n T d"]) -> Float[Array, "n T d"]:
    activate = ACTIVATIONS[spec.activation]
    hidden = linear(layer.mlp_in, x)
    hidden = activate(linear(layer.mlp_gate, x)) * hidden if layer.mlp_gate else activate(hidden)
    return spec.norm(layer.mlp_out_norm, linear(layer.mlp_out, hidden, jnp.float32))

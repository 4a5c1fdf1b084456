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


class Paused(NamedTuple):
    """A layer that has run up to its MLP or attention site. `finish_layer` goes on from here."""

    activations: Float[Array, "n T d"]
    stream: Float[Array, "n T d"]  # the residual stream that they are added to


@functools.partial(jax.jit, static_argnames=("spec", "attention", "by_row"), donate_argnames="cache")
def apply_layer(
    layer: Layer,
    residual: Float[Array, "n T d"],
    positions: Int[Array, "n T"],
    cache: Cache | None,
    spec: DecoderSpec,
    attention: Attention | LinearAttention,
    by_row: NamedSharding,
) -> tuple[Float[Array, "n T d"], Cache | None]:
    """Runs a whole layer. Returns the residual stream that leaves it, and the cache with these tokens added.

    `positions` counts from 0 in each window of a row, and is -1 for padding. Layers of one kind share a program.
    """
    run = functools.partial(_run_layer, spec, attention)
    return _on_each_device(run, by_row, layer, residual, positions, cache)


@functools.partial(jax.jit, static_argnames=("spec", "attention", "site", "by_row"), donate_argnames="cache")
def start_layer(
    layer: Layer,
    residual: Float[Array, "n T d"],
    positions: Int[Array, "n T"],
    cache: Cache | None,
    spec: DecoderSpec,
    attention: Attention | LinearAttention,
    site: str,
    by_row: NamedSharding,
) -> tuple[Paused, Cache | None]:
    """Like `apply_layer`, but stops at the MLP or attention site, so that its activations can be read or replaced."""
    run = functools.partial(_run_to_site, spec, attention, site)
    return _on_each_device(run, by_row, layer, residual, positions, cache)


@functools.partial(jax.jit, static_argnames=("spec", "site", "by_row"))
def finish_layer(
    layer: Layer, paused: Paused, spec: DecoderSpec, site: str, by_row: NamedSharding
) -> Float[Array, "n T d"]:
    """Runs the rest of a layer from its MLP or attention site. Returns the residual stream that leaves the layer."""
    return _on_each_device(functools.partial(_run_from_site, spec, site), by_row, layer, paused)


@functools.partial(jax.jit, static_argnames="spec")
def unembed(
    norm: Affine, rows: Float[Array, "vocabulary d"], residual: Float[Array, "n T d"], spec: DecoderSpec
) -> Float[Array, "n T vocabulary"]:
    """Returns the logits for the residual stream that left the last layer."""
    return capped(linear(Affine(rows), spec.norm(norm, residual), jnp.float32), spec.logit_cap)


@functools.partial(jax.jit, static_argnames="spec")
def unembed_last(
    norm: Affine,
    rows: Float[Array, "vocabulary d"],
    residual: Float[Array, "n T d"],
    last: Int[Array, " n"],
    spec: DecoderSpec,
) -> Float[Array, "n vocabulary"]:
    """Like `unembed`, for one position of each row."""
    return unembed(norm, rows, jnp.take_along_axis(residual, last[:, None, None], axis=1), spec)[:, 0]


@functools.partial(jax.jit, static_argnames="spec")
def unembed_last_gradient(
    norm: Affine,
    rows: Float[Array, "vocabulary d"],
    residual: Float[Array, "n T d"],
    last: Int[Array, " n"],
    targets: Int[Array, "n m"],
    weights: Float[Array, "n m"],
    spec: DecoderSpec,
) -> tuple[Float[Array, "n T d"], Float[Array, " n"]]:
    """Returns the gradient at `residual` of each row's score, and the scores.

    A score is the weighted sum of the targets' log probabilities after position `last`.
    """

    def total(residual: Array) -> tuple[Array, Array]:
        log_probabilities = jax.nn.log_softmax(unembed_last(norm, rows, residual, last, spec))
        scores = (weights * jnp.take_along_axis(log_probabilities, targets, axis=1)).sum(1)
        return scores.sum(), scores

    return jax.grad(total, has_aux=True)(residual)


@functools.partial(jax.jit, static_argnames=("spec", "attention", "by_row"))
def apply_layer_gradient(
    layer: Layer,
    residual: Float[Array, "n T d"],
    positions: Int[Array, "n T"],
    gradient: Float[Array, "n T d"],
    spec: DecoderSpec,
    attention: Attention | LinearAttention,
    by_row: NamedSharding,
) -> Float[Array, "n T d"]:
    """Carries a gradient from a layer's output back to its input, `residual`. It runs the layer again to do so."""

    def backward(layer: Layer, residual: Array, positions: Array, gradient: Array) -> Array:
        def forward(x: Array) -> Array:
            return _run_layer(spec, attention, layer, x, positions, None)[0]

        _, pull_back = jax.vjp(forward, residual)
        return pull_back(gradient)[0]

    return _on_each_device(backward, by_row, layer, residual, positions, gradient)


@functools.partial(jax.jit, static_argnames=("spec", "site", "by_row"))
def finish_layer_gradient(
    layer: Layer,
    paused: Paused,
    gradient: Float[Array, "n T d"],
    spec: DecoderSpec,
    site: str,
    by_row: NamedSharding,
) -> Float[Array, "n T d"]:
    """Carries a gradient from a layer's output back to the activations at its MLP or attention site."""

    def backward(layer: Layer, paused: Paused, gradient: Array) -> Array:
        _, pull_back = jax.vjp(functools.partial(_run_from_site, spec, site, layer), paused)
        return pull_back(gradient)[0].activations

    return _on_each_device(backward, by_row, layer, paused, gradient)


def _on_each_device(function: Callable[..., Any], by_row: NamedSharding, layer: Layer, *arrays: Any) -> Any:
    """Calls `function(layer, *arrays)`. Each device gathers the layer's weights, and works on its own rows alone."""
    in_specs = (PartitionSpec(), *[by_row.spec] * len(arrays))
    mapped = jax.shard_map(function, mesh=by_row.mesh, in_specs=in_specs, out_specs=by_row.spec, check_vma=False)
    return mapped(layer, *arrays)


def _run_layer(
    spec: DecoderSpec,
    attention: Callable[..., tuple[Array, Any]],
    layer: Layer,
    residual: Float[Array, "n T d"],
    positions: Int[Array, "n T"],
    cache: Cache | None,
) -> tuple[Float[Array, "n T d"], Cache | None]:
    at_mlp, cache = _run_to_site(spec, attention, "mlp", layer, residual, positions, cache)
    return _run_from_site(spec, "mlp", layer, at_mlp), cache


def _run_to_site(
    spec: DecoderSpec,
    attention: Callable[..., tuple[Array, Any]],
    site: str,
    layer: Layer,
    residual: Float[Array, "n T d"],
    positions: Int[Array, "n T"],
    cache: Cache | None,
) -> tuple[Paused, Cache | None]:
    norm = spec.norm
    heads, cache = attention(layer.attention, norm(layer.attention_norm, residual), positions, cache, norm)
    attention_output = norm(layer.attention_out_norm, linear(layer.attention_out, heads, jnp.float32))
    at_attention = Paused(attention_output, residual)
    if site == "attention":
        return at_attention, cache
    return _run_mlp(spec, layer, at_attention), cache


def _run_from_site(spec: DecoderSpec, site: str, layer: Layer, paused: Paused) -> Float[Array, "n T d"]:
    at_mlp = _run_mlp(spec, layer, paused) if site == "attention" else paused
    return at_mlp.stream + at_mlp.activations


def _run_mlp(spec: DecoderSpec, layer: Layer, at_attention: Paused) -> Paused:
    """Goes from a layer's attention site to its MLP site."""
    norm = spec.norm
    activate = ACTIVATIONS[spec.activation]
    attended = at_attention.stream + at_attention.activations
    x = norm(layer.mlp_norm, at_attention.stream if spec.is_parallel else attended)
    hidden = linear(layer.mlp_in, x)
    hidden = activate(linear(layer.mlp_gate, x)) * hidden if layer.mlp_gate else activate(hidden)
    mlp_output = norm(layer.mlp_out_norm, linear(layer.mlp_out, hidden, jnp.float32))
    return Paused(mlp_output, attended)

"""Qwen3.5's linear attention: the gated delta rule (Yang et al., arXiv 2412.06464), a chunk of tokens at a time.

Each value head has a state S that maps keys to values. A token with query q, key k and value v does this:

    S = decay * S
    S = S + outer(k, rate * (v - k @ S))
    output = q @ S

In einsums, c is a chunk, i and j are tokens in it, h is a key head, r is one of the value heads that share that key
head, and k and v run along a key and a value.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from bsf_jax.lm.parts import Affine, Norm, contract, linear

TOKENS_A_CHUNK = 64  # a power of two
_SMALLEST_MATMUL = 16  # a matmul library wastes its tiles on matrices smaller than this
_UNIT_EPSILON = 1e-6


class LinearAttentionWeights(NamedTuple):
    """The weights of one layer's linear attention, without its output projection."""

    inputs: Affine  # gives the queries, the keys and the values, side by side
    convolution: Float[Array, "channels 1 taps"]  # the last tap is for the token itself
    rate: Affine
    time_step: Affine
    log_decay_rate: Float[Array, " value_heads"]
    gate: Affine
    head_norm: Affine


class StateCache(NamedTuple):
    """All that a layer remembers of the tokens so far."""

    recent: Float[Array, "n taps-1 channels"]  # the convolution's last inputs
    state: Float[Array, "n h k r v"]


@dataclasses.dataclass(frozen=True)
class LinearAttention:
    """The sizes of one layer's linear attention."""

    num_key_heads: int
    num_value_heads: int
    key_width: int
    value_width: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        """The width of a token's queries, keys and values together."""
        return 2 * self.num_key_heads * self.key_width + self.num_value_heads * self.value_width

    def __call__(
        self,
        weights: LinearAttentionWeights,
        x: Float[Array, "n T d"],
        positions: Int[Array, "n T"],
        cache: StateCache | None,
        norm: Norm,
    ) -> tuple[Float[Array, "n T inner"], StateCache | None]:
        """Returns the heads' outputs side by side, and the cache after these tokens."""
        n, length = positions.shape
        dtype = weights.inputs.weight.dtype
        before = cache or StateCache(*(jnp.zeros(shape) for shape in self._cache_shapes(n)))
        is_token = positions[:, :, None] >= 0

        inputs = jnp.where(is_token, linear(weights.inputs, x), 0)
        inputs = jnp.concatenate([before.recent, inputs], axis=1, dtype=dtype)
        mixed = jax.nn.silu(_convolve(inputs, weights.convolution[:, 0], positions))
        queries, keys, values = jnp.split(mixed, self.num_key_heads * self.key_width * np.array([1, 2]), axis=-1)
        by_head = (n, length, self.num_key_heads, -1)
        rates = jax.nn.sigmoid(linear(weights.rate, x, jnp.float32))
        log_decays = -jnp.exp(weights.log_decay_rate) * jax.nn.softplus(linear(weights.time_step, x, jnp.float32))
        outputs, state = delta_rule(
            (_unit(queries.reshape(by_head)) * self.key_width**-0.5).astype(dtype),
            _unit(keys.reshape(by_head)).astype(dtype),
            values.reshape(*by_head, self.value_width).astype(dtype),
            jnp.where(is_token, rates, 0).reshape(by_head),
            jnp.where(is_token, log_decays, 0).reshape(by_head),
            positions == 0,
            before.state,
        )
        # Unlike the model's other norms, this one stores its weight as it is.
        outputs = Norm(norm.epsilon)(weights.head_norm, outputs).reshape(n, length, -1)
        after = StateCache(inputs[:, length:], state) if cache else None
        return outputs * jax.nn.silu(linear(weights.gate, x)), after

    def empty_cache(self, n: int, length: int, dtype: Any) -> Any:
        """Returns a cache of NumPy arrays for n rows. It is the same for any length."""
        recent, state = self._cache_shapes(n)
        arrays: list[Any] = [np.zeros(recent, dtype), np.zeros(state, np.float32)]
        return StateCache(*arrays)

    def _cache_shapes(self, n: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        sharing = self.num_value_heads // self.num_key_heads
        return (n, self.taps - 1, self.channels), (n, self.num_key_heads, self.key_width, sharing, self.value_width)


def delta_rule(
    queries: Float[Array, "n T h k"],
    keys: Float[Array, "n T h k"],
    values: Float[Array, "n T h r v"],
    rates: Float[Array, "n T h r"],
    log_decays: Float[Array, "n T h r"],
    starts: Bool[Array, "n T"],
    state: Float[Array, "n h k r v"],
) -> tuple[Float[Array, "n T h r v"], Float[Array, "n h k r v"]]:
    """Returns the outputs and the last state. The state is cleared before each token that starts a window.

    Matmuls run in the values' type. The state, the decays and the inverse stay in float32.
    """
    n, length = starts.shape
    dtype = values.dtype
    size = min(TOKENS_A_CHUNK, 1 << (length - 1).bit_length())

    def in_chunks(array: Array, token_axis: int) -> Array:
        """[n, T, ...] becomes [c, n, ...], with a chunk's tokens at `token_axis`. Added tokens change no state."""
        array = jnp.pad(array, [(0, 0), (0, -length % size)] + [(0, 0)] * (array.ndim - 2))
        return jnp.moveaxis(array.reshape(n, -1, size, *array.shape[2:]), (1, 2), (0, token_axis))

    # What tokens of one chunk do to each other does not depend on the state, so all chunks find it at once.
    readers = jnp.concatenate([in_chunks(queries, -2), in_chunks(keys, -2)], axis=-2)
    rates = in_chunks(rates, -1)
    log_decays = in_chunks(log_decays, -1)
    windows = in_chunks(starts, -1).cumsum(-1)[:, :, None, None]
    is_seen = (windows[..., :, None] == windows[..., None, :]) & jnp.tri(size, dtype=bool)
    decays = jnp.exp(jnp.where(is_seen, _sums_between(log_decays), -jnp.inf))
    from_start = jnp.where(windows == 0, jnp.exp(log_decays.cumsum(-1)), 0)
    to_end = decays[..., -1, :]
    overlaps = contract("cnhik,cnhjk->cnhij", readers, readers[..., size:, :], dtype, jnp.float32)[:, :, :, None]
    scores = overlaps[..., :size, :] * decays
    # Each token's write corrects for the writes before it. That is a triangular system of equations.
    solver = _invert_unit_lower(rates[..., :, None] * overlaps[..., size:, :] * decays) * rates[..., None, :]

    def step(state: Array, chunk: tuple[Array, ...]) -> tuple[Array, Array]:
        readers, values, solver, scores, from_start, to_end = chunk
        recalled = contract("nhik,nhkrv->nhirv", readers, state, dtype).swapaxes(2, 3)
        by_queries, by_keys = jnp.split(recalled, 2, axis=-2)
        writes = contract("nhrij,nhrjv->nhriv", solver, values - from_start[..., None] * by_keys, dtype)
        outputs = from_start[..., None] * by_queries + contract("nhrij,nhrjv->nhriv", scores, writes, dtype)
        written = contract("nhjk,nhrjv->nhkrv", readers[..., size:, :], to_end[..., None] * writes, dtype)
        return from_start[:, :, None, :, -1:] * state + written, outputs.astype(dtype)

    chunks = (readers, in_chunks(values, -2), solver.astype(dtype), scores.astype(dtype), from_start, to_end)
    state, outputs = jax.lax.scan(step, state, chunks)
    outputs = jnp.moveaxis(outputs, (0, -2), (1, 2)).reshape(n, -1, *values.shape[2:])
    return outputs[:, :length], state


def _sums_between(terms: Float[Array, "... size"]) -> Float[Array, "... size size"]:
    """Entry [i, j] is the sum of the terms after j, up to and including i.

    A difference of running sums would lose small terms after large ones. So whole parts, which add up exactly, are
    summed apart from fractions.
    """
    wholes = jnp.round(terms)
    first, second = (x[..., :, None] - x[..., None, :] for x in (wholes.cumsum(-1), (terms - wholes).cumsum(-1)))
    return first + second


@jax.custom_jvp
def _invert_unit_lower(matrices: Float[Array, "... size size"]) -> Float[Array, "... size size"]:
    """Inverts the matrices that have these entries below a diagonal of ones. The other entries are not read."""
    return _invert_by_halves(matrices)


@_invert_unit_lower.defjvp
def _inverse_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The closed form. Differentiating through the halves is slower, and crashes XLA's code for the CPU."""
    inverse = _invert_unit_lower(primals[0])
    return inverse, -_product(inverse, _product(jnp.tril(tangents[0], -1), inverse))


def _invert_by_halves(matrices: Float[Array, "... size size"]) -> Float[Array, "... size size"]:
    """A power series would take as few steps, but loses all precision when a token repeats."""
    half = matrices.shape[-1] // 2
    if not half:
        return jnp.ones_like(matrices)
    first, second = _invert_by_halves(jnp.stack([matrices[..., :half, :half], matrices[..., half:, half:]]))
    corner = -_product(second, _product(matrices[..., half:, :half], first))
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])


def _product(left: Float[Array, "... size size"], right: Float[Array, "... size size"]) -> Array:
    if left.shape[-1] < _SMALLEST_MATMUL:
        return (left[..., :, :, None] * right[..., None, :, :]).sum(-2)
    return contract("...ij,...jk->...ik", left, right, jnp.float32)


def _convolve(
    inputs: Float[Array, "n taps-1+T channels"], taps: Float[Array, "channels taps"], positions: Int[Array, "n T"]
) -> Float[Array, "n T channels"]:
    """A causal convolution of each channel by itself, which does not reach back past the start of a window."""
    length = positions.shape[1]
    total = jnp.zeros((), jnp.float32)
    for index, tap in enumerate(taps.T.astype(jnp.float32)):
        lag = taps.shape[1] - 1 - index
        total += jnp.where(positions[:, :, None] >= lag, inputs[:, index : index + length], 0) * tap
    return total


def _unit(x: Float[Array, "... k"]) -> Float[Array, "... k"]:
    return x * jax.lax.rsqrt((x**2).sum(-1, keepdims=True) + _UNIT_EPSILON)

"""Softmax attention, a block of queries at a time, so that its memory is linear in the context."""

import dataclasses
import functools
import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from bsf_jax.errors import cause_of
from bsf_jax.kernels.tiling import round_up
from bsf_jax.lm.parts import Affine, Norm, capped, contract, linear
from bsf_jax.lm.rotary import Rotary, rotate

_log = logging.getLogger(__name__)
QUERIES_A_BLOCK = 256
_FUSED_QUERIES_A_BLOCK = 1024  # the kernel keeps no scores, so only the mask grows with a block
_FUSED_MULTIPLE = 64
_STAGES = 4  # each is compiled by itself, and skips the keys that come after its last query
_HIDDEN = -1e30  # not -inf: a query that only fills up a block may see no key, and must still stay finite


class AttentionWeights(NamedTuple):
    """The weights of one layer's attention, without its output projection."""

    query: Affine
    key: Affine
    value: Affine
    query_norm: Affine | None = None
    key_norm: Affine | None = None
    gate: Affine | None = None  # its sigmoid scales what the heads give


class KeyCache(NamedTuple):
    """A layer's keys and values so far, with room for those to come."""

    keys: Float[Array, "n key_heads S width"]
    values: Float[Array, "n key_heads S width"]
    positions: Int[Array, "n S"]  # -1 for padding, and for room that is not yet used
    used: Int[Array, " n"]  # the same in every row


@dataclasses.dataclass(frozen=True)
class Attention:
    """The sizes and options of one layer's attention."""

    num_heads: int
    num_key_heads: int
    head_width: int
    scale: float
    rotary: Rotary | None = None
    sliding_window: int | None = None  # how many keys a token sees, its own included
    cap: float | None = None
    is_gated: bool = False
    is_fused: bool = False  # whether cuDNN's kernel may run it

    def __call__(
        self,
        weights: AttentionWeights,
        x: Float[Array, "n T d"],
        positions: Int[Array, "n T"],
        cache: KeyCache | None,
        norm: Norm,
    ) -> tuple[Float[Array, "n T inner"], KeyCache | None]:
        """Returns the heads' outputs side by side, and the cache with these tokens added."""
        n, length = positions.shape
        dtype = weights.query.weight.dtype

        def heads(projection: Affine, head_norm: Affine | None = None, rotary: Rotary | None = None) -> Array:
            split = norm(head_norm, linear(projection, x).reshape(n, length, -1, self.head_width)).swapaxes(1, 2)
            return (rotate(split, positions, rotary) if rotary else split).astype(dtype)

        queries = heads(weights.query, weights.query_norm, self.rotary)
        keys = heads(weights.key, weights.key_norm, self.rotary)
        values = heads(weights.value)
        if cache:
            put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=cache.used[0])
            seen = KeyCache(
                put(cache.keys, keys, axis=2),
                put(cache.values, values, axis=2),
                put(cache.positions, positions, axis=1),
                cache.used + length,
            )
            attended = self._attend(queries, seen.keys, seen.values, seen.positions, cache.used[0])
            cache = seen
        else:
            attended = self._attend(queries, keys, values, positions, None)
        attended = attended.swapaxes(1, 2).reshape(n, length, -1)
        if weights.gate:
            attended *= jax.nn.sigmoid(linear(weights.gate, x))
        return attended, cache

    def empty_cache(self, n: int, length: int, dtype: Any) -> Any:
        """Returns a cache of NumPy arrays, with room for `length` tokens in each of n rows."""
        keys, values = (np.zeros((n, self.num_key_heads, length, self.head_width), dtype) for _ in range(2))
        arrays: list[Any] = [keys, values, np.full((n, length), -1, np.int32), np.zeros(n, np.int32)]
        return KeyCache(*arrays)

    def _attend(
        self,
        queries: Float[Array, "n heads T width"],
        keys: Float[Array, "n key_heads S width"],
        values: Float[Array, "n key_heads S width"],
        key_positions: Int[Array, "n S"],
        first_query: Int[Array, ""] | None,
    ) -> Float[Array, "n heads T width"]:
        """`first_query` is its index among the keys of a cache. With no cache, queries and keys are the same tokens."""
        n, _, length, width = queries.shape
        num_keys = keys.shape[2]
        is_fused = self.is_fused and first_query is None and length % _FUSED_MULTIPLE == 0
        size = min(length, _FUSED_QUERIES_A_BLOCK if is_fused else QUERIES_A_BLOCK)
        windows = jnp.where(key_positions >= 0, jnp.cumsum(key_positions == 0, axis=1), -1)
        queries = jnp.pad(queries, ((0, 0), (0, 0), (0, -length % size), (0, 0)))

        def attend_block(reach: int, start: Int[Array, ""]) -> Float[Array, "n heads size width"]:
            """Attends from `size` queries to the `reach` keys that end with theirs."""
            query_indices = start + jnp.arange(size) + (0 if first_query is None else first_query)
            first_key = jnp.clip(query_indices[-1] + 1 - reach, 0, num_keys - reach)
            near = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=first_key, slice_size=reach)
            distances = query_indices[:, None] - (first_key + jnp.arange(reach))
            is_seen = windows.take(query_indices, axis=1, mode="clip")[:, :, None] == near(windows, axis=1)[:, None]
            is_seen &= (distances >= 0) & (distances < (self.sliding_window or num_keys))
            block = jax.lax.dynamic_slice_in_dim(queries, start, size, 2)
            if is_fused:
                return _fused(block, near(keys, axis=2), near(values, axis=2), is_seen, self.scale)
            # The queries that share a key head are stacked, so its keys are never copied.
            stacked = block.reshape(n, self.num_key_heads, -1, width)
            scores = contract("nhqw,nhkw->nhqk", stacked, near(keys, axis=2), keys.dtype, jnp.float32)
            by_head = capped(self.scale * scores, self.cap).reshape(n, self.num_heads, size, reach)
            shares = jax.nn.softmax(jnp.where(is_seen[:, None], by_head, _HIDDEN)).reshape(scores.shape)
            attended = contract("nhqk,nhkw->nhqw", shares, near(values, axis=2), keys.dtype)
            return attended.reshape(n, self.num_heads, size, width).astype(keys.dtype)

        blocks = []
        starts = np.arange(0, length, size)
        for stage in np.array_split(starts, min(_STAGES, len(starts))):
            reach = min(num_keys, int(stage[-1]) + size) if first_query is None else num_keys
            if self.sliding_window:
                reach = min(reach, round_up(self.sliding_window, _FUSED_MULTIPLE if is_fused else 1) + size)
            blocks.append(jax.lax.map(functools.partial(attend_block, reach), stage))
        attended = jnp.moveaxis(jnp.concatenate(blocks), 0, 2).reshape(queries.shape)
        return attended[:, :, :length].astype(jnp.float32)


@functools.cache
def fused_if_possible(attention: Attention) -> Attention:
    """Returns this attention with cuDNN's kernel switched on, if that passes a trial. For bfloat16 on a GPU."""
    if attention.cap:
        return attention
    fused = dataclasses.replace(attention, is_fused=True)
    length = 2 * _FUSED_MULTIPLE
    rng = np.random.default_rng(0)
    queries, keys, values = (
        rng.standard_normal((1, heads, length, attention.head_width)).astype(jnp.bfloat16)
        for heads in (attention.num_heads, attention.num_key_heads, attention.num_key_heads)
    )
    positions = np.arange(length)[None] % 50

    def attend(each: Attention) -> np.ndarray:
        return np.asarray(jax.jit(each._attend)(queries, keys, values, positions, None))

    try:
        found = attend(fused)
    except Exception as error:  # an old GPU, a width of head and a version of cuDNN each fail in their own way
        _log.info(f"Attention runs without cuDNN. {cause_of(error)}")
        return attention
    return fused if np.allclose(found, attend(attention), atol=0.1) else attention


def _fused(
    queries: Float[Array, "n heads q width"],
    keys: Float[Array, "n key_heads S width"],
    values: Float[Array, "n key_heads S width"],
    is_seen: Bool[Array, "n q S"],
    scale: float,
) -> Float[Array, "n heads q width"]:
    return jax.nn.dot_product_attention(
        queries.swapaxes(1, 2),
        keys.swapaxes(1, 2),
        values.swapaxes(1, 2),
        mask=is_seen[:, None],
        scale=scale,
        is_causal=queries.shape[2] == keys.shape[2],  # the mask says so too, but this way half the work is skipped
        implementation="cudnn" if jax.default_backend() == "gpu" else "xla",
    ).swapaxes(1, 2)

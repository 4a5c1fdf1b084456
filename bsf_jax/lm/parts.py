"""The linear maps and norms that every part of a layer is made of."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float


class Affine(NamedTuple):
    """A linear map, with its outputs first as PyTorch stores them, or a norm's weights."""

    weight: Float[Array, "outputs *inputs"]
    bias: Float[Array, " outputs"] | None = None


@dataclasses.dataclass(frozen=True)
class Norm:
    """LayerNorm or RMSNorm over the last axis, in float32."""

    epsilon: float
    centres: bool = False  # LayerNorm does, and RMSNorm does not
    offset: float = 0.0  # Gemma and Qwen3.5 store a norm's weight less one

    def __call__(self, weights: Affine | None, x: Float[Array, "... d"]) -> Float[Array, "... d"]:
        """Normalises x. If `weights` is None, the layer has no such norm, and x is returned as it is."""
        x = x.astype(jnp.float32)
        if weights is None:
            return x
        if self.centres:
            x -= x.mean(-1, keepdims=True)
        x *= jax.lax.rsqrt((x**2).mean(-1, keepdims=True) + self.epsilon)
        x *= weights.weight + self.offset
        return x if weights.bias is None else x + weights.bias


def contract(subscripts: str, left: Array, right: Array, dtype: Any, result_dtype: Any = None) -> Array:
    """An einsum that rounds its operands to `dtype`, sums in float32, and returns float32.

    The result passes through memory as `result_dtype`, which is `dtype` by default. Large ones should stay narrow.
    """
    # By default, accelerators round float32 operands to 10 bits or fewer.
    precision = "highest" if jnp.dtype(dtype) == jnp.float32 else None

    def product(result_dtype: Any) -> Array:
        operands = left.astype(dtype), right.astype(dtype)
        result = jnp.einsum(subscripts, *operands, precision=precision, preferred_element_type=result_dtype)
        return result.astype(jnp.float32)

    if jnp.dtype(result_dtype or dtype) == jnp.float32:
        return product(jnp.float32)
    # XLA uses a CPU's bfloat16 instructions only for a result in float32.
    return jax.lax.platform_dependent(cpu=lambda: product(jnp.float32), default=lambda: product(result_dtype or dtype))


def linear(weights: Affine, x: Float[Array, "n T inputs"], result_dtype: Any = None) -> Float[Array, "n T outputs"]:
    """Applies a linear map in the type of its weight."""
    product = contract("nti,oi->nto", x, weights.weight, weights.weight.dtype, result_dtype)
    return product if weights.bias is None else product + weights.bias


def capped(x: Array, cap: float | None) -> Array:
    """Gemma 2's soft cap, which keeps x between -cap and cap."""
    return cap * jnp.tanh(x / cap) if cap else x

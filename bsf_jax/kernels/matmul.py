"""A matmul whose precision is the one asked for, on every platform."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array


def matmul(left: Array, right: Array, dtype: Any = jnp.float32) -> Array:
    """Rounds the operands to `dtype`, and sums in float32."""
    # By default, accelerators round float32 operands to 10 bits or fewer.
    precision = "highest" if jnp.dtype(dtype) == jnp.float32 else None
    return jnp.matmul(left.astype(dtype), right.astype(dtype), precision=precision, preferred_element_type=jnp.float32)

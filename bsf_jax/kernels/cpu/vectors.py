"""The loops over vectors from which the kernels are built. LLVM vectorises them."""

import numpy as np
from jaxtyping import Float, Int

from bsf_jax.kernels.cpu.calls import inside_kernels


@inside_kernels
def dot(left: Float[np.ndarray, " d"], right: Float[np.ndarray, " d"]) -> np.float32:
    """Returns the inner product."""
    total = np.float32(0)
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@inside_kernels
def fill_with_zeros(target: Float[np.ndarray, " d"]) -> None:
    """Does `target[:] = 0`, which is slower to compile and to run."""
    for i in range(len(target)):
        target[i] = 0


@inside_kernels
def add_rows(
    target: Float[np.ndarray, " d"],
    weights: Float[np.ndarray, " n"],
    table: Float[np.ndarray, "rows d"],
    picks: Int[np.ndarray, " n"],
) -> None:
    """Adds `weights @ table[picks]` to `target`. It takes four rows at a time, since stores are slower than loads."""
    in_fours = len(picks) - len(picks) % 4
    for n in range(0, in_fours, 4):
        w0, w1, w2, w3 = weights[n], weights[n + 1], weights[n + 2], weights[n + 3]
        r0, r1, r2, r3 = table[picks[n]], table[picks[n + 1]], table[picks[n + 2]], table[picks[n + 3]]
        for i in range(len(target)):
            target[i] += w0 * r0[i] + w1 * r1[i] + w2 * r2[i] + w3 * r3[i]
    for n in range(in_fours, len(picks)):
        weight = weights[n]
        row = table[picks[n]]
        for i in range(len(target)):
            target[i] += weight * row[i]

"""Tangent projection, momentum, scaling and retraction in one pass over memory, a block at a time, in place."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from bsf_jax.kernels.tiling import LANES


def update_frames(
    frames: Float[Array, "G b d"],
    gradient: Float[Array, "G b d"],
    momentum: Float[Array, "G b d"],
    second_moment: Float[Array, "G *b"],
    rates: Float[Array, " G"],
    row_shares: tuple[float, ...],
    constants: tuple[float, float, float],
    interpret: Any = None,
) -> tuple[Float[Array, "G b d"], Float[Array, "G b d"], Float[Array, "G *b"]]:
    """Returns the new frames, momentum and second moment. `constants` are their two decays, and epsilon.

    A row's rate is its block's, times its share. A second moment for each row means that the rows are ordered.
    """
    is_ordered = second_moment.ndim == 2
    num_blocks, size, width = frames.shape
    momentum_decay, decay, epsilon = constants
    folded = num_blocks, size, width // LANES, LANES  # the copy engine takes at most 256 elements along an axis
    frames_ref = jax.new_ref(frames.reshape(folded))
    momentum_ref = jax.new_ref(momentum.reshape(folded))

    def body(gradient_ref: Any, second_ref: Any, rate_ref: Any, new_second_ref: Any, frame: Any, loaded: Any) -> None:
        # Only the frame goes into shared memory. A multiprocessor then holds two blocks, and computes on one of them
        # while it loads the other.
        block = jax.lax.axis_index("block")
        plgpu.copy_gmem_to_smem(frames_ref.at[block], frame, loaded)
        plgpu.barrier_wait(loaded)

        def outside(vector: Array, rows: int) -> Array:
            for row in range(rows):
                direction = frame[row]
                vector -= jnp.sum(vector * direction) * direction
            return vector

        def step_length(place: Any, mean_square: Array) -> Array:
            second = decay * second_ref[place] + (1 - decay) * mean_square
            new_second_ref[place] = second
            return rate_ref[block] * jax.lax.rsqrt(second + epsilon)

        mean_squares = []
        for row in range(size):
            tangent = outside(gradient_ref[block, row], row + 1 if is_ordered else size)
            mean_squares.append(jnp.sum(tangent * tangent) / width)
            momentum_ref[block, row] = momentum_decay * momentum_ref[block, row] + (1 - momentum_decay) * tangent
        if is_ordered:
            lengths = [step_length((block, row), mean_squares[row]) for row in range(size)]
        else:
            lengths = [step_length(block, sum(mean_squares[1:], mean_squares[0]) / size)] * size
        for row in range(size):  # Gram-Schmidt, which gives the frame that Cholesky QR does
            moved = outside(frame[row] - row_shares[row] * lengths[row] * momentum_ref[block, row], row)
            unit = moved * jax.lax.rsqrt(jnp.sum(moved * moved) + 1e-30)  # a row of zeros stays so
            frames_ref[block, row] = unit
            frame[row] = unit

    new_second_moment = plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct(second_moment.shape, second_moment.dtype),
        scratch_types=[plgpu.SMEM(folded[1:], jnp.float32), plgpu.Barrier()],
        grid=(num_blocks,),
        grid_names=("block",),
        interpret=interpret,
    )(gradient.reshape(folded), second_moment, rates)
    return (
        jax.freeze(frames_ref).reshape(frames.shape),
        jax.freeze(momentum_ref).reshape(frames.shape),
        new_second_moment,
    )

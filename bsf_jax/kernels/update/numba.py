"""Tangent projection, momentum, scaling and retraction on a CPU, in place, while each block is in the cache."""

import numpy as np
from jaxtyping import Array, Float, Int

from bsf_jax.kernels.cpu.calls import call_on_all_cores, inside_kernels, kernel
from bsf_jax.kernels.cpu.vectors import add_rows, dot

_TINY = np.float32(1e-30)


def update_frames(
    frames: Float[Array, "G b d"],
    gradient: Float[Array, "G b d"],
    momentum: Float[Array, "G b d"],
    second_moment: Float[Array, "G *b"],
    rates: Float[Array, " G"],
    row_shares: tuple[float, ...],
    constants: tuple[float, float, float],
) -> tuple[Array, ...]:
    """Returns the new frames, momentum and second moment. `constants` are their two decays, and epsilon.

    A row's rate is its block's, times its share. A second moment for each row means that the rows are ordered.
    """
    state = frames, momentum, second_moment.reshape(len(frames), -1)
    inputs = gradient, rates[:, None] * np.array(row_shares, np.float32)
    work = 4 * frames.size * frames.shape[1]
    frames, momentum, second = call_on_all_cores(
        _update, len(frames), work, state, inputs, (*map(np.float32, constants),)
    )
    return frames, momentum, second.reshape(second_moment.shape)


@kernel
def _update(
    start: int,
    stop: int,
    frames: Float[np.ndarray, "G b d"],
    momentum: Float[np.ndarray, "G b d"],
    second_moment: Float[np.ndarray, "G #b"],
    gradient: Float[np.ndarray, "G b d"],
    rates: Float[np.ndarray, "G b"],
    momentum_decay: np.float32,
    decay: np.float32,
    epsilon: np.float32,
) -> None:
    _, size, width = frames.shape
    is_ordered = second_moment.shape[1] == size
    averaged_numbers = width if is_ordered else size * width
    all_rows = np.arange(size)
    overlaps = np.zeros(size, np.float32)
    tangent = np.zeros(width, np.float32)
    for block in range(start, stop):
        frame = frames[block]
        second = second_moment[block]
        for place in range(len(second)):
            second[place] *= decay

        for row in range(size):
            for i in range(width):
                tangent[i] = gradient[block, row, i]
            _project_off(tangent, frame, all_rows[: row + 1 if is_ordered else size], overlaps)
            second[row if is_ordered else 0] += (1 - decay) * dot(tangent, tangent) / averaged_numbers
            for i in range(width):
                average = tangent[i] + momentum_decay * (momentum[block, row, i] - tangent[i])
                # An idle block's momentum would decay into denormal numbers, which some CPUs are very slow with.
                momentum[block, row, i] = np.float32(0) if abs(average) < _TINY else average

        for row in range(size):  # Gram-Schmidt, which gives the frame that Cholesky QR does
            moved = frame[row]
            length = rates[block, row] / np.sqrt(second[row if is_ordered else 0] + epsilon)
            for i in range(width):
                moved[i] -= length * momentum[block, row, i]
            _project_off(moved, frame, all_rows[:row], overlaps)
            scale = np.float32(1) / np.sqrt(dot(moved, moved) + _TINY)  # a row of zeros stays so
            for i in range(width):
                moved[i] *= scale


@inside_kernels
def _project_off(
    vector: Float[np.ndarray, " d"],
    frame: Float[np.ndarray, "b d"],
    rows: Int[np.ndarray, " n"],
    scratch: Float[np.ndarray, " b"],
) -> None:
    """Takes from a vector its part along some rows of a frame."""
    for place in range(len(rows)):
        scratch[place] = -dot(vector, frame[rows[place]])
    add_rows(vector, scratch, frame, rows)

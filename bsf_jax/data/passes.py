"""Packs windows of tokens into forward passes that are nearly full, and have few different shapes."""

import bisect
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from bsf_jax.formats.site import Delimiters
from bsf_jax.formats.windows import edges_of, ranges
from bsf_jax.kernels.tiling import round_up

_ACCELERATOR_POSITIONS = 2**14
_CPU_POSITIONS = 2**10  # a pass then stays in the cache
_FEWEST_POSITIONS = 256  # a smaller pass is no faster, since reading the weights takes most of its time
_SHORTEST_SEQUENCE = 16
_GOOD_FILL = 0.95
_MOST_PADDING = 1 / 32  # of all sequences, to give the last pass a shape that has been compiled before


class Pass(NamedTuple):
    """The input of one forward pass. Each sequence holds several windows end to end, each with its delimiters."""

    token_ids: Int[np.ndarray, "n T"]
    positions: Int[np.ndarray, "n T"]  # from 0 in each window, and -1 for padding
    rows: Int[np.ndarray, "n T"]  # which of the text's tokens lies here, or -1 for delimiters and padding


class Capacity(NamedTuple):
    """How many positions one pass takes."""

    devices: int
    positions: int  # on each device

    @classmethod
    def of(cls, platform: str, devices: int) -> "Capacity":
        """Returns the capacity of some devices. `platform` is `cpu`, `gpu` or `tpu`."""
        return cls(devices, _CPU_POSITIONS if platform == "cpu" else _ACCELERATOR_POSITIONS)

    @classmethod
    def of_this_host(cls) -> "Capacity":
        """Returns the capacity of this host's devices."""
        return cls.of(jax.default_backend(), jax.local_device_count())


def pack(
    token_ids: Int[np.ndarray, " N"],
    lengths: Int[np.ndarray, " windows"],
    delimiters: Delimiters,
    context_length: int,
    capacity: Capacity,
) -> list[Pass]:
    """Returns the passes that hold these windows. All but the last have the same shape."""
    sizes = lengths + delimiters.positions
    sequence_length, starts = _place_windows(sizes, context_length, capacity.positions)
    used_sequences = int(starts.max()) // sequence_length + 1
    counts = _sequences_per_pass(used_sequences, sequence_length, capacity)

    text_starts = starts + len(delimiters.opening)
    slots = ranges(text_starts, text_starts + lengths)
    packed_ids = np.zeros(counts.sum() * sequence_length, np.int32)
    packed_ids[slots] = token_ids
    packed_ids[ranges(starts, text_starts)] = np.tile(delimiters.opening, len(starts))
    packed_ids[ranges(text_starts + lengths, starts + sizes)] = np.tile(delimiters.closing, len(starts))
    positions = np.full_like(packed_ids, -1)
    positions[ranges(starts, starts + sizes)] = ranges(np.zeros_like(sizes), sizes)
    rows = np.full_like(packed_ids, -1)
    rows[slots] = np.arange(len(slots))

    cuts = edges_of(counts)[1:-1]
    by_pass = [np.split(array.reshape(-1, sequence_length), cuts) for array in (packed_ids, positions, rows)]
    return [Pass(*arrays) for arrays in zip(*by_pass, strict=True)]


def _place_windows(
    sizes: Int[np.ndarray, " windows"], context_length: int, most_positions: int
) -> tuple[int, Int[np.ndarray, " windows"]]:
    """Chooses the length of a sequence, and where each window starts once all sequences are laid end to end.

    Longer sequences are easier to fill, but their attention costs more. So it takes the shortest that fills well.
    """
    power_of_two = 2 ** (int(sizes.max()) - 1).bit_length()
    shortest = min(context_length, max(power_of_two, _SHORTEST_SEQUENCE))
    placements = []
    for sequence_length in (shortest, 2 * shortest, 4 * shortest):
        if sequence_length > max(shortest, most_positions):
            break
        starts = _best_fit(sizes, sequence_length)
        fill = sizes.sum() / round_up(int(starts.max()) + 1, sequence_length)
        if fill >= _GOOD_FILL:
            return sequence_length, starts
        placements.append((fill, sequence_length, starts))
    return max(placements, key=lambda placement: placement[0])[1:]


def _best_fit(sizes: Int[np.ndarray, " windows"], sequence_length: int) -> Int[np.ndarray, " windows"]:
    """Puts each window, longest first, into the fullest sequence that has room for it."""
    starts = np.empty(len(sizes), np.int64)
    gaps: list[tuple[int, int]] = []  # the size and start of each sequence's free end, smallest first
    sequences = 0
    order = np.argsort(-sizes, kind="stable")
    for window, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        fitting = bisect.bisect_left(gaps, (size, 0))
        if fitting < len(gaps):
            room, start = gaps.pop(fitting)
        else:
            room = sequence_length
            start = sequences * sequence_length
            sequences += 1
        starts[window] = start
        if room > size:
            bisect.insort(gaps, (room - size, start + size))
    return starts


def _sequences_per_pass(sequences: int, sequence_length: int, capacity: Capacity) -> Int[np.ndarray, " passes"]:
    """Full passes, and then a smaller one for the rest. Every device gets an equal share of each."""
    per_device = -(-sequences // capacity.devices)
    full = max(1, capacity.positions // sequence_length)
    full_passes, rest = divmod(per_device, full)
    step = max(1, _FEWEST_POSITIONS // sequence_length, int(_MOST_PADDING * per_device))
    last = min(full, round_up(rest, 2 ** (step.bit_length() - 1)))
    counts = [full] * full_passes + ([last] if rest else [])
    return capacity.devices * np.array(counts)

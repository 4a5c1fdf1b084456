"""What a run takes of memory, disk and arithmetic, from its sizes alone."""

from collections.abc import Sequence

import psutil
from jax.sharding import Mesh
from ml_collections import ConfigDict

from bsf_jax.devices.mesh import MODEL
from bsf_jax.errors import BsfError
from bsf_jax.kernels.choice import Kernels, Sizes
from bsf_jax.training.build import callbacks_for

_FLOAT_BYTES = 4
_WORKSPACE_BYTES = 8e6  # for the matmul and sorting libraries
_TOKENS_OF_A_SHORT_RUN = 10**6  # a longer one may last until it saves by time


def state_bytes(config: ConfigDict, sizes: Sizes, model: int = 1) -> int:
    """Returns what each of `model` shards holds between steps: weights, momentum, and any evidence."""
    of_callbacks = sum(callback.state_bytes(sizes) for callback in callbacks_for(config))
    return (2 * _FLOAT_BYTES * sizes.floats + of_callbacks) // model


def check_memory(mesh: Mesh, dictionaries: Sequence[Sizes]) -> None:
    """Refuses dictionaries whose weights, momentum and gradient alone would not fit on a device."""
    needed = 3 * _FLOAT_BYTES * sum(sizes.floats for sizes in dictionaries) / mesh.shape[MODEL]
    share_of_host = psutil.virtual_memory().total / len(mesh.local_devices)
    available = (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit", share_of_host)
    if needed > available:
        raise BsfError(
            f"Training needs over {needed / 1e9:.1f} GB on each device, which has {available / 1e9:.1f} GB. "
            "Use fewer blocks, or more devices along mesh.model."
        )


def disk_bytes(config: ConfigDict, sizes: Sizes) -> int:
    """Returns the most that the workdir will hold. The oldest checkpoint is deleted only once the newest is whole."""
    keep = config.checkpoint.keep
    steps = config.train.tokens // config.train.batch_size
    saves = -(-steps // config.checkpoint.every_steps)
    if config.checkpoint.every_minutes and config.train.tokens > _TOKENS_OF_A_SHORT_RUN:
        saves = keep + 1
    export = _FLOAT_BYTES * sizes.floats
    while_saving = min(saves, keep + 1) * state_bytes(config, sizes)
    at_the_end = min(saves, keep) * state_bytes(config, sizes) + export
    return max(while_saving, at_the_end) + config.checkpoint.snapshots * export


def operations_per_token(sizes: Sizes, kernels: Kernels) -> int:
    """Returns the floating-point operations of training on one token."""
    if kernels.decode != "dense":
        return sparse_operations_per_token(sizes)
    one_row_of_each_block = 2 * sizes.num_blocks * sizes.width
    ranking = one_row_of_each_block * sizes.ranked_rows
    shares_a_matmul = sizes.ranked_rows == sizes.block_size
    return 5 * one_row_of_each_block * sizes.block_size + (0 if shares_a_matmul else ranking)


def sparse_operations_per_token(sizes: Sizes) -> int:
    """Returns the operations of ranking the blocks, and of five products with the k active frames, forward and back."""
    return 2 * sizes.width * (sizes.num_blocks * sizes.ranked_rows + 5 * sizes.k * sizes.block_size)


def step_bytes(config: ConfigDict, sizes: Sizes, kernels: Kernels, data: int, model: int) -> int:
    """Returns the memory on each device of a `data` by `model` mesh: the state, and the phase that needs the most.

    The factors come from compiling for H100 and CPU.
    """
    shard = sizes.of_one_shard(model)
    tokens = config.train.batch_size // data
    frames = _FLOAT_BYTES * shard.floats
    batch = _FLOAT_BYTES * tokens * sizes.width
    is_cpu = kernels.platform == "cpu"

    copies_in_xla = 3 if is_cpu and 1 < sizes.block_size <= 8 else 2
    updating = frames * (copies_in_xla if kernels.update == "xla" else 1)

    # The rows of restarted blocks are summed over `data`, and a CPU draws their noise in several arrays.
    copies = 4 if is_cpu else min(data, 2)
    restarting = copies * _FLOAT_BYTES * shard.num_blocks * shard.block_size * shard.width
    of_callbacks = [callback.working_bytes(frames, batch, restarting) for callback in callbacks_for(config)]

    busiest = max(_selecting_bytes(shard, kernels, tokens, sizes.k), updating, *of_callbacks)
    return round(state_bytes(config, sizes, model) + busiest + 3 * batch + (0 if is_cpu else _WORKSPACE_BYTES))


def _selecting_bytes(shard: Sizes, kernels: Kernels, tokens: int, k: int) -> float:
    if kernels.energy == "numba":  # it keeps only the rounded tokens
        return _FLOAT_BYTES * tokens * shard.width / 2
    rounded_frames = _FLOAT_BYTES * shard.floats / 2
    if kernels.decode == "dense":
        codes = _FLOAT_BYTES * tokens * shard.num_blocks * shard.block_size
        batch = _FLOAT_BYTES * tokens * shard.width
        comparisons = tokens * k * shard.num_blocks if kernels.platform == "cpu" else 0  # only a CPU stores them
        return max(rounded_frames + 2.75 * codes - batch, codes + comparisons)
    tokens_at_once = kernels.selection_tokens(tokens, shard.num_blocks * shard.ranked_rows)
    scores = _FLOAT_BYTES * tokens_at_once * shard.num_blocks
    codes = 0 if kernels.energy == "pallas" else scores * shard.ranked_rows
    return rounded_frames + 1.25 * scores + codes

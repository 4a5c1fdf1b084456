"""What a run takes of memory, disk and arithmetic, from its sizes alone."""

from ml_collections import ConfigDict

from bsf_jax.kernels.choice import Kernels, Sizes

_WORKSPACE_BYTES = 8e6  # for the matmul and sorting libraries


def disk_bytes(config: ConfigDict, sizes: Sizes) -> int:
    """At the most. A checkpoint holds frames and momentum, and the oldest goes only once the newest is whole."""
    saves = -(-(config.train.tokens // config.train.batch_size) // config.checkpoint.every_steps)
    while_saving = min(saves, config.checkpoint.keep + 1)
    at_the_end = min(saves, config.checkpoint.keep)
    return 4 * sizes.floats * max(2 * while_saving, 2 * at_the_end + 1) + 4 * sizes.floats * config.checkpoint.snapshots


def operations_per_token(sizes: Sizes, kernels: Kernels) -> int:
    """Dense decoding adds a matmul to the encoder's, and three going back. Sparse decoding does five on k blocks."""
    encoder = 2 * sizes.num_blocks * sizes.block_size * sizes.width
    return 5 * encoder if kernels.decode == "dense" else encoder + 5 * encoder * sizes.k // sizes.num_blocks


def step_bytes(sizes: Sizes, batch_size: int, kernels: Kernels, data: int, model: int) -> int:
    """On each device: the state, and the hungriest phase. The factors come from compiling for H100 and CPU."""
    tokens, latents = batch_size // data, sizes.num_blocks * sizes.block_size // model
    frames, batch = 4 * sizes.floats // model, 4 * tokens * sizes.width
    codes = 4 * kernels.selection_tokens(tokens, latents) * latents
    selecting = frames / 2 + 1.25 * codes / sizes.block_size + (0 if kernels.energy == "pallas" else codes)
    if kernels.decode == "dense":
        comparisons = tokens * sizes.k * sizes.num_blocks / model if kernels.platform == "cpu" else 0  # not fused there
        selecting = max(frames / 2 + 2.75 * codes - batch, codes + comparisons)
    copies = 1 if kernels.update == "pallas" else 3 if kernels.platform == "cpu" and 1 < sizes.block_size <= 8 else 2
    workspace = 0 if kernels.platform == "cpu" else _WORKSPACE_BYTES
    return round(2 * frames + max(selecting, copies * frames) + 3 * batch + workspace)

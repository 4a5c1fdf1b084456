"""What a run takes of memory, disk and arithmetic, from its sizes alone."""

from ml_collections import ConfigDict

from bsf_jax.kernels.choice import Kernels, Sizes


def disk_bytes(config: ConfigDict, sizes: Sizes) -> int:
    """At the most. A checkpoint holds frames and momentum, and the oldest goes only once the newest is whole."""
    saves = -(-(config.train.tokens // config.train.batch_size) // config.checkpoint.every_steps)
    while_saving, at_the_end = min(saves, config.checkpoint.keep + 1), min(saves, config.checkpoint.keep)
    return 4 * sizes.floats * max(2 * while_saving, 2 * at_the_end + 1)


def operations_per_token(sizes: Sizes, kernels: Kernels) -> int:
    """Dense decoding adds a matmul to the encoder's, and three going back. Sparse decoding does five on k blocks."""
    encoder = 2 * sizes.floats
    return 5 * encoder if kernels.decode == "dense" else encoder + 5 * encoder * sizes.k // sizes.num_blocks


def step_bytes(sizes: Sizes, batch_size: int, kernels: Kernels, data: int, model: int) -> int:
    return 0

"""What a run takes of memory, disk and arithmetic, from its sizes alone."""

import jax
from ml_collections import ConfigDict

from bsf_jax.kernels.choice import Kernels, Sizes
from bsf_jax.training.adaptive.evidence import no_evidence

_WORKSPACE_BYTES = 8e6  # for the matmul and sorting libraries
_TOKENS_OF_A_SHORT_RUN = 10**6  # a longer one may last until it saves by time


def disk_bytes(config: ConfigDict, sizes: Sizes) -> int:
    """At the most. A checkpoint holds frames and momentum, and the oldest goes only once the newest is whole."""
    saves = -(-(config.train.tokens // config.train.batch_size) // config.checkpoint.every_steps)
    if config.checkpoint.every_minutes and config.train.tokens > _TOKENS_OF_A_SHORT_RUN:
        saves = config.checkpoint.keep + 1
    while_saving = min(saves, config.checkpoint.keep + 1)
    at_the_end = min(saves, config.checkpoint.keep)
    export, checkpoint = 4 * sizes.floats, 8 * sizes.floats + _evidence_bytes(config, sizes)
    return max(while_saving * checkpoint, at_the_end * checkpoint + export) + config.checkpoint.snapshots * export


def operations_per_token(sizes: Sizes, kernels: Kernels) -> int:
    """Dense decoding adds a matmul to the encoder's, and three going back. Sparse decoding does five on k blocks."""
    encoder = 2 * sizes.num_blocks * sizes.block_size * sizes.width
    return 5 * encoder if kernels.decode == "dense" else encoder + 5 * encoder * sizes.k // sizes.num_blocks


def step_bytes(config: ConfigDict, sizes: Sizes, kernels: Kernels, data: int, model: int) -> int:
    """On each device: the state, and the hungriest phase. The factors come from compiling for H100 and CPU."""
    tokens, latents = config.train.batch_size // data, sizes.num_blocks * sizes.block_size // model
    frames, batch = 4 * sizes.floats // model, 4 * tokens * sizes.width
    codes = 4 * kernels.selection_tokens(tokens, latents) * latents
    selecting = frames / 2 + 1.25 * codes / sizes.block_size + (0 if kernels.energy == "pallas" else codes)
    if kernels.decode == "dense":
        comparisons = tokens * sizes.k * sizes.num_blocks / model if kernels.platform == "cpu" else 0  # not fused there
        selecting = max(frames / 2 + 2.75 * codes - batch, codes + comparisons)
    copies = 1 if kernels.update == "pallas" else 3 if kernels.platform == "cpu" and 1 < sizes.block_size <= 8 else 2
    # Restarted blocks' rows are summed over `data`, and a CPU draws their noise in several arrays.
    restarting = (4 if kernels.platform == "cpu" else 2 if data > 1 else 1) * 4 * latents * sizes.width
    if config.model.adaptive:  # a review also mixes the frames and their momentum, and evidence keeps the residuals
        restarting += 2 * frames + batch
    state = state_bytes(config, sizes, model)
    workspace = 0 if kernels.platform == "cpu" else _WORKSPACE_BYTES
    return round(state + max(selecting, copies * frames, restarting) + 3 * batch + workspace)


def state_bytes(config: ConfigDict, sizes: Sizes, model: int) -> int:
    """What each device holds between steps: the weights, their momentum, and an adaptive run's evidence."""
    return (8 * sizes.floats + _evidence_bytes(config, sizes)) // model


def _evidence_bytes(config: ConfigDict, sizes: Sizes) -> int:
    if not config.model.adaptive:
        return 0
    evidence = jax.eval_shape(no_evidence, jax.ShapeDtypeStruct(sizes[:3], "float32"))
    return sum(4 * array.size for array in evidence)

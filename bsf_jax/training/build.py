"""Builds a `Trainer` from a config: the sizes, the kernels, and the method that keeps blocks useful."""

from jax.sharding import Mesh
from ml_collections import ConfigDict

from bsf_jax.devices.mesh import DATA, MODEL
from bsf_jax.kernels.allocator import keep_freed_memory
from bsf_jax.kernels.choice import Hardware, Sizes, choose
from bsf_jax.kinds import KINDS
from bsf_jax.model import CLASSES
from bsf_jax.model.operations import Operations
from bsf_jax.training.adaptive import AdaptiveBlocks
from bsf_jax.training.duplicates import RevivalOfDuplicates
from bsf_jax.training.revival import Revival
from bsf_jax.training.step import Trainer
from bsf_jax.training.upkeep import Upkeep
from bsf_jax.training.verify import verified_on_all_hosts


def sizes_of(config: ConfigDict, width: int) -> Sizes:
    """Returns the sizes and the kind of a config's dictionary, for data of this width."""
    model = config.model
    return Sizes(model.num_blocks, model.block_size, width, model.k, KINDS[model.kind])


def upkeep_for(config: ConfigDict) -> type[Upkeep]:
    """Returns the method that keeps a config's blocks useful. Adaptive blocks free and restart blocks themselves."""
    if config.model.adaptive:
        return AdaptiveBlocks
    if not config.train.revive:
        return Upkeep
    # A warm start keeps its parent's blocks, even those that are alike.
    return RevivalOfDuplicates if KINDS[config.model.kind].is_anchored and not config.train.start_from else Revival


def make_trainer(config: ConfigDict, width: int, mesh: Mesh, target_hardware: Hardware | None = None) -> Trainer:
    """Returns a trainer whose kernels have passed their trials on the mesh's devices.

    With `target_hardware`, the trainer is only to be compiled for devices that are not here, so nothing is tried.
    """
    sizes = sizes_of(config, width)
    kernels = choose(config.kernels, target_hardware or Hardware.of(mesh.local_devices[0]), sizes)
    if not target_hardware:
        if kernels.platform == "cpu":
            keep_freed_memory()
        tokens = max(1, config.train.batch_size // mesh.shape[DATA])
        shard = sizes.of_one_shard(mesh.shape[MODEL])
        kernels = verified_on_all_hosts(
            kernels, config.kernels, shard, tokens, CLASSES[config.model.kind].frame_updates
        )
    return Trainer(config, sizes, Operations(mesh, kernels), upkeep_for(config))

"""Builds a `Trainer` from a config: the sizes, the kernels and the callbacks."""

from jax.sharding import Mesh
from ml_collections import ConfigDict

from bsf_jax.devices.mesh import DATA, MODEL
from bsf_jax.kernels.choice import Hardware, Sizes, choose
from bsf_jax.kinds import KINDS
from bsf_jax.model.operations import Operations
from bsf_jax.training.adaptive import AdaptiveBlocks
from bsf_jax.training.callback import Callback
from bsf_jax.training.resampling import Resampling
from bsf_jax.training.step import Trainer
from bsf_jax.training.verify import verified_on_all_hosts


def sizes_of(config: ConfigDict, width: int, kind: str = "") -> Sizes:
    """Returns the sizes of a config's dictionary, for data of this width. The kind is by default the final one."""
    model = config.model
    return Sizes(model.num_blocks, model.block_size, width, model.k, KINDS[kind or model.kind])


def callbacks_for(config: ConfigDict) -> list[type[Callback]]:
    """Returns the methods that change a config's blocks between steps, in the order in which they are called."""
    is_wanted = {
        AdaptiveBlocks: config.model.adaptive,
        Resampling: config.train.revive and not config.model.adaptive,  # adaptive blocks are freed instead
    }
    return [callback for callback, wanted in is_wanted.items() if wanted]


def make_trainer(
    config: ConfigDict, width: int, mesh: Mesh, target_hardware: Hardware | None = None, kind: str = ""
) -> Trainer:
    """Returns a trainer whose kernels have passed their trials on the mesh's devices.

    With `target_hardware`, the trainer is only to be compiled for devices that are not here, so nothing is tried.
    `kind` is that of one part of the run, from `schedules.kind_at`. The trainers of all parts take the same state.
    """
    sizes = sizes_of(config, width, kind)
    kernels = choose(config.kernels, target_hardware or Hardware.of(mesh.local_devices[0]), sizes)
    if not target_hardware:
        tokens = max(1, config.train.batch_size // mesh.shape[DATA])
        kernels = verified_on_all_hosts(kernels, config, sizes.of_one_shard(mesh.shape[MODEL]), tokens)
    return Trainer(config, sizes, Operations(mesh, kernels), callbacks_for(config))

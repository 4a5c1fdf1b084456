"""Reads the dictionary out of a run's checkpoint, for `bsf export`."""

from bsf_jax.config import from_settings
from bsf_jax.devices.mesh import make_mesh
from bsf_jax.errors import BsfError, Damaged
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.jobs.workdir import Workdir
from bsf_jax.kernels.choice import Kernels
from bsf_jax.model.operations import Operations
from bsf_jax.training.build import callbacks_for, sizes_of
from bsf_jax.training.checkpoints import load_state
from bsf_jax.training.export import record_of
from bsf_jax.training.step import Trainer


def read_checkpoint(workdir: Workdir, step: int | None = None) -> DictionaryRecord:
    """Returns the dictionary in a checkpoint, by default the newest. It only reads, so the run may be going on."""
    chosen = _choose_step(workdir, step)
    config = from_settings(workdir.record["config"] | workdir.record["derived"])
    sizes = sizes_of(config, workdir.data["width"])
    on_one_device = Operations(make_mesh(sizes.num_blocks, 1, 1), Kernels())
    trainer = Trainer(config, sizes, on_one_device, callbacks_for(config))
    while True:
        try:
            state = load_state(workdir.checkpoints / str(chosen), trainer.abstract_state())
        except (Damaged, OSError):
            if chosen in workdir.saved_steps:
                raise
            chosen = _choose_step(workdir, step)  # the run deleted it, having written a newer one
        else:
            return record_of(trainer, state, workdir)


def _choose_step(workdir: Workdir, step: int | None) -> int:
    steps = workdir.saved_steps
    if not steps:
        raise BsfError(f"{workdir.folder} has no checkpoint yet.")
    if step is None:
        return steps[-1]
    if step not in steps:
        raise BsfError(f"{workdir.folder} has no checkpoint of step {step}. It has {steps}.")
    return step

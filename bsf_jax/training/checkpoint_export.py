"""Reads the dictionary out of a run's checkpoint, for `bsf export`."""

from bsf_jax.config import from_settings
from bsf_jax.errors import BsfError
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.jobs.workdir import Workdir
from bsf_jax.kernels.choice import Kernels
from bsf_jax.mesh import make_mesh
from bsf_jax.training.checkpoints import load_state
from bsf_jax.training.export import record_of
from bsf_jax.training.step import Trainer, sizes_of


def read_checkpoint(workdir: Workdir, step: int | None = None) -> DictionaryRecord:
    """The dictionary in a checkpoint, by default the newest. It only reads, so the run may be going on."""
    steps = workdir.saved_steps
    if not steps or step not in (None, *steps):
        raise BsfError(f"{workdir.folder} has no checkpoint{f' of step {step}' * (step is not None)}. It has {steps}.")
    config = from_settings(workdir.record["config"] | workdir.record["derived"])
    sizes = sizes_of(config, workdir.data["width"])
    trainer = Trainer(config, sizes, make_mesh(sizes.num_blocks, 1, 1), Kernels())
    folder = workdir.checkpoints / str(steps[-1] if step is None else step)
    try:
        return record_of(trainer, load_state(folder, trainer.abstract_state()), workdir)
    except BsfError as error:
        raise BsfError(f"The checkpoint {folder} is damaged ({error}).") from None

"""Weights & Biases, for those who ask for it. It gets the config and the metrics, and nothing of the machine."""

import contextlib
import os

from ml_collections import ConfigDict

from bsf_jax.errors import BsfError, cause_of
from bsf_jax.formats import paths
from bsf_jax.jobs.workdir import Workdir
from bsf_jax.training.metrics import SendMetrics


def open_wandb(config: ConfigDict, workdir: Workdir, stack: contextlib.ExitStack) -> SendMetrics | None:
    """Returns a function that sends a line of metrics to Weights & Biases, or None if no project is set."""
    if not config.log.wandb_project:
        return None
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        import wandb
    except ImportError:
        raise BsfError("log.wandb_project needs the `wandb` extra. Install it with: pip install wandb") from None
    entity, _, project = config.log.wandb_project.rpartition("/")
    quiet = wandb.Settings(
        console="off",
        disable_git=True,
        save_code=False,
        x_disable_meta=True,
        x_disable_stats=True,
        x_save_requirements=False,
    )
    try:
        run = wandb.init(
            entity or None,
            project,
            dir=None if paths.is_remote(workdir.folder) else workdir.folder,
            id=workdir.id,
            name=workdir.folder.name,
            config=config.to_dict(),
            resume="allow",
            reinit="create_new",
            settings=quiet,
        )
    except wandb.Error as error:
        if isinstance(error, wandb.errors.CommError) and not isinstance(error, wandb.errors.AuthenticationError):
            raise OSError(f"Cannot reach Weights & Biases. {cause_of(error)}") from error
        raise BsfError(f"Weights & Biases refused the run. {cause_of(error)}") from error
    stack.push(lambda error_type, *_: run.finish(exit_code=int(error_type is not None)))
    run.define_metric("*", step_metric="step")  # W&B's own step cannot go back to a checkpoint
    return lambda metrics: run.log({name: value for name, value in metrics.items() if name != "time"})

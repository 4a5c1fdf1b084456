"""Weights & Biases, for those who ask for it. It gets the config and the metrics, and nothing of the machine."""

import contextlib
import functools
import logging
import os
import re
import shlex
from pathlib import Path

from ml_collections import ConfigDict

from bsf_jax.errors import BsfError, cause_of
from bsf_jax.formats import paths
from bsf_jax.jobs.workdir import Workdir
from bsf_jax.training.metrics import SendMetrics

_log = logging.getLogger(__name__)
_FINISH_SECONDS = 30  # by default, a run that ends would wait for as long as W&B is down


def open_wandb(config: ConfigDict, workdir: Workdir, stack: contextlib.ExitStack) -> SendMetrics | None:
    """Returns a function that sends a line of metrics to Weights & Biases, or None if no project is set."""
    if not config.log.wandb_project:
        return None
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    os.environ.setdefault("WANDB_INIT_TIMEOUT", "30")  # seconds, in which the devices are idle
    try:
        import wandb
    except ImportError:
        raise BsfError("log.wandb_project needs the `wandb` extra. Install it with: pip install wandb") from None
    entity, _, project = config.log.wandb_project.rpartition("/")
    quiet = wandb.Settings(
        console="off",
        disable_git=True,
        save_code=False,
        symlink=False,  # a mounted bucket has none
        finish_timeout=_FINISH_SECONDS,
        x_disable_meta=True,
        x_disable_stats=True,
        x_save_requirements=False,
    )
    start = functools.partial(
        wandb.init,
        entity or None,
        project,
        dir=None if paths.is_remote(workdir.folder) else workdir.folder,
        name=workdir.folder.name,
        config=config.to_dict(),
        reinit="create_new",
        settings=quiet,
    )
    try:
        run = start(id=workdir.id, resume="allow")
    except wandb.Error as error:
        if _is_refusal(error) and not workdir.is_used:  # a run that has begun is worth more than its charts
            raise BsfError(f"Weights & Biases refused the run. {cause_of(error)}") from error
        run = start(id=f"{workdir.id}-offline", mode="offline")  # the start that failed still holds the id
        later = shlex.join(["wandb", "sync", f"--id={workdir.id}", str(Path(run.dir).parent)])
        _log.warning(
            f"Weights & Biases failed, so the run goes on offline. {cause_of(error)}\nTo upload later: {later}"
        )
    stack.push(lambda error_type, *_: run.finish(exit_code=int(error_type is not None)))
    run.define_metric("*", step_metric="step")  # W&B's own step cannot go back to a checkpoint
    return lambda metrics: run.log({name: value for name, value in metrics.items() if name != "time"})


def _is_refusal(error: Exception) -> bool:
    """Returns whether W&B has refused the key, the project or the settings. Otherwise it did not answer."""
    from wandb import errors

    if isinstance(error, errors.AuthenticationError) or not isinstance(error, errors.CommError):
        return True
    return bool(re.search(r"returned error 40[0134]", str(error)))  # the status is only in the message

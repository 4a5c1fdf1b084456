"""The arguments of `bsf` that a launcher gives to the hosts of a job."""

from collections.abc import Sequence

from ml_collections import ConfigDict

from bsf_jax.config import FIELDS, flatten, given_keys


def train_command(workdir: str, config: ConfigDict) -> list[str]:
    """Returns a command that trains with this config, and holds the whole of it as flags.

    So the hosts need no copy of the user's config file, and a later edit of that file does not reach a restart.
    """
    given = given_keys(config)  # a warm start tells a value that was given from an equal default
    settings = {key: value for key, value in flatten(config).items() if key in given or value != FIELDS[key].default}
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    return ["train", f"--workdir={workdir}", *flags]


def task_command(workdir: str, runs: Sequence[str]) -> list[str]:
    """Returns a command that trains these runs of a sweep together."""
    return ["sweep", f"--workdir={workdir}", "--task", *runs]

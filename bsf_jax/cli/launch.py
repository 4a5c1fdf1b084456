"""`bsf launch`: runs a job as processes on this machine, or submits it to a scheduler."""

import argparse
import dataclasses
import shlex
from typing import Any

from ml_collections import ConfigDict

from bsf_jax.cli import encode, harvest, sweep, train
from bsf_jax.cli.arguments import add_count, count_from, overrides_in, pair
from bsf_jax.config import (
    FIELDS,
    check_count,
    checked,
    flatten,
    from_settings,
    given_keys,
    load_config,
    shipped_configs,
)
from bsf_jax.errors import BsfError
from bsf_jax.jobs import local
from bsf_jax.jobs.preflight import Devices, check_paths, check_training
from bsf_jax.jobs.schedulers import Commands, JobSet, Scheduler, Slurm, Tpu

_LAUNCHABLE = ("train", "harvest", "encode", "sweep")
_SCHEDULERS: dict[str, tuple[type[Scheduler], str]] = {
    "slurm": (Slurm, "submit it to Slurm, with sbatch"),
    "tpu": (Tpu, "start it on all workers of a TPU VM, with gcloud"),
    "jobset": (JobSet, "submit it to Kubernetes as a JobSet, with kubectl"),
}


def add_parsers(commands: Any) -> None:
    """Adds the command, with a parser for each launcher."""
    launch = commands.add_parser("launch", help="run train, harvest, encode or sweep on a cluster, or on several GPUs")
    launchers = launch.add_subparsers(required=True, dest="launcher", metavar="LAUNCHER")
    here = launchers.add_parser("local", help="run it as processes on this machine")
    add_count(here, "--processes", 1, "1 uses all GPUs; several take one each", most=256)
    add_count(here, "--restarts", 3, "how many times to restart after a crash or a passing fault", least=0)
    for name, (scheduler, summary) in _SCHEDULERS.items():
        _add_flags(launchers.add_parser(name, help=summary), scheduler)
    job = "after --: the arguments of `bsf train`, or the word harvest, encode or sweep with its arguments"
    for parser in launchers.choices.values():
        parser.add_argument("--dry-run", action="store_true", help="print what would run, and change nothing")
        parser.add_argument("job", nargs="+", metavar="ARGUMENT", help=job)


def _add_flags(parser: argparse.ArgumentParser, scheduler: type[Scheduler]) -> None:
    """Adds the flags that a scheduler's fields declare."""
    parser.set_defaults(scheduler=scheduler)
    for field in dataclasses.fields(scheduler):
        if not field.metadata:
            continue
        options = {"default": field.default, **field.metadata}
        if isinstance(field.default, int):
            options["type"] = count_from(*options.pop("limits", [0]))
            options["help"] += f" (default: {field.default})" if field.default else ""
        elif field.default == ():
            options |= {"action": "append", "default": [], "type": pair if "=" in options["metavar"] else str}
            options["help"] += "; repeatable"
        parser.add_argument(f"--{field.name.replace('_', '-')}", **options)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Checks the job's own arguments, and then runs it here or submits it to a scheduler."""
    if arguments.job[0] not in _LAUNCHABLE:
        arguments.job.insert(0, "train")
    inner, extras = arguments.parser.parse_known_args(arguments.job)
    inner.overrides = overrides_in(extras, takes_config="config" in inner)
    # These two flags mean the same before the -- and after it.
    arguments.json |= inner.json
    arguments.dry_run |= getattr(inner, "dry_run", False)
    inner.dry_run = arguments.dry_run
    if arguments.launcher == "local":
        return _run_here(arguments, inner)
    return _submit(arguments, inner)


def format_result(result: dict[str, Any]) -> str:
    """Returns a sweep's table, a dry run's script, or what the scheduler answered."""
    if "runs" in result:
        return sweep.format_result(result)
    if "script" in result:
        return result["script"]
    answers = [answer for answer in result["submitted"] if answer]
    status_command = shlex.join(["bsf", "status", result["folder"]])
    return "\n".join([*answers, f"Follow {result['name']} with: {status_command}"])


def _run_here(arguments: argparse.Namespace, inner: argparse.Namespace) -> dict[str, Any]:
    commands = _commands(arguments.job, inner, devices=None)
    if arguments.json:
        commands = [[*command, "--json"] for command in commands]
    if arguments.dry_run:
        return {"script": local.as_script(commands, arguments.processes)}
    result = {"exit_code": local.run_locally(commands, arguments.processes, arguments.restarts)}
    if inner.module is sweep:
        return sweep.write_results(inner.workdir) | result
    return result


def _submit(arguments: argparse.Namespace, inner: argparse.Namespace) -> dict[str, Any]:
    arguments.folder = _folder_of(inner)
    fields = dataclasses.fields(arguments.scheduler)
    scheduler = arguments.scheduler(**{field.name: getattr(arguments, field.name) for field in fields})
    devices = None if scheduler.template else scheduler.devices  # the user's template may ask for others
    commands = _commands(arguments.job, inner, devices)
    if not commands:  # a sweep with no run left to train
        return {"script": ""} if arguments.dry_run else sweep.write_results(scheduler.folder)
    submissions = scheduler.submissions(commands)
    if arguments.dry_run:
        return {"script": "\n".join(map(str, submissions))}
    answers = [submission.submit() for submission in submissions]
    return {"name": scheduler.job_name, "submitted": answers, "folder": scheduler.folder}


def _commands(words: list[str], inner: argparse.Namespace, devices: Devices | None) -> Commands:
    """Returns the arguments of `bsf` for each task of the job. It checks them now, before the job waits in a queue."""
    check_paths([_folder_of(inner)])
    if inner.module is sweep:
        return [sweep.task_command(inner.workdir, group) for group in sweep.prepare(inner, devices)]
    if inner.module is train:
        config = checked(load_config(inner.config, inner.overrides))
        check_training(config, devices)
        is_file = inner.config and inner.config not in shipped_configs()
        return [train_command(inner.workdir, config) if is_file else words]
    if inner.module is harvest:
        check_count(inner.tokens)
        if min(inner.layers) < 0:
            raise BsfError(f"Layers are counted from 0, so there is no layer {min(inner.layers)}.")
        from_settings({"data.context_length": inner.context_length})
        check_paths(inner.text or inner.images)
    else:
        check_paths([*inner.data, *inner.text])
    return [words]


def train_command(workdir: str, config: ConfigDict) -> list[str]:
    """Returns a command that trains with this config, and holds the whole of it as flags.

    So the hosts need no copy of the user's config file, and a later edit of that file does not reach a restart.
    """
    given = given_keys(config)  # a warm start tells a value that was given from an equal default
    settings = {key: value for key, value in flatten(config).items() if key in given or value != FIELDS[key].default}
    flags = [f"--config.{key}={value}" for key, value in settings.items()]
    return ["train", f"--workdir={workdir}", "--config=base", *flags]


def _folder_of(inner: argparse.Namespace) -> str:
    """Returns the folder that the job writes to."""
    return inner.out if inner.module in (harvest, encode) else inner.workdir

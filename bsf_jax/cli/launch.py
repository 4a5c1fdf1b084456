"""`bsf launch`."""

import argparse
import dataclasses
import re
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bsf_jax.cli import encode, harvest, sweep, train
from bsf_jax.cli.arguments import count_from, overrides_in, pair
from bsf_jax.config import check_count, checked, from_settings, load_config, shipped_configs
from bsf_jax.errors import BsfError
from bsf_jax.jobs import local
from bsf_jax.jobs.commands import task_command, train_command

if TYPE_CHECKING:
    from bsf_jax.jobs.preflight import Devices

_LAUNCHABLE = ("train", "harvest", "encode", "sweep")
_RESTARTS_HELP = "how many times to restart after a crash or a passing fault (default: 3)"


def add_parsers(commands: Any) -> None:
    """Adds the command, with a parser for each launcher."""
    launch = commands.add_parser("launch", help="run train, harvest, encode or sweep on a cluster, or on several GPUs")
    launchers = launch.add_subparsers(required=True, dest="launcher", metavar="LAUNCHER")
    here = _add_local(launchers)
    on_clusters = [_add_slurm(launchers), _add_tpu(launchers), _add_jobset(launchers)]
    for parser in on_clusters:
        parser.add_argument("--name", type=_dns_label, help="the job's name (default: made from its folder's name)")
        parser.add_argument("--bsf", help="the command that starts bsf on a host, such as one that runs a container")
        parser.add_argument("--template", type=Path, help="your own Jinja template for the job's script or manifest")
    for parser in (here, *on_clusters):
        parser.add_argument("--dry-run", action="store_true", help="print what would run, and change nothing")
        parser.add_argument(
            "job",
            nargs="+",
            metavar="ARGUMENT",
            help="after --: the arguments of `bsf train`, or the word harvest, encode or sweep with its arguments",
        )


def _add_local(launchers: Any) -> argparse.ArgumentParser:
    parser = launchers.add_parser("local", help="run it as processes on this machine")
    add = parser.add_argument
    add("--processes", type=count_from(1, 256), default=1, help="1 uses all GPUs (default); several take one each")
    add("--restarts", type=count_from(0), default=3, help=_RESTARTS_HELP)
    return parser


def _add_slurm(launchers: Any) -> argparse.ArgumentParser:
    parser = launchers.add_parser("slurm", help="submit it to Slurm, with sbatch")
    add = parser.add_argument
    add("--nodes", type=count_from(1), default=1, help="how many nodes to use (default: 1)")
    add("--gpus-per-node", type=count_from(0), default=0, help="how many GPUs to use on each node (default: none)")
    add("--processes-per-node", type=count_from(1), default=1, help="1 (default), or as many as the node's GPUs")
    add("--cpus-per-process", type=count_from(0), default=0, help="how many CPUs to ask for (default: 4 for each GPU)")
    add("--time", help="the time limit, as sbatch takes it (default: the partition's)")
    add(
        "--warning-seconds",
        type=count_from(1, 65535),
        default=120,
        help="save and requeue this long before the time limit (default: 120)",
    )
    add("--restarts", type=count_from(0), default=100, help="how many times the job may requeue itself (default: 100)")
    add(
        "--retries",
        type=count_from(0),
        default=3,
        help="how many times in a row to requeue after a crash or a passing fault (default: 3)",
    )
    add(
        "--sbatch",
        action="append",
        default=[],
        metavar="FLAG",
        help="a flag to pass on, as in --sbatch=--partition=gpu; repeatable",
    )
    return parser


def _add_tpu(launchers: Any) -> argparse.ArgumentParser:
    parser = launchers.add_parser("tpu", help="start it on all workers of a TPU VM, with gcloud")
    add = parser.add_argument
    add(
        "--tpu",
        dest="tpus",
        action="append",
        required=True,
        metavar="NAME",
        help="the TPU VM; repeat it to spread a sweep over several",
    )
    add("--zone", help="the TPU's zone (default: gcloud's)")
    add("--project", help="the TPU's project (default: gcloud's)")
    add("--restarts", type=count_from(0), default=3, help=_RESTARTS_HELP)
    add(
        "--gcloud",
        action="append",
        default=[],
        metavar="FLAG",
        help="a flag to pass on, as in --gcloud=--internal-ip; repeatable",
    )
    return parser


def _add_jobset(launchers: Any) -> argparse.ArgumentParser:
    parser = launchers.add_parser("jobset", help="submit it to Kubernetes as a JobSet, with kubectl")
    add = parser.add_argument
    add("--image", required=True, help="a container image that was built from launch/Dockerfile")
    add("--hosts", type=count_from(1), default=1, help="how many pods to use (default: 1)")
    add("--gpus-per-host", type=count_from(0), default=0, help="how many GPUs each pod gets (default: none)")
    add("--tpus-per-host", type=count_from(0), default=0, help="how many TPU chips each pod gets (default: none)")
    add("--cpus-per-host", type=count_from(0), default=0, help="how many CPUs to request (default: 4 for each device)")
    add("--gib-per-host", type=count_from(0), default=0, help="GiB of memory to request (default: 16 for each device)")
    repeatable: dict[str, Any] = {"type": pair, "action": "append", "default": []}
    add("--node-selector", **repeatable, metavar="LABEL=VALUE", help="use only nodes with this label; repeatable")
    add("--volume", **repeatable, metavar="CLAIM=PATH", help="mount this volume claim at this path; repeatable")
    add("--namespace", help="the Kubernetes namespace (default: kubectl's)")
    add("--service-account", help="a service account that may read and write the job's bucket")
    add("--secret", help="a Kubernetes secret whose keys, such as HF_TOKEN, become environment variables")
    add(
        "--restarts",
        type=count_from(0),
        default=20,
        help="how many times to restart, not counting preemptions (default: 20)",
    )
    return parser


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
    from bsf_jax.jobs.schedulers import SCHEDULERS, Job, job_name

    scheduler_type = SCHEDULERS[arguments.launcher]
    options = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(scheduler_type)}
    scheduler = scheduler_type(**options)
    folder = _folder_of(inner)
    scheduler.check(folder, has_own_template=bool(arguments.template))
    devices = None if arguments.template else scheduler.devices  # the user's template may ask for others
    commands = _commands(arguments.job, inner, devices)
    if not commands:  # a sweep with no run left to train
        return {"script": ""} if arguments.dry_run else sweep.write_results(folder)

    # Slurm's nodes share this machine's files, and so its Python.
    default_bsf = shlex.join(local.THIS_BSF) if arguments.launcher == "slurm" else "bsf"
    job = Job(
        arguments.name or job_name(folder), shlex.split(arguments.bsf or default_bsf), commands, arguments.template
    )
    submissions = scheduler.submissions(job)
    if arguments.dry_run:
        return {"script": "\n".join(map(str, submissions))}
    return {"name": job.name, "submitted": [submission.submit() for submission in submissions], "folder": folder}


def _commands(words: list[str], inner: argparse.Namespace, devices: "Devices | None") -> list[list[str]]:
    """Returns the arguments of `bsf` for each task of the job. It checks them now, before the job waits in a queue."""
    from bsf_jax.jobs.preflight import check_paths, check_training

    check_paths([_folder_of(inner)])
    if inner.module is sweep:
        return [task_command(inner.workdir, group) for group in sweep.prepare(inner, devices)]
    if inner.module is train:
        config = checked(load_config(inner.config, inner.overrides))
        check_training(config, devices)
        return [words if inner.config in shipped_configs() else train_command(inner.workdir, config)]
    if inner.module is harvest:
        _check_harvest(inner)
        check_paths(inner.text or inner.images)
    else:
        check_paths([*inner.data, *inner.text])
    return [words]


def _check_harvest(flags: argparse.Namespace) -> None:
    check_count(flags.tokens)
    if min(flags.layers) < 0:
        raise BsfError(f"Layers are counted from 0, so there is no layer {min(flags.layers)}.")
    from_settings({"data.context_length": flags.context_length})


def _folder_of(inner: argparse.Namespace) -> str:
    """Returns the folder that the job writes to."""
    return inner.out if inner.module in (harvest, encode) else inner.workdir


def _dns_label(text: str) -> str:
    if not re.fullmatch("[a-z]([a-z0-9-]{0,38}[a-z0-9])?", text):
        raise argparse.ArgumentTypeError("must start with a letter, and have at most 40 of a-z, 0-9 and hyphens")
    return text

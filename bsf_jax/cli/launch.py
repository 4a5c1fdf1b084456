"""`bsf launch`."""

import argparse
import inspect
import re
import shlex
from pathlib import Path
from typing import Any

from bsf_jax.cli import encode, harvest, sweep, train
from bsf_jax.cli.arguments import PREFIX, count_from, overrides_in, pair, refuse
from bsf_jax.config import FIELDS, checked, flatten, load_config, shipped_configs
from bsf_jax.errors import BsfError
from bsf_jax.jobs import local

_ON_CLUSTER = "bsf"


def add_parsers(commands: Any) -> list[argparse.ArgumentParser]:
    launchers = commands.add_parser(
        "launch", help="run train, harvest, encode or sweep on several hosts"
    ).add_subparsers(required=True, dest="launcher", metavar="LAUNCHER")
    parsers = [add(launchers) for add in (_add_local, _add_slurm, _add_tpu, _add_jobset)]
    for parser in parsers[1:]:
        parser.add_argument("--name", type=_dns_label, help="the job's name; by default it follows the workdir")
        parser.add_argument("--bsf", help="the command that starts bsf on a host")
        parser.add_argument("--template", type=Path, help="a Jinja template, in place of the shipped one")
    for parser in parsers:
        parser.add_argument("--dry-run", action="store_true", help="print what would run, and change nothing")
        parser.add_argument(
            "job", nargs="+", metavar="ARGUMENT", help="after --: those of train, or another whole command"
        )
    return parsers


def _add_local(launchers: Any) -> argparse.ArgumentParser:
    parser = launchers.add_parser("local", help="as processes on this machine")
    parser.add_argument("--processes", type=count_from(1, 256), default=1, help="of several, each takes one GPU")
    parser.add_argument("--restarts", type=count_from(0), default=3, help="after a fault or a crash (default: 3)")
    return parser


def _add_slurm(launchers: Any) -> argparse.ArgumentParser:
    parser = launchers.add_parser("slurm", help="through sbatch")
    parser.add_argument("--nodes", type=count_from(1), default=1)
    parser.add_argument("--gpus-per-node", type=count_from(0), default=0)
    parser.add_argument("--processes-per-node", type=count_from(1), default=1, help="1, or one for each GPU")
    parser.add_argument("--cpus-per-process", type=count_from(0), default=0, help="default: 4 for each GPU")
    parser.add_argument("--time", help="the time limit, as sbatch takes it; default: the partition's")
    parser.add_argument(
        "--warning-seconds",
        type=count_from(1, 65535),
        default=120,
        help="save and requeue this long before the limit (default: 120)",
    )
    parser.add_argument("--restarts", type=count_from(0), default=100, help="the most requeues (default: 100)")
    parser.add_argument(
        "--retries", type=count_from(0), default=3, help="the most requeues in a row for a fault or crash (default: 3)"
    )
    parser.add_argument(
        "--sbatch", action="append", default=[], metavar="FLAG", help="such as --sbatch=--partition=gpu; repeatable"
    )
    return parser


def _add_tpu(launchers: Any) -> argparse.ArgumentParser:
    parser = launchers.add_parser("tpu", help="on all workers of a TPU VM, through gcloud")
    parser.add_argument(
        "--tpu", dest="tpus", action="append", required=True, metavar="NAME", help="repeat it to spread a sweep"
    )
    parser.add_argument("--zone", help="default: gcloud's")
    parser.add_argument("--project", help="default: gcloud's")
    parser.add_argument("--restarts", type=count_from(0), default=3, help="after a fault or a crash (default: 3)")
    parser.add_argument(
        "--gcloud", action="append", default=[], metavar="FLAG", help="such as --gcloud=--internal-ip; repeatable"
    )
    return parser


def _add_jobset(launchers: Any) -> argparse.ArgumentParser:
    parser = launchers.add_parser("jobset", help="as a Kubernetes JobSet, through kubectl")
    parser.add_argument("--image", required=True, help="built from launch/Dockerfile")
    parser.add_argument("--hosts", type=count_from(1), default=1)
    parser.add_argument("--gpus-per-host", type=count_from(0), default=0)
    parser.add_argument("--tpus-per-host", type=count_from(0), default=0)
    parser.add_argument("--cpus-per-host", type=count_from(0), default=0, help="to request; default: 4 for each device")
    parser.add_argument(
        "--gib-per-host", type=count_from(0), default=0, help="memory to request; default: 16 for each device"
    )
    parser.add_argument("--node-selector", type=pair, action="append", default=[], metavar="LABEL=VALUE")
    parser.add_argument("--volume", type=pair, action="append", default=[], metavar="CLAIM=PATH", help="to mount")
    parser.add_argument("--namespace")
    parser.add_argument("--service-account", help="one that may use the bucket")
    parser.add_argument("--secret", help="its keys, such as HF_TOKEN, become environment variables")
    parser.add_argument(
        "--restarts", type=count_from(0), default=20, help="after preemption, a fault or a crash (default: 20)"
    )
    return parser


def run(arguments: argparse.Namespace, extras: list[str]) -> dict[str, Any]:
    refuse(extras)
    words = arguments.job if arguments.job[0] in ("train", "harvest", "encode", "sweep") else ["train", *arguments.job]
    inner, inner_extras = arguments.parser.parse_known_args(words)
    arguments.json |= inner.json
    arguments.dry_run = inner.dry_run = arguments.dry_run or getattr(inner, "dry_run", False)
    folder = inner.out if inner.module in (harvest, encode) else inner.workdir
    if arguments.launcher in ("tpu", "jobset"):
        _check_outlives_hosts(folder, arguments)
    commands = _commands(words, inner, inner_extras)
    if arguments.launcher == "local":
        return _run_here(commands, arguments, inner)
    if not commands:
        return {"script": ""} if arguments.dry_run else sweep.report(folder)

    from bsf_jax.jobs import schedulers

    default_bsf = shlex.join(local.THIS_BSF) if arguments.launcher == "slurm" else _ON_CLUSTER
    name, bsf = arguments.name or schedulers.job_name(folder), shlex.split(arguments.bsf or default_bsf)
    prepare = getattr(schedulers, arguments.launcher)
    options = {name: getattr(arguments, name) for name in list(inspect.signature(prepare).parameters)[1:]}
    submissions = prepare(schedulers.Job(name, bsf, commands, arguments.template), **options)
    if arguments.dry_run:
        return {"script": "\n".join(map(str, submissions))}
    return {"name": name, "submitted": [submission.submit() for submission in submissions], "folder": folder}


def format_result(result: dict[str, Any]) -> str:
    if "runs" in result:
        return sweep.format_result(result)
    if "script" in result:
        return result["script"]
    follow = f"Follow {result['name']} with: {shlex.join(['bsf', 'status', result['folder']])}"
    return "\n".join([*filter(None, result["submitted"]), follow])


def _commands(words: list[str], inner: argparse.Namespace, extras: list[str]) -> list[list[str]]:
    """Checks the job's arguments here, before it waits in a queue. Returns the arguments of each task."""
    if inner.module is sweep:
        return [sweep.task_command(inner, group) for group in sweep.prepare(inner, extras)]
    if inner.module is not train:
        refuse(extras)
        return [words]
    config = checked(load_config(inner.config, overrides_in(extras)))
    if inner.config in shipped_configs():
        return [words]
    # The hosts may lack the user's file, and it may be edited before a restart.
    changed = {key: value for key, value in flatten(config).items() if value != FIELDS[key].default}
    return [["train", f"--workdir={inner.workdir}", *(f"{PREFIX}{key}={value}" for key, value in changed.items())]]


def _run_here(commands: list[list[str]], arguments: argparse.Namespace, inner: argparse.Namespace) -> dict[str, Any]:
    commands = [[*command, "--json"] if arguments.json else command for command in commands]
    if arguments.dry_run:
        return {"script": local.as_script(commands, arguments.processes)}
    code = local.run_locally(commands, arguments.processes, arguments.restarts)
    return sweep.report(inner.workdir, code) if inner.module is sweep else {"exit_code": code}


def _check_outlives_hosts(folder: str, arguments: argparse.Namespace) -> None:
    if folder.startswith("gs://"):
        return
    if arguments.launcher == "tpu" and not Path(folder).is_absolute():
        raise BsfError(f"{folder} would lie on each worker's own disk. Give a gs:// URL, or the full path of a mount.")
    is_mounted = any(Path(folder).is_relative_to(path) for _, path in getattr(arguments, "volume", []))
    if arguments.launcher == "jobset" and not (is_mounted or arguments.template):
        raise BsfError(f"{folder} would be lost with its pod. Give a gs:// URL, or a path inside a --volume.")


def _dns_label(text: str) -> str:
    if not re.fullmatch("[a-z]([a-z0-9-]{0,38}[a-z0-9])?", text):
        raise argparse.ArgumentTypeError("must be at most 40 lower-case letters, digits and hyphens, from a letter")
    return text

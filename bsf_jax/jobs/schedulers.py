"""Turns a job into calls to Slurm, to a TPU VM or to Kubernetes. The templates are in `launch/`.

Each scheduler is a class. Its fields are its flags in `bsf launch`, and its template sees them too.
"""

import abc
import argparse
import dataclasses
import importlib.resources
import math
import re
import shlex
import shutil
import subprocess
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import yaml

from bsf_jax.errors import BsfError
from bsf_jax.jobs.local import THIS_BSF
from bsf_jax.jobs.preflight import Devices

# Values of JAX_PLATFORMS. `bsf` refuses to go on without the first. JAX's callbacks need the CPU beside it.
_GPU_PLATFORMS = "cuda,cpu"
_TPU_PLATFORMS = "tpu,cpu"
_CPUS_PER_DEVICE = 4
_GIB_PER_DEVICE = 16
Commands = list[list[str]]  # the arguments of `bsf` for each task. Only a sweep has several.


def flag(default: Any, help: str, **options: Any) -> Any:
    """Declares a field that is also a flag. `options` are argparse's, or the `limits` of a number.

    A flag whose default is a tuple may be repeated.
    """
    return dataclasses.field(default=default, metadata={"help": help, **options})


def _dns_label(text: str) -> str:
    if not re.fullmatch("[a-z]([a-z0-9-]{0,38}[a-z0-9])?", text):
        raise argparse.ArgumentTypeError("must start with a letter, and have at most 40 of a-z, 0-9 and hyphens")
    return text


@dataclasses.dataclass(frozen=True)
class Submission:
    """One call to a scheduler's program, such as sbatch."""

    arguments: list[str]
    standard_input: str = ""
    advice: str = ""  # for when the program refuses the job

    def __str__(self) -> str:
        """Returns the call as a shell would run it."""
        command = shlex.join(self.arguments)
        if not self.standard_input:
            return command
        end = "END"
        while end in self.standard_input.splitlines():
            end += "_"
        return f"{command} <<'{end}'\n{self.standard_input}{end}"

    def submit(self) -> str:
        """Makes the call, and returns what the program printed."""
        program = self.arguments[0]
        if not shutil.which(program):
            raise BsfError(f"{program} is not installed here. --dry-run prints what it would be given.")
        done = subprocess.run(self.arguments, input=self.standard_input or None, stdout=subprocess.PIPE, text=True)
        if done.returncode:
            raise BsfError(f"{program} refused the job, with exit code {done.returncode}. {self.advice}".strip())
        return done.stdout.strip()


@dataclasses.dataclass(frozen=True)
class Scheduler(abc.ABC):
    """A way to submit the job that writes to `folder`. Making one raises if its flags do not fit together."""

    folder: str
    name: str | None = flag(None, "the job's name (default: made from its folder's name)", type=_dns_label)
    bsf: str = flag("", "the command that starts bsf on a host, such as one that runs a container")
    template: str = flag("", "your own Jinja template for the job's script or manifest")

    @abc.abstractmethod
    def submissions(self, commands: Commands) -> list[Submission]:
        """Returns the calls that start the job."""

    @property
    def devices(self) -> Devices | None:
        """The job's accelerators, or None if they are not known or none are asked for."""
        return None

    @property
    def job_name(self) -> str:
        """The job's name. By default it is fit for DNS, and differs for folders that end alike."""
        last_part = self.folder.rstrip("/").rpartition("/")[2]
        words = re.sub("[^a-z0-9]+", "-", last_part.lower())[:20].strip("-")
        digest = f"{zlib.crc32(ascii(self.folder).encode()):08x}"[:6]
        return self.name or (f"bsf-{words}-{digest}" if words else f"bsf-{digest}")

    def _render(self, shipped: str, commands: Commands, default_bsf: Sequence[str] = ("bsf",), **values: Any) -> str:
        """Fills in the user's template, or else the one named `shipped`, with the fields and these values."""
        templates = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
        templates.filters |= {"shell": shlex.join, "yaml": _as_yaml}
        path = Path(self.template) if self.template else importlib.resources.files("bsf_jax.launch") / shipped
        job = {"name": self.job_name, "bsf": shlex.split(self.bsf) or list(default_bsf), "commands": commands}
        try:
            text = templates.from_string(path.read_text(encoding="utf-8")).render(vars(self) | job | values)
        except jinja2.TemplateError as error:
            raise BsfError(f"The template {self.template or shipped} is faulty: {error}") from None
        return text.rstrip("\n") + "\n"


@dataclasses.dataclass(frozen=True)
class Slurm(Scheduler):
    """A Slurm cluster. Several commands become a job array."""

    nodes: int = flag(1, "how many nodes to use", limits=[1])
    gpus_per_node: int = flag(0, "how many GPUs to use on each node (default: none)")
    processes_per_node: int = flag(1, "1, or as many as the node's GPUs", limits=[1])
    cpus_per_process: int = flag(0, "how many CPUs to ask for (default: 4 for each GPU)")
    time: str = flag("", "the time limit, as sbatch takes it (default: the partition's)")
    warning_seconds: int = flag(120, "save and requeue this long before the time limit", limits=[1, 65535])
    restarts: int = flag(100, "how many times the job may requeue itself")
    retries: int = flag(3, "how many times in a row to requeue after a crash or a passing fault")
    sbatch: Sequence[str] = flag((), "a flag to pass on, as in --sbatch=--partition=gpu", metavar="FLAG")

    def __post_init__(self) -> None:
        if self.gpus_per_node and self.processes_per_node not in (1, self.gpus_per_node):
            raise BsfError("A node runs one process for all of its GPUs, or one for each: change --processes-per-node.")

    @property
    def devices(self) -> Devices | None:
        """The job's GPUs, unless none are asked for, or a flag for sbatch may ask for others."""
        if not self.gpus_per_node or any(re.match(r"--nodes|-N|--gpus|-G|--gres", each) for each in self.sbatch):
            return None
        processes = self.nodes * self.processes_per_node
        return Devices(self.nodes * self.gpus_per_node, node_size=self.gpus_per_node, hosts=processes)

    def submissions(self, commands: Commands) -> list[Submission]:
        """Returns the call to sbatch, with its script."""
        cpus = self.cpus_per_process or _CPUS_PER_DEVICE * self.gpus_per_node // self.processes_per_node
        flags = {
            "job-name": self.job_name,
            "nodes": self.nodes,
            "ntasks": self.nodes * self.processes_per_node,
            "ntasks-per-node": self.processes_per_node,
            "gpus-per-node": self.gpus_per_node,
            "cpus-per-task": cpus,
            "time": self.time,
            "signal": f"TERM@{self.warning_seconds}",
            "open-mode": "append",
            "array": f"0-{len(commands) - 1}" if len(commands) > 1 else "",
        }
        asks_for_gpus = self.gpus_per_node or re.search(r"(^| )(--gpus|-G|--gres[= ]\S*gpu)", " ".join(self.sbatch))
        platforms = _GPU_PLATFORMS if asks_for_gpus else ""
        # Slurm's nodes share this machine's files, and so its Python.
        script = self._render("slurm.sh.jinja", commands, default_bsf=THIS_BSF, cpus=cpus, platforms=platforms)
        return [Submission(["sbatch", "--requeue", *_flags(flags), *self.sbatch], script)]


@dataclasses.dataclass(frozen=True)
class Tpu(Scheduler):
    """One or more TPU VMs. Several commands are dealt out to them, and each TPU runs its own in turn."""

    tpu: Sequence[str] = flag((), "the TPU VM, or several for a sweep", metavar="NAME", required=True)
    zone: str = flag("", "the TPU's zone (default: gcloud's)")
    project: str = flag("", "the TPU's project (default: gcloud's)")
    restarts: int = flag(3, "how many times to restart after a crash or a passing fault")
    gcloud: Sequence[str] = flag((), "a flag to pass on, as in --gcloud=--internal-ip", metavar="FLAG")

    def __post_init__(self) -> None:
        if not (self.folder.startswith("gs://") or Path(self.folder).is_absolute()):
            advice = "Give a gs:// URL, or the full path of a mount."
            raise BsfError(f"{self.folder} would lie on each worker's own disk. {advice}")

    def submissions(self, commands: Commands) -> list[Submission]:
        """Returns a call to gcloud for each TPU that has work."""
        submissions = []
        for index, name in enumerate(self.tpu[: len(commands)]):
            script = self._render("tpu.sh.jinja", commands[index :: len(self.tpu)], platforms=_TPU_PLATFORMS)
            flags = _flags({"zone": self.zone, "project": self.project, "worker": "all", "command": script})
            submissions.append(Submission(["gcloud", "compute", "tpus", "tpu-vm", "ssh", name, *flags, *self.gcloud]))
        return submissions


@dataclasses.dataclass(frozen=True)
class JobSet(Scheduler):
    """A Kubernetes cluster with the JobSet controller. Each command becomes a JobSet."""

    image: str = flag("", "a container image that was built from launch/Dockerfile", required=True)
    hosts: int = flag(1, "how many pods to use", limits=[1])
    gpus_per_host: int = flag(0, "how many GPUs each pod gets (default: none)")
    tpus_per_host: int = flag(0, "how many TPU chips each pod gets (default: none)")
    cpus_per_host: int = flag(0, "how many CPUs to request (default: 4 for each device)")
    gib_per_host: int = flag(0, "GiB of memory to request (default: 16 for each device)")
    node_selector: Sequence[tuple[str, str]] = flag((), "use only nodes with this label", metavar="LABEL=VALUE")
    volume: Sequence[tuple[str, str]] = flag((), "mount this volume claim at this path", metavar="CLAIM=PATH")
    namespace: str = flag("", "the Kubernetes namespace (default: kubectl's)")
    service_account: str = flag("", "a service account that may read and write the job's bucket")
    secret: str = flag("", "a Kubernetes secret whose keys, such as HF_TOKEN, become environment variables")
    restarts: int = flag(20, "how many times to restart, not counting preemptions")

    def __post_init__(self) -> None:
        if self.gpus_per_host and self.tpus_per_host:
            raise BsfError("Give --gpus-per-host or --tpus-per-host, and not both.")
        is_mounted = any(Path(self.folder).is_relative_to(path) for _, path in self.volume)
        if not (self.folder.startswith("gs://") or is_mounted or self.template):
            raise BsfError(f"{self.folder} would be lost with its pod. Give a gs:// URL, or a path inside a --volume.")

    @property
    def devices(self) -> Devices | None:
        """The job's GPUs or TPU chips, unless none are asked for."""
        count = self.hosts * (self.gpus_per_host or self.tpus_per_host)
        return Devices(count, node_size=self.gpus_per_host, hosts=self.hosts) if count else None

    def submissions(self, commands: Commands) -> list[Submission]:
        """Returns the call to kubectl, with its manifests."""
        environment = {}
        limits = {}
        if self.gpus_per_host:
            # GKE mounts the driver there, and does not put it on the path.
            environment = {"JAX_PLATFORMS": _GPU_PLATFORMS, "LD_LIBRARY_PATH": "/usr/local/nvidia/lib64"}
            limits = {"nvidia.com/gpu": str(self.gpus_per_host)}
        elif self.tpus_per_host:
            environment = {"JAX_PLATFORMS": _TPU_PLATFORMS}
            limits = {"google.com/tpu": str(self.tpus_per_host)}
        devices = self.gpus_per_host or self.tpus_per_host or 1
        requests = {
            "cpu": str(self.cpus_per_host or _CPUS_PER_DEVICE * devices),
            "memory": f"{self.gib_per_host or _GIB_PER_DEVICE * devices}Gi",
        }
        manifests = self._render(
            "jobset.yaml.jinja",
            commands,
            limits=limits,
            requests=requests,
            environment=environment,
            node_selector=_as_dict("--node-selector", self.node_selector),
            volumes=_as_dict("--volume", self.volume),
        )
        advice = (
            "It needs JobSet 0.10 or later. If a JobSet of this name has ended, it is kept for its logs: "
            "remove it with `kubectl delete jobset NAME`, or give another --name."
        )
        arguments = ["kubectl", "create", *_flags({"namespace": self.namespace}), "--filename=-"]
        return [Submission(arguments, manifests, advice)]


def _as_dict(flag: str, pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    """Returns a repeated flag's pairs as a dict. Refuses a name that has two values."""
    values: dict[str, str] = {}
    for name, value in pairs:
        if values.setdefault(name, value) != value:
            raise BsfError(f"{flag} gives {name} two values, {values[name]} and {value}.")
    return values


def _flags(values: Mapping[str, Any]) -> list[str]:
    """Returns `--name=value` for each value that is set."""
    return [f"--{name}={value}" for name, value in values.items() if value]


def _as_yaml(value: Any) -> str:
    """Returns the value as YAML on one line, with every string quoted."""
    return yaml.safe_dump(value, default_style='"', default_flow_style=True, width=math.inf).strip()

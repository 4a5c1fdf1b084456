"""Turns a job into calls to Slurm, to a TPU VM or to Kubernetes. The templates are in `launch/`.

Each scheduler is a class whose fields are the options of `bsf launch`, where `--help` explains them.
"""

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
from bsf_jax.jobs.preflight import Devices

# Values of JAX_PLATFORMS. `bsf` refuses to go on without the first. JAX's callbacks need the CPU beside it.
_GPU_PLATFORMS = "cuda,cpu"
_TPU_PLATFORMS = "tpu,cpu"
_CPUS_PER_DEVICE = 4
_GIB_PER_DEVICE = 16


@dataclasses.dataclass(frozen=True)
class Job:
    """What to run. A sweep has a command for each of its tasks, and any other job has one."""

    name: str
    bsf: list[str]  # how a host starts `bsf`
    commands: list[list[str]]  # the arguments of `bsf`
    template: Path | None = None  # the user's own, in place of the shipped one

    def render(self, shipped: str, **values: Any) -> str:
        """Fills in the user's template, or else the one named `shipped`, with the job's fields and these values."""
        templates = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
        templates.filters |= {"shell": shlex.join, "yaml": _as_yaml}
        path = self.template or importlib.resources.files("bsf_jax.launch") / shipped
        source = path.read_text(encoding="utf-8")
        try:
            text = templates.from_string(source).render(vars(self) | values)
        except jinja2.TemplateError as error:
            raise BsfError(f"The template {self.template or shipped} is faulty: {error}") from None
        return text.rstrip("\n") + "\n"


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
class Slurm:
    """A Slurm cluster. Several commands become a job array."""

    nodes: int
    gpus_per_node: int
    processes_per_node: int
    cpus_per_process: int
    time: str
    warning_seconds: int
    restarts: int
    retries: int
    sbatch: Sequence[str]

    def check(self, folder: str, has_own_template: bool) -> None:
        """Refuses options that do not fit together."""
        if self.gpus_per_node and self.processes_per_node not in (1, self.gpus_per_node):
            raise BsfError("A node runs one process for all of its GPUs, or one for each: change --processes-per-node.")

    @property
    def devices(self) -> Devices | None:
        """The job's GPUs, unless none are asked for, or a flag for sbatch may ask for others."""
        if not self.gpus_per_node or any(re.match(r"--nodes|-N|--gpus|-G|--gres", flag) for flag in self.sbatch):
            return None
        processes = self.nodes * self.processes_per_node
        return Devices(self.nodes * self.gpus_per_node, node_size=self.gpus_per_node, hosts=processes)

    def submissions(self, job: Job) -> list[Submission]:
        """Returns the call to sbatch, with its script."""
        cpus = self.cpus_per_process or _CPUS_PER_DEVICE * self.gpus_per_node // self.processes_per_node
        flags = {
            "job-name": job.name,
            "nodes": self.nodes,
            "ntasks": self.nodes * self.processes_per_node,
            "ntasks-per-node": self.processes_per_node,
            "gpus-per-node": self.gpus_per_node,
            "cpus-per-task": cpus,
            "time": self.time,
            "signal": f"TERM@{self.warning_seconds}",
            "open-mode": "append",
            "array": f"0-{len(job.commands) - 1}" if len(job.commands) > 1 else "",
        }
        asks_for_gpus = self.gpus_per_node or re.search(r"(^| )(--gpus|-G|--gres[= ]\S*gpu)", " ".join(self.sbatch))
        script = job.render(
            "slurm.sh.jinja",
            cpus=cpus,
            processes_per_node=self.processes_per_node,
            platforms=_GPU_PLATFORMS if asks_for_gpus else "",
            restarts=self.restarts,
            retries=self.retries,
        )
        return [Submission(["sbatch", "--requeue", *_flags(flags), *self.sbatch], script)]


@dataclasses.dataclass(frozen=True)
class Tpu:
    """One or more TPU VMs. Several commands are dealt out to them, and each TPU runs its own in turn."""

    tpus: Sequence[str]
    zone: str
    project: str
    restarts: int
    gcloud: Sequence[str]

    def check(self, folder: str, has_own_template: bool) -> None:
        """Refuses an output folder that the workers would not share."""
        if not (folder.startswith("gs://") or Path(folder).is_absolute()):
            raise BsfError(
                f"{folder} would lie on each worker's own disk. Give a gs:// URL, or the full path of a mount."
            )

    @property
    def devices(self) -> None:
        """A TPU's name does not say how many chips it has."""

    def submissions(self, job: Job) -> list[Submission]:
        """Returns a call to gcloud for each TPU that has work."""
        submissions = []
        for index, name in enumerate(self.tpus[: len(job.commands)]):
            share = dataclasses.replace(job, commands=job.commands[index :: len(self.tpus)])
            script = share.render("tpu.sh.jinja", platforms=_TPU_PLATFORMS, restarts=self.restarts)
            flags = _flags({"zone": self.zone, "project": self.project, "worker": "all", "command": script})
            submissions.append(Submission(["gcloud", "compute", "tpus", "tpu-vm", "ssh", name, *flags, *self.gcloud]))
        return submissions


@dataclasses.dataclass(frozen=True)
class JobSet:
    """A Kubernetes cluster with the JobSet controller. Each command becomes a JobSet."""

    image: str
    hosts: int
    gpus_per_host: int
    tpus_per_host: int
    cpus_per_host: int
    gib_per_host: int
    node_selector: Sequence[tuple[str, str]]  # pairs of a label and its value
    volume: Sequence[tuple[str, str]]  # pairs of a claim and the path at which to mount it
    namespace: str
    service_account: str
    secret: str
    restarts: int

    def check(self, folder: str, has_own_template: bool) -> None:
        """Refuses options that do not fit together, and an output folder that would end with the pod."""
        if self.gpus_per_host and self.tpus_per_host:
            raise BsfError("Give --gpus-per-host or --tpus-per-host, and not both.")
        is_mounted = any(Path(folder).is_relative_to(path) for _, path in self.volume)
        if not (folder.startswith("gs://") or is_mounted or has_own_template):
            raise BsfError(f"{folder} would be lost with its pod. Give a gs:// URL, or a path inside a --volume.")

    @property
    def devices(self) -> Devices | None:
        """The job's GPUs or TPU chips, unless none are asked for."""
        count = self.hosts * (self.gpus_per_host or self.tpus_per_host)
        return Devices(count, node_size=self.gpus_per_host, hosts=self.hosts) if count else None

    def submissions(self, job: Job) -> list[Submission]:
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
        manifests = job.render(
            "jobset.yaml.jinja",
            limits=limits,
            requests=requests,
            environment=environment,
            node_selector=_as_dict("--node-selector", self.node_selector),
            volumes=_as_dict("--volume", self.volume),
            image=self.image,
            hosts=self.hosts,
            service_account=self.service_account,
            secret=self.secret,
            restarts=self.restarts,
        )
        advice = (
            "It needs JobSet 0.10 or later. If a JobSet of this name has ended, it is kept for its logs: "
            "remove it with `kubectl delete jobset NAME`, or give another --name."
        )
        arguments = ["kubectl", "create", *_flags({"namespace": self.namespace}), "--filename=-"]
        return [Submission(arguments, manifests, advice)]


SCHEDULERS: dict[str, type[Slurm | Tpu | JobSet]] = {"slurm": Slurm, "tpu": Tpu, "jobset": JobSet}


def job_name(folder: str) -> str:
    """Returns a name for the job that writes to a folder. It is fit for DNS, and differs for folders that end alike."""
    last_part = folder.rstrip("/").rpartition("/")[2]
    words = re.sub("[^a-z0-9]+", "-", last_part.lower())[:20].strip("-")
    digest = f"{zlib.crc32(ascii(folder).encode()):08x}"[:6]
    return f"bsf-{words}-{digest}" if words else f"bsf-{digest}"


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

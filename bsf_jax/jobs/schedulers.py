"""What to hand to Slurm, a TPU VM or Kubernetes. Several commands make an array."""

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

# The first is the default, and `bsf` refuses to go on without it. JAX's callbacks need the CPU beside it.
_GPU_PLATFORMS = "cuda,cpu"
_TPU_PLATFORMS = "tpu,cpu"
_CPUS_PER_DEVICE = 4
_GIB_PER_DEVICE = 16


@dataclasses.dataclass(frozen=True)
class Job:
    name: str
    bsf: list[str]  # how a host starts `bsf`
    commands: list[list[str]]  # its arguments, for each task
    template: Path | None = None  # in place of the shipped one

    def render(self, shipped: str, **values: Any) -> str:
        templates = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
        templates.filters |= {"shell": shlex.join, "yaml": _as_yaml}
        source = (self.template or importlib.resources.files("bsf_jax.launch") / shipped).read_text(encoding="utf-8")
        try:
            return templates.from_string(source).render(vars(self) | values).rstrip("\n") + "\n"
        except jinja2.TemplateError as error:
            raise BsfError(f"The template {self.template or shipped} is faulty: {error}") from None


@dataclasses.dataclass(frozen=True)
class Submission:
    arguments: list[str]
    standard_input: str = ""

    def __str__(self) -> str:
        """As a shell would run it."""
        end = "END"
        while end in self.standard_input.splitlines():
            end += "_"
        return shlex.join(self.arguments) + (f" <<'{end}'\n{self.standard_input}{end}" if self.standard_input else "")

    def submit(self) -> str:
        program = self.arguments[0]
        if not shutil.which(program):
            raise BsfError(f"{program} is not installed here. --dry-run prints what it would be given.")
        done = subprocess.run(self.arguments, input=self.standard_input or None, stdout=subprocess.PIPE, text=True)
        if done.returncode:
            raise BsfError(f"{program} refused the job, with exit code {done.returncode}.")
        return done.stdout.strip()


def job_name(folder: str) -> str:
    """Fit for DNS and for a file, and different for folders that end alike."""
    words = re.sub("[^a-z0-9]+", "-", folder.rstrip("/").rpartition("/")[2].lower())[:20].strip("-")
    return "-".join(filter(None, ["bsf", words, f"{zlib.crc32(ascii(folder).encode()):08x}"[:6]]))


def slurm(
    job: Job,
    *,
    nodes: int,
    gpus_per_node: int,
    processes_per_node: int,
    cpus_per_process: int,
    time: str,
    warning_seconds: int,
    restarts: int,
    retries: int,
    sbatch: Sequence[str],
) -> list[Submission]:
    """Returns the call to sbatch, with its script."""
    if gpus_per_node and processes_per_node not in (1, gpus_per_node):
        raise BsfError("A node runs one process for all of its GPUs, or one for each: change --processes-per-node.")
    cpus = cpus_per_process or _CPUS_PER_DEVICE * gpus_per_node // processes_per_node
    flags = {
        "job-name": job.name,
        "nodes": nodes,
        "ntasks": nodes * processes_per_node,
        "ntasks-per-node": processes_per_node,
        "gpus-per-node": gpus_per_node,
        "cpus-per-task": cpus,
        "time": time,
        "signal": f"TERM@{warning_seconds}",
        "open-mode": "append",
        "array": f"0-{len(job.commands) - 1}" if len(job.commands) > 1 else "",
    }
    asks_for_gpus = gpus_per_node or re.search(r"(^| )(--gpus|-G|--gres[= ]\S*gpu)", " ".join(sbatch))
    script = job.render(
        "slurm.sh.jinja",
        cpus=cpus,
        processes_per_node=processes_per_node,
        platforms=_GPU_PLATFORMS if asks_for_gpus else "",
        restarts=restarts,
        retries=retries,
    )
    return [Submission(["sbatch", "--requeue", *_flags(flags), *sbatch], script)]


def tpu(
    job: Job, *, tpus: Sequence[str], zone: str, project: str, restarts: int, gcloud: Sequence[str]
) -> list[Submission]:
    """The tasks are dealt out to the TPUs, and each takes its own in turn."""
    submissions = []
    for index, name in enumerate(tpus[: len(job.commands)]):
        share = dataclasses.replace(job, commands=job.commands[index :: len(tpus)])
        script = share.render("tpu.sh.jinja", platforms=_TPU_PLATFORMS, restarts=restarts)
        flags = _flags({"zone": zone, "project": project, "worker": "all", "command": script})
        submissions.append(Submission(["gcloud", "compute", "tpus", "tpu-vm", "ssh", name, *flags, *gcloud]))
    return submissions


def jobset(
    job: Job,
    *,
    gpus_per_host: int,
    tpus_per_host: int,
    cpus_per_host: int,
    gib_per_host: int,
    node_selector: Sequence[tuple[str, str]],
    volume: Sequence[tuple[str, str]],
    namespace: str,
    image: str,
    hosts: int,
    service_account: str,
    secret: str,
    restarts: int,
) -> list[Submission]:
    """Returns the call to kubectl, with a JobSet for each task."""
    if gpus_per_host and tpus_per_host:
        raise BsfError("Give --gpus-per-host or --tpus-per-host, and not both.")
    devices = max(1, gpus_per_host + tpus_per_host)
    environment = {}
    if gpus_per_host:
        # GKE mounts the driver there, and does not put it on the path.
        environment = {"JAX_PLATFORMS": _GPU_PLATFORMS, "LD_LIBRARY_PATH": "/usr/local/nvidia/lib64"}
    elif tpus_per_host:
        environment = {"JAX_PLATFORMS": _TPU_PLATFORMS}
    requests = {
        "cpu": str(cpus_per_host or _CPUS_PER_DEVICE * devices),
        "memory": f"{gib_per_host or _GIB_PER_DEVICE * devices}Gi",
    }
    limits = {"nvidia.com/gpu": gpus_per_host, "google.com/tpu": tpus_per_host}
    manifests = job.render(
        "jobset.yaml.jinja",
        limits={resource: str(count) for resource, count in limits.items() if count},
        requests=requests,
        environment=environment,
        node_selector=_each_once("--node-selector", node_selector),
        volumes=_each_once("--volume", volume),
        image=image,
        hosts=hosts,
        service_account=service_account,
        secret=secret,
        restarts=restarts,
    )
    return [Submission(["kubectl", "create", *_flags({"namespace": namespace}), "--filename=-"], manifests)]


def _each_once(flag: str, pairs: Sequence[tuple[str, str]]) -> dict[str, str]:
    values: dict[str, str] = {}
    for name, value in pairs:
        if values.setdefault(name, value) != value:
            raise BsfError(f"{flag} gives {name} two values, {values[name]} and {value}.")
    return values


def _flags(values: Mapping[str, Any]) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items() if value]


def _as_yaml(value: Any) -> str:
    """On one line, with every string quoted."""
    return yaml.safe_dump(value, default_style='"', default_flow_style=True, width=math.inf).strip()

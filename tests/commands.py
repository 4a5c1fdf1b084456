"""The `bsf` command, as real processes."""

import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

from bsf_jax.config import load_config
from tests.helpers import small_settings

BSF = str(Path(sys.executable).parent / "bsf")
DEFAULT_RECIPE = {"config": ""}
ANY_MESH = {"mesh__data": 0, "mesh__model": 0}


def train_flags(data, workdir, config="base", **overrides):
    """The flags for `small_config`. With an empty `config`, the command takes its default."""
    flags = [f"--config.{key}={value}" for key, value in small_settings(data, **overrides).items()]
    return [f"--workdir={workdir}", *([f"--config={config}"] if config else []), *flags]


def small_recommended(data, **overrides):
    """The config of a command with the same `train_flags` and `DEFAULT_RECIPE`."""
    return load_config("recommended", small_settings(data, **overrides))


def bsf(*arguments, code=0, **options):
    done = subprocess.run([BSF, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def start(*arguments, **options):
    return psutil.Popen(
        [BSF, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
    )


def on(processes, *flags):
    """The start of a command that launches on this machine."""
    return "launch", "local", f"--processes={processes}", *flags, "--"


def wait_until(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(pause)
    return value


def logged(workdir):
    path = workdir / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def saved_steps(workdir):
    steps = [path.name for path in workdir.glob("checkpoints/*") if (path / "commit_success.txt").exists()]
    return sorted(int(step) for step in steps if step.isdigit())


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

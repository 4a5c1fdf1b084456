"""Parses the command line, and turns errors that the user can mend into one message."""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import logging
import os
import signal
import socket
import sys
import traceback
import types
from collections.abc import Sequence
from typing import Any, NoReturn

from bsf_jax import left_out
from bsf_jax.cli import (
    cancel,
    cluster,
    describe,
    encode,
    evaluate,
    exchange,
    harvest,
    launch,
    manifolds,
    plan,
    probe,
    report,
    status,
    steer,
    sweep,
    train,
)
from bsf_jax.cli.arguments import overrides_in
from bsf_jax.config import load_config
from bsf_jax.errors import CRASHED, BsfError, Stopped, cause_of, exit_code_of
from bsf_jax.jobs.local import end_with_launcher

_COMMANDS: tuple[types.ModuleType, ...] = (
    harvest,
    train,
    sweep,
    launch,
    status,
    cancel,
    plan,
    exchange,
    evaluate,
    encode,
)
_COMMANDS += (manifolds, describe, cluster, steer, probe, report)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `bsf`, and returns its exit code."""
    parser = argparse.ArgumentParser(prog="bsf", description="Train and study Block-Sparse Featurizers.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("bsf-jax"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        for command in module.add_parsers(commands):
            command.add_argument("--json", action="store_true", help="print the result as JSON")
            command.set_defaults(module=module, prog=command.prog, parser=parser)
    arguments, extras = parser.parse_known_args(argv)
    _prepare_process()
    if _may_run_pytorch(arguments, extras):
        # By the time that is known, JAX has started, and would hold three quarters of each GPU.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if _is_host(arguments):
        _run_as_host(arguments, extras)
    exit_code, message = _run(arguments, extras)
    if message:
        print(message, file=sys.stderr)
    return exit_code


def _run(arguments: argparse.Namespace, extras: list[str]) -> tuple[int, str]:
    """Prints the command's result. Returns the exit code, and what to say if the command ended early."""
    try:
        with left_out.collecting() as omissions:
            _prepare_devices(arguments)
            result = arguments.module.run(arguments, extras)
    except Stopped as stop:
        return stop.exit_code, str(stop)
    except Exception as error:
        if exit_code_of(error) == CRASHED:
            raise
        return exit_code_of(error), f"{arguments.prog}: error: {cause_of(error)}"
    exit_code = result.pop("exit_code", 0)
    if result:
        result["left_out"] = [vars(omission) for omission in omissions]
        try:
            print(json.dumps(result) if arguments.json else arguments.module.format_result(result), flush=True)
        except BrokenPipeError:  # as after `| head`. Python would otherwise try again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return exit_code, ""


def _may_run_pytorch(arguments: argparse.Namespace, extras: list[str]) -> bool:
    """Whether the command may run a model that the JAX back end lacks."""
    if not (_is_long_job(arguments) and importlib.util.find_spec("torch")):
        return False
    if arguments.module is train:
        with contextlib.suppress(BsfError):  # the command itself reports it
            data = load_config(arguments.config, overrides_in(extras)).data
            return not data.path and data.backend != "jax"
    return getattr(arguments, "backend", "auto") != "jax"


def _is_long_job(arguments: argparse.Namespace) -> bool:
    return arguments.module in (harvest, train, encode) or bool(getattr(arguments, "task", None))


def _is_host(arguments: argparse.Namespace) -> bool:
    """Whether a launcher started this process as one of a job's."""
    return _is_long_job(arguments) and ("BSF_COORDINATOR" in os.environ or "BSF_DETECT_CLUSTER" in os.environ)


def _prepare_devices(arguments: argparse.Namespace) -> None:
    """Chooses the devices, before the command starts JAX."""
    is_long_job = _is_long_job(arguments)
    only_starts_jobs = arguments.module in (launch, sweep) and not is_long_job  # which would inherit these settings
    if arguments.module is exchange:
        os.environ["JAX_PLATFORMS"] = "cpu"  # the run that is exported may still hold the accelerators
    elif not (_is_host(arguments) or only_starts_jobs) and (is_long_job or importlib.util.find_spec("libtpu")):
        from bsf_jax import accelerators

        accelerators.keep_to_this_tpu_worker()
        if is_long_job:
            accelerators.start()


def _run_as_host(arguments: argparse.Namespace, extras: list[str]) -> NoReturn:
    import jax

    from bsf_jax import hosts

    try:
        hosts.join()
        hosts.leave(*_run(arguments, extras))
    except jax.errors.JaxRuntimeError as error:  # as when another host has gone
        hosts.leave(CRASHED, f"{arguments.prog}: {socket.gethostname()} failed: {cause_of(error)}")
    except Exception as error:
        if exit_code_of(error) == CRASHED:
            hosts.leave(CRASHED, traceback.format_exc())
        hosts.leave(exit_code_of(error), f"{arguments.prog}: error: {cause_of(error)}")


def _ignore_abandoned_reads(unraisable: Any) -> None:
    """When one of Orbax's reads fails, it abandons the others, and each would print a traceback."""
    code = getattr(unraisable.object, "cr_code", None)
    is_orbaxs = code is not None and "orbax" in code.co_filename
    if not is_orbaxs and str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _prepare_process() -> None:
    # Files are safe against a kill at any moment, so Ctrl-C need not wait for threads that are reading ahead.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # tokens may be in any script
    end_with_launcher()
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that PyTorch is missing
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{cache}/bsf_jax/compiled")
    os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**30))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    for library in ("absl", "gcsfs"):  # Orbax and gcsfs log a traceback for errors that they also raise
        logging.getLogger(library).disabled = True
    sys.unraisablehook = _ignore_abandoned_reads
    logger = logging.getLogger("bsf_jax")
    logger.handlers = [logging.StreamHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)

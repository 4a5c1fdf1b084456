"""Parses the command line, and turns errors that the user can mend into one message."""

import argparse
import importlib.metadata
import json
import logging
import os
import signal
import sys
import traceback
import types
from collections.abc import Sequence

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
from bsf_jax.errors import BAD_INPUT, BsfError, Stopped, cause_of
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
    parser = argparse.ArgumentParser(prog="bsf", description="Train and study Block-Sparse Featurizers.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("bsf-jax"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        for command in module.add_parsers(commands):
            command.add_argument("--json", action="store_true", help="print the result as JSON")
            command.set_defaults(module=module, prog=command.prog, parser=parser)
    arguments, extras = parser.parse_known_args(argv)
    _prepare_process()
    does_the_work = arguments.module in (harvest, train, encode) or getattr(arguments, "task", None)
    if does_the_work and {"BSF_COORDINATOR", "BSF_DETECT_CLUSTER"} & os.environ.keys():
        _run_as_host(arguments, extras)
    exit_code, message = _run(arguments, extras)
    if message:
        print(message, file=sys.stderr)
    return exit_code


def _run(arguments: argparse.Namespace, extras: list[str]) -> tuple[int, str]:
    """Prints the command's result. Returns the exit code, and what to say if the command ended early."""
    try:
        with left_out.collecting() as omissions:
            result = arguments.module.run(arguments, extras)
    except (BsfError, OSError, MemoryError) as error:
        return BAD_INPUT, f"{arguments.prog}: error: {cause_of(error)}"
    except Stopped as stop:
        return stop.exit_code, str(stop)
    exit_code = result.pop("exit_code", 0)
    if result:
        result["left_out"] = [vars(omission) for omission in omissions]
        try:
            print(json.dumps(result) if arguments.json else arguments.module.describe(result), flush=True)
        except BrokenPipeError:  # as after `| head`. Python would otherwise try again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return exit_code, ""


def _run_as_host(arguments: argparse.Namespace, extras: list[str]) -> None:
    import jax

    from bsf_jax import hosts

    try:
        hosts.join()
    except BsfError as error:
        arguments.parser.exit(BAD_INPUT, f"{arguments.prog}: error: {error}\n")
    try:
        hosts.leave(*_run(arguments, extras))
    except jax.errors.JaxRuntimeError as error:  # as when another host has gone
        hosts.leave(1, f"{arguments.prog}: host {jax.process_index()} failed: {cause_of(error)}")
    except Exception:
        hosts.leave(1, traceback.format_exc())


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
    logger = logging.getLogger("bsf_jax")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)

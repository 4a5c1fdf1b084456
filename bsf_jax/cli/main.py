"""The `bsf` program: it parses the command line, runs the command, and prints its result or one error message.

Each command is a module with three functions. `add_parsers` declares its options, `run` returns its result as a dict,
and `format_result` turns that dict into text. The modules import heavy libraries only in `run`, so `--help` is fast.
Every command takes `--json`. One that has `--config` finds its `--config.a.b=VALUE` flags in `arguments.overrides`.
"""

import argparse
import atexit
import contextlib
import gc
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
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from bsf_jax import left_out
from bsf_jax.cli import (
    cancel,
    cluster,
    compare,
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
from bsf_jax.cli.allocator import keep_freed_memory
from bsf_jax.cli.arguments import overrides_in
from bsf_jax.config import load_config
from bsf_jax.errors import BAD_INPUT, CRASHED, BsfError, Stopped, cause_of, exit_code_of
from bsf_jax.jobs.local import end_with_launcher

_DESCRIPTION = """\
Train and study Block-Sparse Featurizers (BSFs). A BSF is a dictionary that writes each of a
language model's activations as a sum of a few blocks, and each block is a small subspace."""
_CLOSING = """\
The usual order is train, encode, report. `bsf COMMAND --help` lists a command's options."""
# The sections of `bsf --help`, in the order of a user's work.
_SECTIONS: dict[str, tuple[types.ModuleType, ...]] = {
    "Train a dictionary": (plan, harvest, train, sweep),
    "Run long jobs": (launch, status, cancel),
    "Measure it, and look inside": (evaluate, compare, encode, report, describe),
    "Do research with it": (manifolds, cluster, probe, steer),
    "Share it, or bring one from another tool": (exchange,),
}


class _CommandParser(argparse.ArgumentParser):
    """The parser of one command, or of one of its own commands such as `bsf launch local`."""

    def __init__(self, **options: Any):
        super().__init__(**options)
        self.add_argument("--json", action="store_true", default=argparse.SUPPRESS, help="print the result as JSON")
        self.set_defaults(prog=self.prog)


class _Commands:
    """Collects the commands' parsers, as argparse's subparsers do, and keeps a line of `bsf --help` for each."""

    def __init__(self, parser: argparse.ArgumentParser):
        self._subparsers = parser.add_subparsers(
            required=True, prog="bsf", metavar="COMMAND", help=argparse.SUPPRESS, parser_class=_CommandParser
        )
        self.module: types.ModuleType | None = None  # whose commands are being added
        self.help_lines: list[str] = []

    def add_parser(self, name: str, help: str, **options: Any) -> argparse.ArgumentParser:
        """Adds a command, and returns its parser."""
        self.help_lines.append(f"  {name:<11}{help}")
        options.setdefault("description", f"{help[0].upper()}{help[1:]}.")
        parser = self._subparsers.add_parser(name, **options)
        parser.set_defaults(module=self.module)
        return parser


def make_parser() -> argparse.ArgumentParser:
    """Returns the parser of `bsf` and all its commands."""
    parser = argparse.ArgumentParser(
        prog="bsf",
        usage="bsf COMMAND [options]",
        description=_DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("bsf-jax"))
    parser.set_defaults(json=False, parser=parser)
    commands = _Commands(parser)
    for title, modules in _SECTIONS.items():
        commands.help_lines.append(f"{title}:")
        for module in modules:
            commands.module = module
            module.add_parsers(commands)
        commands.help_lines.append("")
    parser.epilog = "\n".join([*commands.help_lines, _CLOSING])
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `bsf`, and returns its exit code."""
    arguments, extras = make_parser().parse_known_args(argv)
    if not importlib.util.find_spec("fcntl"):  # the module for file locks, which Windows lacks
        print(f"{arguments.prog}: error: bsf runs on Linux. On Windows, run it inside WSL 2.", file=sys.stderr)
        return BAD_INPUT
    _prepare_process()
    if _is_long_job(arguments):
        keep_freed_memory()
    if _may_run_pytorch(arguments, extras):
        # JAX starts before we know whether PyTorch is needed, and would take three quarters of each GPU.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if _is_host(arguments):
        _run_as_host(arguments, extras)
    exit_code, message = _run(arguments, extras)
    if message:
        print(message, file=sys.stderr)
    return exit_code


def _run(arguments: argparse.Namespace, extras: list[str]) -> tuple[int, str]:
    """Runs the command and prints its result. Returns the exit code, and a message if the command ended early."""
    from tqdm.contrib.logging import logging_redirect_tqdm

    try:
        # A message goes above a progress bar, and not onto the end of it.
        with left_out.collecting() as omissions, logging_redirect_tqdm([logging.getLogger("bsf_jax")]):
            arguments.overrides = overrides_in(extras, takes_config="config" in arguments)
            _prepare_devices(arguments)
            result = arguments.module.run(arguments)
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
    """Returns whether the command may run a language model in PyTorch, because the JAX back end lacks it."""
    if not (_is_long_job(arguments) and importlib.util.find_spec("torch")):
        return False
    if arguments.module is train:
        with contextlib.suppress(BsfError):  # the command itself reports it
            data = load_config(arguments.config, overrides_in(extras)).data
            return not data.path and data.backend != "jax"
    return getattr(arguments, "backend", "auto") != "jax"


def _is_long_job(arguments: argparse.Namespace) -> bool:
    """Returns whether the command harvests, trains or encodes in this process."""
    return arguments.module in (harvest, train, encode) or bool(getattr(arguments, "task", None))


def _is_host(arguments: argparse.Namespace) -> bool:
    """Returns whether a launcher started this process as one of a job's hosts."""
    return _is_long_job(arguments) and ("BSF_COORDINATOR" in os.environ or "BSF_DETECT_CLUSTER" in os.environ)


def _prepare_devices(arguments: argparse.Namespace) -> None:
    """Chooses the devices, before the command starts JAX."""
    if arguments.module is exchange:
        os.environ["JAX_PLATFORMS"] = "cpu"  # the run that is exported may still hold the accelerators
        return
    is_long_job = _is_long_job(arguments)
    only_starts_jobs = arguments.module in (launch, sweep) and not is_long_job
    if _is_host(arguments) or only_starts_jobs:  # a host has its devices already, and new jobs would inherit a choice
        return
    if importlib.util.find_spec("libtpu"):
        from bsf_jax.devices.accelerators import keep_to_this_tpu_worker

        keep_to_this_tpu_worker()
    if is_long_job:
        from bsf_jax.devices.accelerators import start

        start()


def _run_as_host(arguments: argparse.Namespace, extras: list[str]) -> NoReturn:
    """Joins the job's other hosts, runs the command, and ends the process together with theirs."""
    import jax

    from bsf_jax.devices import hosts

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
    """Hides the tracebacks of the reads that Orbax abandons after one of them has failed."""
    code = getattr(unraisable.object, "cr_code", None)
    is_from_orbax = code is not None and "orbax" in code.co_filename
    if not is_from_orbax and str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)


def _spare_full_collections() -> None:
    """Keeps the garbage collector from searching the libraries' objects again and again, as they load and at exit.

    Young objects are collected as usual, so an array in a short-lived cycle is freed as soon as before.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1000)
    atexit.register(gc.freeze)


def _prepare_process() -> None:
    """Sets up signals, logging, the garbage collector and the compilation cache."""
    _spare_full_collections()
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
    # Where the cache cannot be used, JAX compiles anew, and would say so for every program.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache entry")
    for library in ("absl", "gcsfs"):  # Orbax and gcsfs log a traceback for errors that they also raise
        logging.getLogger(library).disabled = True
    sys.unraisablehook = _ignore_abandoned_reads
    logger = logging.getLogger("bsf_jax")
    logger.handlers = [logging.StreamHandler()]
    logger.propagate = False
    logger.setLevel(logging.INFO)

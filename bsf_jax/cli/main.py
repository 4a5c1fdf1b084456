"""Parses the command line, and turns errors that the user can mend into one message."""

import argparse
import importlib.metadata
import json
import logging
import os
import signal
import sys
from collections.abc import Sequence

from bsf_jax.cli import harvest, train
from bsf_jax.errors import BsfError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="bsf", description="Train and study Block-Sparse Featurizers.")
    parser.add_argument("--version", action="version", version=importlib.metadata.version("bsf-jax"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (harvest, train):
        command = module.add_parser(commands)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.set_defaults(module=module, parser=command)
    arguments, extras = parser.parse_known_args(argv)
    _prepare_process()
    try:
        result = arguments.module.run(arguments, extras)
    except (BsfError, OSError, MemoryError) as error:
        print(f"{arguments.parser.prog}: error: {error}", file=sys.stderr)
        return 1
    print(json.dumps(result) if arguments.json else arguments.module.describe(result))
    return 0


def _prepare_process() -> None:
    # Files are safe against a kill at any moment, so Ctrl-C need not wait for threads that are reading ahead.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]  # tokens may be in any script
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # that PyTorch is missing
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{cache}/bsf_jax/compiled")
    os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**30))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    logger = logging.getLogger("bsf_jax")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)

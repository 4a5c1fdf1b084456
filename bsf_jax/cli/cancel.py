"""`bsf cancel`."""

import argparse
from typing import Any

from bsf_jax.cli import status
from bsf_jax.formats.paths import to_path

format_result = status.format_result


def add_parsers(commands: Any) -> None:
    """Adds the command and its options."""
    parser = commands.add_parser("cancel", help="stop a run, harvest or sweep, after it has saved its work")
    parser.add_argument("folder", help="the folder that the job writes to")
    parser.add_argument("--no-wait", action="store_true", help="return at once, without waiting for the job to stop")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Cancels the jobs in the folder, and returns their statuses."""
    from bsf_jax.jobs.overview import cancel

    return status.as_result(cancel(to_path(arguments.folder), wait=not arguments.no_wait))

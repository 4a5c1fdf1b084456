"""`bsf cancel`."""

import argparse
import logging
import time
from typing import Any

from bsf_jax.cli import status
from bsf_jax.cli.arguments import refuse
from bsf_jax.errors import BsfError

_log = logging.getLogger(__name__)
format_result = status.format_result


def add_parsers(commands: Any) -> list[argparse.ArgumentParser]:
    parser = commands.add_parser("cancel", help="stop a run, harvest or sweep, once it has saved its work")
    parser.add_argument("folder", help="its workdir or store")
    parser.add_argument("--no-wait", action="store_true", help="return as soon as the request is made")
    return [parser]


def run(arguments: argparse.Namespace, extras: list[str]) -> dict[str, Any]:
    refuse(extras)

    from bsf_jax.formats import files
    from bsf_jax.formats.paths import to_path
    from bsf_jax.jobs.status import CANCEL, request_cancel
    from bsf_jax.jobs.survey import survey
    from bsf_jax.jobs.sweep import MANIFEST

    folder = to_path(arguments.folder)
    found = survey(folder)
    if (folder / MANIFEST).exists():
        files.write_json(folder / CANCEL, {})  # for its runs that have not begun
    elif folder not in found:
        raise BsfError(f"{folder} holds {len(found)} runs, and is not a sweep. Name the one to cancel.")
    elif not found[folder].is_alive:
        raise BsfError(
            f"{folder} is {found[folder].state}, not running. If a scheduler will start it, cancel it there."
        )
    asked = set()
    while alive := {run: each for run, each in survey(folder).items() if each.is_alive}:
        for run, each in alive.items():
            if each.job not in asked:
                asked.add(each.job)
                request_cancel(run, each)
                _log.info(f"Asked {run} to save and stop.")
        if arguments.no_wait:
            break
        time.sleep(1)
    return status.run(argparse.Namespace(folders=[arguments.folder], watch=False), [])

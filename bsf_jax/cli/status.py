"""`bsf status`."""

import argparse
import datetime
import json
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bsf_jax.formats.paths import to_path
from bsf_jax.report.columns import table

_REFRESH_SECONDS = 3
_CLEAR_SCREEN = "\033[H\033[J"
_SHOWN = ("state", "step", "steps", "tokens_per_second", "fvu", "seconds_left", "cause", "host")
_COLUMNS = ("Run", "State", "Step", "Tokens/s", "FVU", "Time left", "Cause of failure")
_LEGEND = """\
Step: training steps done, out of all. A harvest counts groups of files.
FVU: the fraction of variance unexplained (0 is perfect), on training tokens, or on held-out tokens once finished."""
_SILENT = "silent: the job is on another machine, and gave no sign of life in the last few seconds."


def add_parsers(commands: Any) -> None:
    """Adds the command and its options."""
    parser = commands.add_parser("status", help="show the progress of runs, harvests and sweeps")
    parser.add_argument(
        "folders", nargs="*", default=["runs"], help="a run, harvest or sweep, or a folder of them (default: runs)"
    )
    parser.add_argument("--watch", action="store_true", help="refresh the table until every job has ended")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the status of every run in the folders. With --watch, it first prints them until all have ended."""
    from bsf_jax.jobs.overview import statuses_in

    while True:
        statuses: dict[Path, Any] = {}
        for folder in arguments.folders:
            statuses |= statuses_in(to_path(folder))
        result = as_result(statuses)
        if arguments.watch and sys.stdout.isatty() and not arguments.json:
            print(_CLEAR_SCREEN, end="")
        if not arguments.watch or all(status.has_ended for status in statuses.values()):
            return result
        print(json.dumps(result) if arguments.json else format_result(result) + "\n", flush=True)
        time.sleep(_REFRESH_SECONDS)


def as_result(statuses: Mapping[Path, Any]) -> dict[str, Any]:
    """Returns the `Status` of each run in the form that --json prints."""
    runs = [{"run": str(run)} | {name: getattr(status, name) for name in _SHOWN} for run, status in statuses.items()]
    return {"runs": runs}


def format_result(result: dict[str, Any]) -> str:
    """Returns a table with a row for each run, and its legend."""
    lines = [table(_COLUMNS, [_row(run) for run in result["runs"]]), "", _LEGEND]
    if any(run["state"] == "silent" for run in result["runs"]):
        lines.append(_SILENT)
    return "\n".join(lines)


def _row(run: dict[str, Any]) -> tuple[str, ...]:
    step = f"{run['step']:,}/{run['steps']:,}" if run["steps"] else ""
    time_left = "" if run["seconds_left"] is None else str(datetime.timedelta(seconds=round(run["seconds_left"])))
    speed = "" if run["tokens_per_second"] is None else f"{run['tokens_per_second']:,.0f}"
    fvu = "" if run["fvu"] is None else f"{run['fvu']:.4f}"
    return run["run"], run["state"], step, speed, fvu, time_left, run["cause"]

"""`bsf status`."""

import argparse
import datetime
import json
import sys
import time
from typing import Any

from bsf_jax.cli.arguments import cell, refuse, table

_REFRESH_SECONDS = 3
_CLEAR_SCREEN = "\033[H\033[J"
_SHOWN = ("state", "step", "steps", "tokens_per_second", "fvu", "seconds_left", "cause", "host")


def add_parsers(commands: Any) -> list[argparse.ArgumentParser]:
    parser = commands.add_parser("status", help="show how runs, harvests and sweeps stand")
    parser.add_argument("folders", nargs="*", default=["runs"], help="a run, harvest or sweep, or a folder of them")
    parser.add_argument("--watch", action="store_true", help="keep showing it while any is running or pending")
    return [parser]


def run(arguments: argparse.Namespace, extras: list[str]) -> dict[str, Any]:
    refuse(extras)

    from bsf_jax.formats.paths import to_path
    from bsf_jax.jobs.survey import survey

    clear = _CLEAR_SCREEN if arguments.watch and sys.stdout.isatty() and not arguments.json else ""
    while True:
        found = {run: status for folder in arguments.folders for run, status in survey(to_path(folder)).items()}
        runs = [{"run": str(run), **{name: getattr(status, name) for name in _SHOWN}} for run, status in found.items()]
        print(clear, end="")
        if not (arguments.watch and any(status.is_alive or status.state == "pending" for status in found.values())):
            return {"runs": runs}
        print(json.dumps({"runs": runs}) if arguments.json else format_result({"runs": runs}) + "\n", flush=True)
        time.sleep(_REFRESH_SECONDS)


def format_result(result: dict[str, Any]) -> str:
    rows = [
        (
            run["run"],
            run["state"],
            f"{run['step']:,}/{run['steps']:,}" if run["steps"] else "",
            cell(run["tokens_per_second"], ",.0f"),
            cell(run["fvu"], ".4f"),
            "" if run["seconds_left"] is None else str(datetime.timedelta(seconds=round(run["seconds_left"]))),
            run["cause"],
        )
        for run in result["runs"]
    ]
    return table(("Run", "State", "Step", "Tokens/s", "FVU", "Time left", "Cause"), rows)

"""`bsf sweep`."""

import argparse
import contextlib
import logging
from pathlib import Path
from typing import Any

from bsf_jax.cli.arguments import add_config, cell, count_from, overrides_in, pair, refuse, table
from bsf_jax.errors import BAD_INPUT, CANCELLED, STOPPED, Cancelled, Stopped, exit_code_of
from bsf_jax.jobs.local import run_locally

_log = logging.getLogger(__name__)
_RESTARTS = 3  # of each task, after a passing fault or a crash


def add_parsers(commands: Any) -> list[argparse.ArgumentParser]:
    parser = commands.add_parser(
        "sweep",
        help="train a grid or list of configs, and compare them",
        description="Train a grid or list of configs. The same command skips finished runs, and resumes the rest. "
        "`bsf launch ... -- sweep ...` runs them as an array.",
        allow_abbrev=False,
    )
    add_config(parser)
    parser.add_argument("--workdir", required=True, help="the folder for the runs, the table and the plot")
    parser.add_argument(
        "--over", type=pair, action="append", default=[], metavar="FIELD=A,B", help="sweep this field too; repeatable"
    )
    parser.add_argument(
        "--together", type=count_from(1), default=8, help="the most runs that share one stream (default: 8)"
    )
    parser.add_argument("--dry-run", action="store_true", help="list the runs that are left, a line for each task")
    parser.add_argument("--task", nargs="+", metavar="RUN", help="train only these runs, together, as a task does")
    return [parser]


def run(arguments: argparse.Namespace, extras: list[str]) -> dict[str, Any]:
    if arguments.task:
        refuse(extras)
        return {"exit_code": _train(arguments.workdir, arguments.task)}
    groups = prepare(arguments, extras)
    if arguments.dry_run:
        return {"tasks": groups}
    code = run_locally([task_command(arguments, group) for group in groups], processes=1, restarts=_RESTARTS)
    return report(arguments.workdir, code)


def prepare(arguments: argparse.Namespace, extras: list[str]) -> list[list[str]]:
    """Checks every run, and writes their configs. Returns the runs of each task."""
    from bsf_jax.formats.paths import to_path
    from bsf_jax.jobs import sweep

    over: dict[str, list[str]] = {}
    for key, values in arguments.over:  # a field that is given twice takes both lists
        over.setdefault(key, []).extend(value.strip() for value in values.split(",") if value.strip())
    members = sweep.expand(arguments.config, overrides_in(extras), over)
    folder = to_path(arguments.workdir)
    groups = sweep.unfinished_groups(folder, members, arguments.together)
    if not arguments.dry_run:
        sweep.write_sweep(folder, members)
    _log.info(f"Runs: {len(members)}. Left to train: {sum(map(len, groups))}. Tasks: {len(groups)}.")
    return groups


def task_command(arguments: argparse.Namespace, group: list[str]) -> list[str]:
    return ["sweep", f"--workdir={arguments.workdir}", "--task", *group]


def report(workdir: str, exit_code: int = 0) -> dict[str, Any]:
    from bsf_jax.formats.paths import to_path
    from bsf_jax.jobs.survey import sweep_results
    from bsf_jax.jobs.sweep import PLOT, TABLE
    from bsf_jax.report.sweep import write_plot, write_table

    folder = to_path(workdir)
    rows = sweep_results(folder)
    scored = [row for row in rows if row["eval_fvu"] is not None]
    write_table(folder / TABLE, rows)
    if scored:
        write_plot(folder / PLOT, scored)
    plot = str(folder / PLOT) if scored else None
    return {"runs": rows, "table": str(folder / TABLE), "plot": plot, "exit_code": exit_code}


def format_result(result: dict[str, Any]) -> str:
    if "tasks" in result:
        return "\n".join(map(" ".join, result["tasks"]))
    rows = [
        (
            *(row["run"], row["state"], cell(row["active_blocks"], ".5g"), cell(row["active_latents"], ".5g")),
            *(cell(row["eval_fvu"], ".4f"), cell(row["dead"], ".1%"), row["cause"]),
        )
        for row in result["runs"]
    ]
    lines = [
        table(("Run", "State", "Blocks", "Latents", "Held-out FVU", "Dead", "Cause"), rows),
        f"Table: {result['table']}",
    ]
    if result["plot"]:
        lines.append(f"Plot: {result['plot']}")
    return "\n".join(lines)


def _train(workdir: str, names: list[str]) -> int:
    from bsf_jax import hosts
    from bsf_jax.formats.paths import to_path
    from bsf_jax.jobs.status import CANCEL
    from bsf_jax.jobs.sweep import config_of

    folder = to_path(workdir)
    if hosts.on_first((folder / CANCEL).exists):
        raise Cancelled(f"Skipping {', '.join(names)}: the sweep was cancelled.")

    from bsf_jax.training import train_together

    try:
        outcomes = train_together({folder / name: config_of(folder / name) for name in names})
    except Exception:
        if hosts.is_first():  # the others may be stuck, so it cannot wait for them
            _report_if_last(folder)
        raise
    hosts.on_first(lambda: _report_if_last(folder))
    codes = set()
    for name, outcome in zip(names, outcomes, strict=True):
        if isinstance(outcome, Exception):
            _log.warning(outcome if isinstance(outcome, Stopped) else f"{name} failed: {outcome}")
            codes.add(exit_code_of(outcome))
    return next((code for code in (STOPPED, BAD_INPUT, CANCELLED) if code in codes), 0)


def _report_if_last(folder: Path) -> None:
    """Under a scheduler, nothing else is there when the sweep ends."""
    from bsf_jax.jobs.survey import has_ended

    with contextlib.suppress(OSError):  # two tasks may end at once, and write the same files
        if has_ended(folder):
            report(str(folder))

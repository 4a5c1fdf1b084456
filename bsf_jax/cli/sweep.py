"""`bsf sweep`. Its runs are trained in tasks: a task is a job that trains one run, or several that share a stream."""

import argparse
import contextlib
import logging
from typing import Any

from bsf_jax.cli.arguments import add_config, add_count, pair, say_default_config
from bsf_jax.errors import BAD_INPUT, CANCELLED, STOPPED, BsfError, Cancelled, Stopped, exit_code_of
from bsf_jax.formats.paths import to_path
from bsf_jax.jobs.local import run_locally
from bsf_jax.jobs.preflight import Devices
from bsf_jax.report.columns import Column, cells, legend, meanings, table

_log = logging.getLogger(__name__)
_RESTARTS = 3  # of each task, after a passing fault or a crash
_COLUMNS = {
    "state": Column("State", "{}", "As `bsf status` gives it."),
    "active_blocks": Column("Active blocks", "{:.5g}", "How many blocks a token uses, on average."),
    "active_latents": Column("Active latents", "{:.5g}", "The total dimensions of those blocks."),
    "eval_fvu": Column("Held-out FVU", "{:.4f}", "The fraction of variance unexplained on new tokens. 0 is perfect."),
    "best": Column("Best", "*", "The lowest FVU among the runs with as many active latents, at the same site."),
    "dead": Column("Dead", "{:.1%}", "The share of blocks that no longer fire."),
}


def add_parsers(commands: Any) -> None:
    """Adds the command and its options."""
    parser = commands.add_parser(
        "sweep",
        help="train a dictionary for each of several settings, and compare them",
        description="Train a dictionary for each of several settings, and compare them. The same command again skips "
        "the runs that have finished, and resumes the rest. `bsf launch ... -- sweep ...` runs them on a cluster.",
        allow_abbrev=False,
    )
    add_config(parser)
    parser.add_argument("--workdir", required=True, help="the folder for the runs, the table and the plot")
    parser.add_argument(
        "--over",
        type=pair,
        action="append",
        default=[],
        metavar="FIELD=A,B",
        help="a config field and the values to try, such as model.k=8,16; repeat it to try every combination",
    )
    add_count(parser, "--together", 8, "when training from text, how many runs may share one pass of the model")
    parser.add_argument(
        "--dry-run", action="store_true", help="only list the runs left to train; those on one line train together"
    )
    parser.add_argument(
        "--task", nargs="+", metavar="RUN", help="train only these runs of an existing sweep; launchers use this"
    )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Trains the runs that are left, a task at a time, each in a process of its own. Returns their results."""
    if arguments.task:
        if arguments.overrides:
            raise BsfError("--task takes no fields, since the sweep has already written each run's config.")
        return {"exit_code": _run_task(arguments.workdir, arguments.task)}
    groups = prepare(arguments, devices=None)
    if arguments.dry_run:
        return {"tasks": groups}
    commands = [task_command(arguments.workdir, group) for group in groups]
    exit_code = run_locally(commands, processes=1, restarts=_RESTARTS)
    return write_results(arguments.workdir) | {"exit_code": exit_code}


def prepare(arguments: argparse.Namespace, devices: Devices | None) -> list[list[str]]:
    """Checks every run, and writes their configs. Returns the names of the runs that each task must train."""
    from bsf_jax.jobs import sweep

    over: dict[str, list[str]] = {}
    for key, values in arguments.over:  # a field that is given twice takes both lists
        over.setdefault(key, []).extend(value.strip() for value in values.split(",") if value.strip())
    runs = sweep.expand(arguments.config, arguments.overrides, over, devices)
    say_default_config(arguments.config, [*arguments.overrides, *over])
    runs = sweep.with_kept_settings(to_path(arguments.workdir), runs)
    groups = sweep.unfinished_groups(to_path(arguments.workdir), runs, arguments.together)
    if not arguments.dry_run:
        sweep.write_sweep(to_path(arguments.workdir), runs)
    left = sum(len(group) for group in groups)
    _log.info(f"Runs in the sweep: {len(runs)}. Left to train: {left}. Jobs that will train them: {len(groups)}.")
    return groups


def task_command(workdir: str, runs: list[str]) -> list[str]:
    """Returns the arguments of `bsf` that train these runs of a sweep together."""
    return ["sweep", f"--workdir={workdir}", "--task", *runs]


def write_results(workdir: str) -> dict[str, Any]:
    """Writes the sweep's table and plot. Returns their paths, and the table's rows."""
    from bsf_jax.jobs.sweep import PLOT, TABLE
    from bsf_jax.jobs.sweep_results import sweep_results
    from bsf_jax.report.sweep import write_plot, write_table

    folder = to_path(workdir)
    rows = sweep_results(folder)
    write_table(folder / TABLE, rows)
    plot = None
    if evaluated := [row for row in rows if row["eval_fvu"] is not None]:
        write_plot(folder / PLOT, evaluated)
        plot = str(folder / PLOT)
    return {"runs": rows, "table": str(folder / TABLE), "plot": plot}


def format_result(result: dict[str, Any]) -> str:
    """Returns a table of the runs with its legend, or for a dry run a line for each task."""
    if "tasks" in result:
        return "\n".join(" ".join(names) for names in result["tasks"])

    from bsf_jax.jobs.sweep_results import by_site

    runs = result["runs"]
    fields = list(runs[0]["settings"])
    header = ["Run", *fields, *meanings(_COLUMNS), "Cause of failure"]
    rows: list[list[str]] = []
    for rivals in by_site(runs):
        if rows and len(rivals) > 1:
            rows.append([""] * len(header))
        for run in rivals:
            values = [run["settings"][field] for field in fields]
            settings = [f"{value:.3g}" if isinstance(value, float) else str(value) for value in values]
            rows.append([run["run"], *settings, *cells(run | {"best": run["best"] or None}, _COLUMNS), run["cause"]])
    lines = [table(header, rows), legend(meanings(_COLUMNS)), "", f"Table: {result['table']}"]
    if result["plot"]:
        lines.append(f"Plot: {result['plot']}")
    return "\n".join(lines)


def _run_task(workdir: str, names: list[str]) -> int:
    """Trains some runs of a sweep together, and returns the task's exit code."""
    from bsf_jax.devices import hosts
    from bsf_jax.jobs import overview, status, sweep
    from bsf_jax.training import train_together

    folder = to_path(workdir)

    def write_results_if_last() -> None:
        """Under a scheduler, no process is left to do this after the last task."""
        with contextlib.suppress(OSError):  # two tasks may end at once, and write the same files
            if overview.has_ended(folder):
                write_results(workdir)

    if hosts.on_first((folder / status.CANCEL).exists):
        raise Cancelled(f"Skipping {', '.join(names)}: the sweep was cancelled.")
    try:
        outcomes = train_together({folder / name: sweep.config_of(folder / name) for name in names})
    except Exception:
        if hosts.is_first():  # the others may be stuck, so it cannot wait for them
            write_results_if_last()
        raise
    hosts.on_first(write_results_if_last)

    exit_codes = set()
    for name, outcome in zip(names, outcomes, strict=True):
        if isinstance(outcome, Exception):
            _log.warning(outcome if isinstance(outcome, Stopped) else f"{name} failed: {outcome}")
            exit_codes.add(exit_code_of(outcome))
    # STOPPED is first, so that a launcher requeues the task.
    return next((code for code in (STOPPED, BAD_INPUT, CANCELLED) if code in exit_codes), 0)

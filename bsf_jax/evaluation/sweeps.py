"""Evaluates the finished runs of a sweep, and marks the best at each sparsity."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bsf_jax import left_out
from bsf_jax.analysis import Dictionary, load_dictionary
from bsf_jax.errors import BsfError
from bsf_jax.formats.paths import to_path
from bsf_jax.jobs import sweep
from bsf_jax.jobs.sweep_results import mark_best, settings_by_run
from bsf_jax.jobs.workdir import Workdir

_OF_A_SITE = ("tokens", "masked", "spliced_tokens")  # the figures of a result that differ from site to site


def is_sweep(name: str) -> bool:
    """Says whether a path is the folder of a sweep."""
    return not name.startswith("hf://") and (to_path(name) / sweep.MANIFEST).exists()


def evaluate_sweeps(
    names: Sequence[str], evaluate: Callable[[Mapping[str, Dictionary]], dict[str, Any]]
) -> dict[str, Any]:
    """Evaluates the runs of sweeps, beside any other dictionaries, and adds `run`, `settings` and `best` to each row.

    A sweep may cover several layers. `evaluate` is called once for the dictionaries of each site, and only those are
    rivals. So each row also has its `site`, and that site's `tokens`, `masked` and `spliced_tokens`.
    """
    settings: dict[str, dict[str, Any]] = {}
    for name in names:
        settings |= _finished_runs(name) if is_sweep(name) else {name: {}}
    sites: list[dict[str, Dictionary]] = []
    for name in settings:
        dictionary = load_dictionary(name)
        site = next((site for site in sites if _read_the_same(dictionary, next(iter(site.values())))), {})
        if not site:
            sites.append(site)
        site[name] = dictionary

    results = [evaluate(dictionaries) for dictionaries in sites]
    rows = []
    firsts = [next(iter(dictionaries.values())) for dictionaries in sites]
    models = {(first.site.model, first.site.revision) for first in firsts if first.site}
    for result, first in zip(results, firsts, strict=True):
        site_name = _site_name(first, with_model=len(models) > 1)
        for row in result["dictionaries"]:
            name = row["name"]
            run = name if name in names else to_path(name).name
            row |= {"run": run, "settings": settings[name], "best": False, "site": site_name}
            row |= {key: result[key] for key in _OF_A_SITE if key in result}
        mark_best([row for row in result["dictionaries"] if not row["refitted"]], "fvu")
        rows += sorted(result["dictionaries"], key=lambda row: (round(row["active_latents"]), row["fvu"]))

    with_fewest_tokens = min(results, key=lambda result: result["tokens"])
    return with_fewest_tokens | {
        "masked": with_fewest_tokens.get("masked") if len(results) == 1 else None,
        "sites": len(results),
        "held_out": all(result["held_out"] for result in results),
        "training_data_unknown": [name for result in results for name in result["training_data_unknown"]],
        "dictionaries": rows,
    }


def _finished_runs(name: str) -> dict[str, dict[str, Any]]:
    """Returns the path of each finished run, with the settings in which it differs from the sweep's others."""
    folder = to_path(name)
    settings = settings_by_run(folder)
    unfinished = [run for run in settings if not Workdir(folder / run).is_finished]
    if len(unfinished) == len(settings):
        raise BsfError(f"No run of the sweep {name} has finished. `bsf status {name}` says how they stand.")
    if unfinished:
        left_out.report(len(unfinished), "run", f"not finished in {name}", unfinished[0])
    return {str(folder / run): values for run, values in settings.items() if run not in unfinished}


def _read_the_same(first: Dictionary, second: Dictionary) -> bool:
    if first.site and second.site:
        return first.site.matches(second.site)
    # Arrays do not say where they were taken, so each run's own files stand for a site.
    files = {_data_path(first), _data_path(second)} - {""}
    return first.frames.shape[2] == second.frames.shape[2] and len(files) < 2


def _data_path(dictionary: Dictionary) -> str:
    return dictionary.config.get("data", {}).get("path", "")


def _site_name(dictionary: Dictionary, with_model: bool) -> str:
    """Returns a short name for what a dictionary reads, such as "residual 6"."""
    if not dictionary.site:
        return _data_path(dictionary) or f"width {dictionary.frames.shape[2]}"
    return dictionary.site.describe() if with_model else f"{dictionary.site.kind} {dictionary.site.layer}"

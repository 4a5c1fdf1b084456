"""Plans a sweep: a folder of runs, each named after the settings in which it differs from the others."""

import itertools
import math
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from bsf_jax.config import (
    FIELDS,
    batch_settings,
    checked,
    data_settings,
    default_name,
    flatten,
    from_settings,
    inherited_recipe,
    load_config,
    load_sweep,
    with_settings,
)
from bsf_jax.errors import BsfError
from bsf_jax.formats import files, paths
from bsf_jax.jobs.earlier_releases import CONFIG_VERSION, kept_settings, with_recipe
from bsf_jax.jobs.preflight import Devices, check_training
from bsf_jax.jobs.status import CANCEL, observe_all
from bsf_jax.jobs.workdir import Workdir

FORMAT_VERSION = 1
MANIFEST = "sweep.json"
TABLE = "results.csv"
PLOT = "results.png"
MAX_RUNS = 10_000
_CONFIG = "config.json"


class PlannedRun(NamedTuple):
    """One run of a sweep."""

    settings: dict[str, Any]  # those that are swept
    config: ConfigDict


def expand(
    name_or_file: str, overrides: Mapping[str, Any], over: Mapping[str, list[Any]], devices: Devices | None = None
) -> dict[str, PlannedRun]:
    """Returns the runs of a sweep by their names, after checking the config of each.

    Args:
        name_or_file: A config, or nothing for the default. Its `get_sweep()`, if it has one, gives grids of settings.
        overrides: Settings that all the runs share.
        over: More fields to sweep, with their values. They are added to each grid.
        devices: Those that each run will get, if they are known.
    """
    name_or_file = name_or_file or default_name([*overrides, *over])
    declared = load_sweep(name_or_file) or [{}]
    grids = [{key: _as_list(values) for key, values in (grid | dict(over)).items()} for grid in declared]
    if not any(grids):
        raise BsfError(f"There is nothing to sweep: {name_or_file} has no get_sweep(), and no --over is given.")
    _check_grids(grids, overrides)
    base = load_config(name_or_file, overrides)
    runs = {}
    points = [dict(zip(grid, values, strict=True)) for grid in grids for values in itertools.product(*grid.values())]
    for point in points:
        try:
            config = checked(with_settings(base, point))
            check_training(config, devices)
        except BsfError as error:
            raise BsfError(f"In the run with {point}: {error}") from None
        settings = {key: value for key, value in flatten(config).items() if key in point}
        name = "-".join(_label(key, value) for key, value in settings.items())
        runs[name or "base"] = PlannedRun(settings, config)
    return runs


def unfinished_groups(folder: Path, runs: Mapping[str, PlannedRun], together: int) -> list[list[str]]:
    """Returns the names of the runs that are neither finished nor running, in groups of at most `together`.

    Only runs that stream the same batches share a group.
    """
    statuses = observe_all([folder / name for name in runs])
    groups: dict[Any, list[str]] = {}
    for (name, run), status in zip(runs.items(), statuses, strict=True):
        workdir = Workdir(folder / name)
        workdir.check_config(run.config)
        if not (workdir.is_finished or status.is_alive):
            data = run.config.data
            # Each place needs a shuffle buffer of its own, and a job's memory is planned for one.
            key = name if data.path else (data.layer, data.site, *batch_settings(run.config).items())
            groups.setdefault(key, []).append(name)
    return [names[first : first + together] for names in groups.values() for first in range(0, len(names), together)]


def with_kept_settings(folder: Path, runs: Mapping[str, PlannedRun]) -> dict[str, PlannedRun]:
    """Returns the runs with the defaults of the release that began the sweep. Added runs get them too, to compare."""
    manifest = _manifest(folder)
    written = [name for name in manifest["runs"] if (folder / name / _CONFIG).exists()]
    is_older = bool(written) and manifest["config_version"] < CONFIG_VERSION
    kept_runs = dict(runs)
    for name, run in runs.items():
        if name in written or (is_older and "model.kind" not in run.settings):
            recorded = flatten(config_of(folder / (name if name in written else written[0])))
            kept = kept_settings(run.config, recorded, manifest["config_version"])
            keys = kept.keys() - run.settings.keys() - inherited_recipe(run.config)
            kept_runs[name] = run._replace(config=with_settings(run.config, {key: kept[key] for key in keys}))
    return kept_runs


def write_sweep(folder: Path, runs: Mapping[str, PlannedRun]) -> None:
    """Adds runs to a sweep, and keeps its earlier ones. A task then needs only the folder and the runs' names."""
    paths.refuse_overwriting(folder, MANIFEST, (TABLE, PLOT))
    names = paths.names_in(folder)
    manifest = _manifest(folder)
    earlier = manifest["runs"]
    for name, run in runs.items():
        # A finished run keeps the config that it was trained with.
        if not (name in earlier and Workdir(folder / name).is_finished):
            paths.make_folder(folder / name)
            left_to_parent = inherited_recipe(run.config)
            settings = {key: value for key, value in flatten(run.config).items() if key not in left_to_parent}
            files.write_json(folder / name / _CONFIG, settings)
    swept = {name: settings for name, settings in earlier.items() if name in names}  # less those that the user deleted
    swept |= {name: run.settings for name, run in runs.items()}
    files.write_json(folder / MANIFEST, manifest | {"runs": swept, "latest": list(runs)})
    if CANCEL in names:
        (folder / CANCEL).unlink()


def latest_runs(folder: Path) -> list[str]:
    """Returns the runs that the last call of the sweep asked for."""
    manifest = files.read_versioned(folder / MANIFEST, FORMAT_VERSION)
    return manifest.get("latest", list(manifest["runs"]))


def check_same_data(run: Path, config: ConfigDict, data: Mapping[str, Any]) -> None:
    """Refuses a run of a sweep if its data has changed since another run read it. The table would compare the two."""
    if Workdir(run).is_used or not (run.parent / MANIFEST).exists():
        return
    settings = data_settings(config)
    for name in read_sweep(run.parent):
        other = Workdir(run.parent / name)
        if other.is_used and data_settings(from_settings(other.record["config"])) == settings:
            advice = f"The data has changed since the sweep's run {name}. Undo the change, or choose a new workdir."
            return files.refuse_changes(other.record["data"], data, advice)


def read_sweep(folder: Path) -> dict[str, dict[str, Any]]:
    """Returns the swept settings of each run, by the run's name."""
    return files.read_versioned(folder / MANIFEST, FORMAT_VERSION)["runs"]


def config_of(run: Path) -> ConfigDict:
    """Returns the config that a sweep wrote for one of its runs."""
    if not (run / _CONFIG).exists():
        raise BsfError(f"{run} is not a run of a sweep: it has no {_CONFIG}.")
    return from_settings(with_recipe(files.read_json(run / _CONFIG)))


def _manifest(folder: Path) -> dict[str, Any]:
    """Returns what `sweep.json` holds, or what it would hold for a sweep with no runs."""
    if MANIFEST in paths.names_in(folder):
        return {"config_version": 2} | files.read_versioned(folder / MANIFEST, FORMAT_VERSION)
    return {"format_version": FORMAT_VERSION, "config_version": CONFIG_VERSION, "runs": {}}


def _check_grids(grids: Sequence[Mapping[str, list[Any]]], overrides: Mapping[str, Any]) -> None:
    count = 0
    for grid in grids:
        for key, values in grid.items():
            if key in overrides:
                raise BsfError(f"{key} is swept, so --config.{key} would have no effect. Use --over {key}=... instead.")
            if not values:
                raise BsfError(f"The sweep gives no values for {key}.")
        count += math.prod(len(values) for values in grid.values())
    if count > MAX_RUNS:
        raise BsfError(f"The sweep has {count:,} runs, and the limit is {MAX_RUNS:,}.")


def _as_list(values: Any) -> list[Any]:
    """A single value stands for a list of itself."""
    return list(values) if hasattr(values, "__iter__") and not isinstance(values, str) else [values]


def _label(key: str, value: Any) -> str:
    """Returns a setting as part of a folder's name, such as `k=8` for `model.k`."""
    last = key.rpartition(".")[2]
    is_unique = sum(field.rpartition(".")[2] == last for field in FIELDS) == 1
    text = str(value)
    if not re.fullmatch(r"[a-z0-9_.+-]{1,24}|True|False", text):  # such as a path: its end, and a digest of it all
        ending = re.sub("[^a-z0-9_.]+", "_", text.lower())[-16:]
        text = f"{ending}_{zlib.crc32(ascii(text).encode()):08x}"
    return f"{last if is_unique else key}={text}"

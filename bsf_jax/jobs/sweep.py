"""A sweep is a folder of runs, each named after the settings that tell it from the others."""

import dataclasses
import itertools
import math
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bsf_jax.config import FIELDS, batch_settings, checked, flatten, from_settings, load_config, load_sweep
from bsf_jax.errors import BsfError
from bsf_jax.formats import files, paths
from bsf_jax.jobs.status import CANCEL, observe_all
from bsf_jax.jobs.workdir import Workdir

FORMAT_VERSION = 1
MANIFEST = "sweep.json"
TABLE, PLOT = "results.csv", "results.png"
MAX_RUNS = 10_000
_CONFIG = "config.json"
_SIZING_A_STREAM = ("train.tokens", "eval.tokens", "eval.path")


@dataclasses.dataclass(frozen=True)
class Member:
    settings: dict[str, Any]  # those that are swept
    config: ConfigDict


def expand(name_or_file: str, overrides: Mapping[str, Any], over: Mapping[str, list[Any]]) -> dict[str, Member]:
    """The runs, by name, of a config's `get_sweep()`, with `over` added to each of its grids."""
    grids = [
        {key: _as_list(values) for key, values in (grid | dict(over)).items()}
        for grid in load_sweep(name_or_file) or [{}]
    ]
    if not any(grids):
        raise BsfError(f"There is nothing to sweep: {name_or_file} has no get_sweep(), and no --over is given.")
    for key, values in itertools.chain(*(grid.items() for grid in grids)):
        if key in overrides:
            raise BsfError(f"{key} is swept, so --config.{key} would have no effect. Use --over {key}=... instead.")
        if not values:
            raise BsfError(f"The sweep gives no values for {key}.")
    if (count := sum(math.prod(map(len, grid.values())) for grid in grids)) > MAX_RUNS:
        raise BsfError(f"The sweep has {count:,} runs, and the limit is {MAX_RUNS:,}.")
    base, members = flatten(load_config(name_or_file, overrides)), {}
    for point in _points(grids):
        try:
            config = checked(from_settings(base | point))
        except BsfError as error:
            raise BsfError(f"In the run with {point}: {error}") from None
        settings = {key: value for key, value in flatten(config).items() if key in point}
        members["-".join(itertools.starmap(_name, settings.items())) or "base"] = Member(settings, config)
    return members


def unfinished_groups(folder: Path, members: Mapping[str, Member], together: int) -> list[list[str]]:
    """The runs that are neither finished nor running. Those that stream the same batches share a group."""
    groups: dict[Any, list[str]] = {}
    for (name, member), status in zip(members.items(), observe_all([folder / name for name in members]), strict=True):
        workdir = Workdir(folder / name)
        workdir.check_config(member.config)
        if not (workdir.is_finished or status.is_alive):
            key = name if member.config.data.path else tuple(batch_settings(member.config).items())
            groups.setdefault(key, []).append(name)
    return [names[first : first + together] for names in groups.values() for first in range(0, len(names), together)]


def write_sweep(folder: Path, members: Mapping[str, Member]) -> None:
    """Adds runs to a sweep, which keeps its earlier ones. After this, a task needs only the folder and runs' names."""
    names = paths.names_in(folder)
    earlier = {}
    if MANIFEST in names:
        earlier = read_sweep(folder)
    elif strangers := {TABLE, PLOT} & set(names):
        raise BsfError(f"{folder} already holds {min(strangers)}, which would be overwritten. Choose another folder.")
    for name, member in members.items():
        # A finished run keeps the config that it was trained with.
        if not (name in earlier and Workdir(folder / name).is_finished):
            paths.make_folder(folder / name)
            files.write_json(folder / name / _CONFIG, flatten(member.config))
    runs = {name: settings for name, settings in earlier.items() if name in names}  # less those that the user deleted
    runs |= {name: member.settings for name, member in members.items()}
    files.write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, "runs": runs, "latest": list(members)})
    if CANCEL in names:
        (folder / CANCEL).unlink()


def latest_runs(folder: Path) -> list[str]:
    """Returns the runs that the last call of the sweep asked for."""
    manifest = files.read_versioned(folder / MANIFEST, FORMAT_VERSION)
    return manifest.get("latest", list(manifest["runs"]))


def settings_by_run(folder: Path) -> dict[str, dict[str, Any]]:
    """Returns what tells the runs apart: each field that is swept, and any that calls of the sweep set differently."""
    swept = read_sweep(folder)
    configs = {name: flatten(config_of(folder / name)) for name in swept}
    keys = {key for settings in swept.values() for key in settings}
    for key, field in FIELDS.items():
        decides_result = not field.may_change or key.startswith(("data.", "eval.path"))
        if decides_result and len({config[key] for config in configs.values()}) > 1:
            keys.add(key)
    return {name: {key: value for key, value in config.items() if key in keys} for name, config in configs.items()}


def check_same_data(run: Path, config: ConfigDict, data: Mapping[str, Any]) -> None:
    """Refuses a run of a sweep if its data has changed since another run read it. The table would compare the two."""
    if Workdir(run).is_used or not (run.parent / MANIFEST).exists():
        return
    now = flatten(config)
    naming_the_data = [key for key in now if key.startswith("data.") or key in _SIZING_A_STREAM]
    for name in read_sweep(run.parent):
        other = Workdir(run.parent / name)
        if other.is_used and all(other.record["config"].get(key) == now[key] for key in naming_the_data):
            advice = f"The data has changed since the sweep's run {name}. Undo the change, or choose a new workdir."
            return files.refuse_changes(other.record["data"], data, advice)


def read_sweep(folder: Path) -> dict[str, dict[str, Any]]:
    """The swept settings of each run."""
    return files.read_versioned(folder / MANIFEST, FORMAT_VERSION)["runs"]


def config_of(run: Path) -> ConfigDict:
    if not (run / _CONFIG).exists():
        raise BsfError(f"{run} is not a run of a sweep: it has no {_CONFIG}.")
    return from_settings(files.read_json(run / _CONFIG))


def _as_list(values: Any) -> list[Any]:
    return list(values) if hasattr(values, "__iter__") and not isinstance(values, str) else [values]


def _points(grids: Sequence[Mapping[str, list[Any]]]) -> Iterator[dict[str, Any]]:
    for grid in grids:
        yield from (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))


def _name(key: str, value: Any) -> str:
    last = key.rpartition(".")[2]
    is_unique = sum(field.rpartition(".")[2] == last for field in FIELDS) == 1
    text = str(value)
    if not re.fullmatch(r"[a-z0-9_.+-]{1,24}|True|False", text):  # such as a path: its end, and a digest of it all
        text = f"{re.sub('[^a-z0-9_.]+', '_', text.lower())[-16:]}_{zlib.crc32(ascii(text).encode()):08x}"
    return f"{last if is_unique else key}={text}"

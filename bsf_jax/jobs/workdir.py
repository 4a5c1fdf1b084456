"""A training run's folder. Its `run.json` records the config and the data, so the run never resumes with others."""

import functools
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bsf_jax.config import FIELDS, flatten
from bsf_jax.formats import codes, dictionary, files, paths
from bsf_jax.jobs.earlier_releases import CONFIG_VERSION, resumed_settings, with_recipe

FORMAT_VERSION = 1
RECORD = "run.json"
MASKED_COUNTS = "masked.json"
OUTPUTS = (
    "checkpoints",
    "export",
    "snapshots",
    "summary.json",
    "metrics.jsonl",
    MASKED_COUNTS,
    "tensorboard",
    dictionary.TRAINED_ON,
)
_COMMITTED = "commit_success.txt"  # Orbax writes it last


class Workdir:
    """The paths in a run's folder, and the record of its earlier starts. `record` is empty if there were none."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.checkpoints = folder / "checkpoints"
        self.export = folder / "export"
        self.snapshots = folder / "snapshots"
        self.summary = folder / "summary.json"
        has_record = (folder / RECORD).exists()
        self.record = files.read_versioned(folder / RECORD, FORMAT_VERSION) if has_record else {}
        if "config" in self.record:
            self.record["config"] = with_recipe(self.record["config"])

    @property
    def is_finished(self) -> bool:
        """Whether the run has written its export and its summary."""
        return self.summary.exists() and (self.export / dictionary.HEADER).exists()

    @property
    def id(self) -> str:
        """The run's id, which stays the same when it resumes."""
        return self.record["id"]

    @property
    def earlier(self) -> dict[str, Any]:
        """What `open_inputs` needs from earlier starts.

        That is the arrays' `checksums`, the `folders` in which to look for relative paths, and what the `data` held.
        """
        earlier = {"checksums": self.record.get("checksums", {})}
        if self.is_used:
            earlier |= {"folders": ["", *self.started_in], "data": self.data}
        return earlier

    @property
    def started_in(self) -> list[str]:
        """The folders from which the run was started, newest first. The first release did not record them."""
        return self.record.get("started_in", [])

    @property
    def data(self) -> dict[str, Any]:
        """What the training data held, and which of its chunks the run trains on."""
        recorded = self.record["data"]
        data = {key.removeprefix("data "): value for key, value in recorded.items() if key.startswith("data ")}
        return data | {key: value for key, value in self.record.items() if key in ("training_chunks", "fingerprint")}

    @property
    def saved_steps(self) -> list[int]:
        """The steps that have a complete checkpoint, oldest first."""
        return complete_steps(self.checkpoints)

    def settings(self, config: ConfigDict) -> dict[str, Any]:
        """Returns the config's settings, with the recorded value of each that it leaves to the run."""
        if "config" not in self.record:
            return flatten(config)
        return resumed_settings(config, self.record["config"], self.record.get("config_version", 1))

    def check_config(self, config: ConfigDict) -> None:
        """Refuses a config that differs from the recorded one, in a field that may not change during a run."""
        fixed = {key: value for key, value in self.settings(config).items() if not FIELDS[key].may_change}
        self._refuse_changes("config", fixed)

    def begin(
        self,
        config: ConfigDict,
        derived: Mapping[str, Any],
        data: Mapping[str, Any],
        checksums: Mapping[str, int],
        training_chunks: Sequence[Any],
        fingerprint: str,
    ) -> dict[str, Any]:
        """Records this start of the run, and returns the record. Refuses data that differs from an earlier start's.

        A run that resumes keeps the settings that were derived at its first start, even if a release changes the rules.
        """
        self._refuse_changes("data", data)
        new = {"id": uuid.uuid4().hex[:16], "derived": derived, "config_version": CONFIG_VERSION}
        first = self.record if self.is_used else new
        record = {
            "format_version": FORMAT_VERSION,
            "id": first["id"],
            "derived": first["derived"],
            "config_version": first.get("config_version", 1),
            "config": flatten(config),
            "data": data,
            "checksums": checksums,
            "training_chunks": training_chunks,
            "fingerprint": fingerprint,  # of the model
            "started_in": list(dict.fromkeys([str(Path.cwd()), *self.started_in])),
        }
        files.write_json(self.folder / RECORD, record)
        return record

    def check_space(self, needed: int) -> None:
        """Raises if the disk lacks room for `needed` bytes, counting the checkpoints that are already there."""
        if not paths.is_remote(self.folder):
            taken = sum(path.stat().st_size for path in self.checkpoints.rglob("*"))
            paths.check_space(self.folder, needed - taken, "The run")

    @functools.cached_property
    def is_used(self) -> bool:
        """Whether the run has saved a checkpoint or an export. Until then, its config and data may still change."""
        return bool(self.record) and ((self.export / dictionary.HEADER).exists() or bool(self.saved_steps))

    def _refuse_changes(self, part: str, now: Mapping[str, Any]) -> None:
        """Raises if `now` differs from a part of the record: "config" or "data"."""
        if not self.is_used:
            return
        before = {key: value for key, value in self.record[part].items() if key not in FIELDS or key in now}
        if part == "config":  # a field that the run's release lacked had its default
            before = {key: FIELDS[key].default for key in now} | before
        advice = f"{self.folder} holds a run with different {part}. Undo the change, or choose a new workdir."
        files.refuse_changes(before, now, advice)


def complete_steps(folder: Path) -> list[int]:
    """Returns the steps whose checkpoints are written to their end, oldest first."""
    steps = sorted(int(name) for name in paths.names_in(folder) if name.isdigit())
    # A checkpoint has its final name from the start, since a bucket cannot rename a folder.
    return [step for step in steps if _COMMITTED in paths.names_in(folder / str(step))]


def workdir_around(name: str) -> str | None:
    """Returns the full path of the workdir, if `name` is a workdir or the export inside one."""
    if name.startswith("hf://"):
        return None
    path = paths.to_path(name)
    folder = path.parent if path.name == "export" else path
    return paths.absolute(folder) if (folder / RECORD).exists() else None


def folders_of_run(name: str) -> list[str]:
    """Returns the folders in which to look for the relative paths of the run behind a dictionary or its codes.

    The likeliest comes first. An empty string stands for the current directory.
    """
    if not name or name.startswith("hf://"):
        return [""]
    path = paths.to_path(name)
    path = path if paths.is_remote(path) else path.resolve()
    folder = path
    if path.name == "export":
        folder = path.parent
    elif path.parent.name == "snapshots":
        folder = path.parent.parent
    elif (path / codes.HEADER).exists() and (run := codes.CodesFolder(path).header["run"]):
        folder = paths.to_path(run)
    started_in = ["" if Path(each) == Path.cwd() else each for each in Workdir(folder).started_in]
    # If the whole project has moved, its data is likely to lie beside a folder that holds the run.
    above = [] if paths.is_remote(folder) else [str(parent) for parent in folder.parents]
    return [*started_in, "", *above]

"""What a workdir remembers of its run, so that it never resumes as a different one."""

import functools
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bsf_jax.config import FIELDS, flatten
from bsf_jax.formats import codes, dictionary, files, paths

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
    def __init__(self, folder: Path):
        self.folder = folder
        self.checkpoints = folder / "checkpoints"
        self.export = folder / "export"
        self.snapshots = folder / "snapshots"
        self.summary = folder / "summary.json"
        has_record = (folder / RECORD).exists()
        self.record = files.read_versioned(folder / RECORD, FORMAT_VERSION) if has_record else {}

    @property
    def is_finished(self) -> bool:
        return self.summary.exists() and (self.export / dictionary.HEADER).exists()

    @property
    def id(self) -> str:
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
        data = {key[5:]: value for key, value in self.record["data"].items() if key.startswith("data ")}
        return data | {key: value for key, value in self.record.items() if key in ("training_chunks", "fingerprint")}

    @property
    def saved_steps(self) -> list[int]:
        return complete_steps(self.checkpoints)

    def check_config(self, config: ConfigDict) -> None:
        self._refuse_changes(
            "config", {key: value for key, value in flatten(config).items() if not FIELDS[key].may_change}
        )

    def begin(
        self,
        config: ConfigDict,
        derived: Mapping[str, Any],
        data: Mapping[str, Any],
        checksums: Mapping[str, int],
        training_chunks: tuple[int, int],
        fingerprint: str,
    ) -> dict[str, Any]:
        """Writes the record, and returns it. The settings derived at the first start hold even if the rules change."""
        self._refuse_changes("data", data)
        first = self.record if self.is_used else {"id": uuid.uuid4().hex[:16], "derived": derived}
        record = {"format_version": FORMAT_VERSION, "id": first["id"], "derived": first["derived"]}
        record |= {"config": flatten(config), "data": data, "checksums": checksums, "training_chunks": training_chunks}
        record["fingerprint"] = fingerprint  # of the model
        record["started_in"] = list(dict.fromkeys([str(Path.cwd()), *self.started_in]))
        files.write_json(self.folder / RECORD, record)
        return record

    def check_space(self, needed: int) -> None:
        if not paths.is_remote(self.folder):
            taken = sum(path.stat().st_size for path in self.checkpoints.rglob("*"))
            paths.check_space(self.folder, needed - taken, "The run")

    @functools.cached_property
    def is_used(self) -> bool:
        """A start that failed before it saved anything does not bind the next."""
        return bool(self.record) and ((self.export / dictionary.HEADER).exists() or bool(self.saved_steps))

    def _refuse_changes(self, part: str, now: Mapping[str, Any]) -> None:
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
    if paths.is_remote(folder):  # there, a checkpoint has its final name from the start
        return [step for step in steps if _COMMITTED in paths.names_in(folder / str(step))]
    return steps


def workdir_around(name: str) -> str | None:
    """The workdir that `name` is, or whose export it is."""
    if name.startswith("hf://"):
        return None
    path = paths.to_path(name)
    folder = path.parent if path.name == "export" else path
    return paths.absolute(folder) if (folder / RECORD).exists() else None


def folders_of_run(name: str) -> list[str]:
    """Returns the folders in which to look for the relative paths of the run behind a dictionary or its codes."""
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
    return [*started_in, "", *([] if paths.is_remote(folder) else map(str, folder.parents))]

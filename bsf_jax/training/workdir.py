"""What a workdir remembers of its run, so that it never resumes as a different one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from bsf_jax.config import FIELDS, flatten
from bsf_jax.errors import BsfError
from bsf_jax.formats import dictionary, files

FORMAT_VERSION = 1
RECORD = "run.json"
OUTPUTS = ("checkpoints", "export", "summary.json", "metrics.jsonl", "tensorboard")


class Workdir:
    def __init__(self, folder: Path):
        self.folder = folder
        self.checkpoints = folder / "checkpoints"
        self.export = folder / "export"
        self.summary = folder / "summary.json"
        has_record = (folder / RECORD).exists()
        self._record = files.read_versioned(folder / RECORD, FORMAT_VERSION) if has_record else {}
        # A start that failed before it saved anything does not bind the next.
        self._is_used = self.is_exported or any(path.name.isdigit() for path in self.checkpoints.glob("*"))

    @property
    def is_exported(self) -> bool:
        return (self.export / dictionary.HEADER).exists()

    @property
    def checksums(self) -> dict[str, int]:
        return self._record.get("checksums", {})

    def check_config(self, config: ConfigDict) -> None:
        self._refuse_changes(
            "config", {key: value for key, value in flatten(config).items() if not FIELDS[key].may_change}
        )

    def begin(
        self, config: ConfigDict, derived: Mapping[str, Any], data: Mapping[str, Any], checksums: Mapping[str, int]
    ) -> Mapping[str, Any]:
        """Records the run. Returns the settings derived at its first start, which hold even if the rules change."""
        self._refuse_changes("data", data)
        if self._is_used:
            derived = self._record["derived"]
        record = {"config": flatten(config), "derived": derived, "data": data, "checksums": checksums}
        files.write_json(self.folder / RECORD, {"format_version": FORMAT_VERSION, **record})
        return derived

    def _refuse_changes(self, part: str, now: Mapping[str, Any]) -> None:
        if not self._is_used:
            return
        before = {key: value for key, value in self._record[part].items() if key not in FIELDS or key in now}
        if changes := files.differences(before, now):
            advice = f"{self.folder} holds a run with different {part}. Undo the change, or choose a new workdir."
            raise BsfError("\n".join([advice, *changes]))

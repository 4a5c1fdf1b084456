import json
import shutil

import pytest

from tests.released.helpers import ROOT

collect_ignore_glob = ["writ*.py"]  # these run with an earlier release only


@pytest.fixture(autouse=True)
def released(request, tmp_path, monkeypatch):
    """Works in a copy of the test module's `FILES`. Where they hold an absolute path, it leads into that copy."""
    folder = shutil.copytree(request.module.FILES, tmp_path / "released")
    for path in [*folder.rglob("codes.json"), *folder.rglob("run.json")]:
        path.write_text(path.read_text("utf-8").replace(f'"{ROOT}', f'"{folder}'), "utf-8")
    monkeypatch.chdir(folder)


@pytest.fixture
def bsf(run):
    """Runs a command that must succeed, and returns its result."""

    def succeed(*arguments):
        exit_code, output, errors = run(*arguments, "--json")
        assert exit_code == 0, errors
        return json.loads(output or "{}")

    return succeed

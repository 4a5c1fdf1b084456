"""Folders on a bucket that is mounted as a disk. It has no links, and cannot rename a folder."""

import errno
import os
import shutil
from pathlib import Path

import pytest

from bsf_jax.training import checkpoints, train
from tests.commands import saved_steps, train_flags
from tests.helpers import small_config

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Orbax's abandoned reads


def mount(monkeypatch, can_rename):
    """Makes Python's calls fail as they do on a mount. `can_rename` takes a path."""

    def restricted(call, is_allowed):
        def checked_call(source, destination, **options):
            if not is_allowed(Path(source)):
                raise OSError(errno.ENOSYS, "Function not implemented")
            call(source, destination, **options)

        return checked_call

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, restricted(getattr(os, name), can_rename))
    for name in ("link", "symlink"):
        monkeypatch.setattr(os, name, restricted(getattr(os, name), lambda path: False))


def test_a_run_saves_clears_up_and_sets_damage_aside(planted_file, tmp_path, monkeypatch):
    mount(monkeypatch, can_rename=Path.is_file)
    monkeypatch.setattr(checkpoints, "_RETRY_SECONDS", ())
    config = small_config(planted_file)
    whole = train(config, tmp_path)
    saved = tmp_path / "checkpoints"
    for name in ("50", "50.orbax-checkpoint-tmp", "my copy"):
        shutil.copytree(saved / "40", saved / name, ignore=shutil.ignore_patterns("commit_success.txt"))
    (saved / "40/state/manifest.ocdbt").write_bytes(b"")
    shutil.rmtree(tmp_path / "export")

    assert train(config, tmp_path).metrics == whole.metrics
    assert saved_steps(tmp_path) == [30, 40]
    assert sorted(path.name for path in saved.iterdir()) == ["30", "40", "my copy"]
    assert len(list(tmp_path.glob("damaged/40-*/state/manifest.ocdbt"))) == 1


def test_a_harvest_its_codes_and_an_export_are_written(run, trained, tiny_gpt2, text_file, tmp_path, monkeypatch):
    mount(monkeypatch, can_rename=Path.is_file)
    model = "--model", tiny_gpt2[0], "--layer=1", "--context-length=32"
    assert run("harvest", *model, "--text", text_file, "--tokens=500", "--out", tmp_path / "store")[0] == 0
    assert run("encode", trained, "--tokens=200", "--codes-only", "--out", tmp_path / "codes")[0] == 0
    assert run("export", trained, "--out", tmp_path / "export")[0] == 0


def test_a_mount_that_cannot_rename_a_file_is_refused_at_the_start(run, planted_file, tmp_path, monkeypatch):
    mount(monkeypatch, can_rename=lambda path: False)
    code, _, errors = run("train", *train_flags(planted_file, tmp_path))
    (message,) = errors.splitlines()
    assert code == 2
    assert "must be able to rename a file" in message

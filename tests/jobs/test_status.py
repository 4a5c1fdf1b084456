import errno
import fcntl
import json
import os
import subprocess
import sys
import threading
import time

import pytest

from bsf_jax.errors import BsfError
from bsf_jax.formats import files
from bsf_jax.jobs import lease, status
from bsf_jax.jobs.status import STATUS, observe
from bsf_jax.training import train
from tests.commands import bsf, logged, saved_steps, start, train_flags, wait_until
from tests.helpers import small_config

ENDLESS = {"train__tokens": 1e9, "checkpoint__every_steps": 10**6}


def row(folder):
    (only,) = json.loads(bsf("status", folder, "--json").stdout)["runs"]
    return only


def test_a_run_is_seen_running_then_cancelled_then_dead(planted_file, tmp_path):
    flags = train_flags(planted_file, tmp_path / "run", **ENDLESS)
    job = start("train", *flags)
    wait_until(lambda: observe(tmp_path / "run").seconds_left)
    running = row(tmp_path)
    assert running["state"] == "running"
    left = (running["steps"] - running["step"]) * 128 / running["tokens_per_second"]
    assert running["seconds_left"] == pytest.approx(left, rel=0.01)
    with pytest.raises(BsfError, match=f"Another job is writing to .* process {job.pid}"):
        train(small_config(planted_file, **ENDLESS), tmp_path / "run")
    assert "is not a sweep" in bsf("cancel", tmp_path, code=2).stderr

    watcher = start("status", tmp_path, "--watch")
    assert "cancelled" in bsf("cancel", tmp_path / "run").stdout
    job.communicate(timeout=30)
    (step,) = saved_steps(tmp_path / "run")
    assert (job.returncode, row(tmp_path)["step"]) == (3, step)
    last_table = watcher.communicate(timeout=30)[0].split("Time left")[-1]
    assert "cancelled" in last_table

    job = start("train", *flags)  # the old request does not stop it
    wait_until(lambda: observe(tmp_path / "run").seconds_left and logged(tmp_path / "run")[-1]["step"] > step)
    job.kill()
    job.communicate()
    assert row(tmp_path)["state"] == "dead"
    assert "not running" in bsf("cancel", tmp_path / "run", code=2).stderr


def test_a_failure_shows_its_cause_but_does_not_undo_a_finish(planted_file, tmp_path):
    with pytest.raises(BsfError):
        train(small_config(tmp_path / "missing.npy"), tmp_path)
    assert (row(tmp_path)["state"], row(tmp_path)["cause"]) == ("failed", f"{tmp_path}/missing.npy does not exist.")
    result = train(small_config(planted_file), tmp_path)
    with pytest.raises(BsfError):
        train(small_config(tmp_path / "missing.npy"), tmp_path)
    assert (row(tmp_path)["state"], row(tmp_path)["fvu"]) == ("finished", result.metrics["eval_fvu"])


def beat_elsewhere(folder, age=0):
    files.write_json(folder / STATUS, {"state": "running", "job": "j", "host": "far", "updated": time.time() - age})


def test_a_job_on_another_machine_runs_only_while_its_heart_beats(tmp_path, monkeypatch):
    monkeypatch.setattr(status, "_LISTENING_SECONDS", 1)
    beat_elsewhere(tmp_path)
    assert observe(tmp_path).state == "silent"
    threading.Timer(0.2, beat_elsewhere, [tmp_path]).start()
    assert observe(tmp_path).state == "running"
    threading.Timer(0.2, beat_elsewhere, [tmp_path]).start()
    with pytest.raises(BsfError, match="Another job"), lease.claim(tmp_path, "run.json", ()):
        pass
    beat_elsewhere(tmp_path, age=29)
    with lease.claim(tmp_path, "run.json", ()):
        assert observe(tmp_path).pid == os.getpid()


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_without_locks_the_heartbeat_decides(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(lease, "_SETTLING_SECONDS", 0)
    (tmp_path / ".lock").write_text("1234\nfar\n")  # left by a job that was killed
    beat_elsewhere(tmp_path, age=31)
    with lease.claim(tmp_path, "run.json", ()):
        assert observe(tmp_path).pid == os.getpid()
        with pytest.raises(BsfError, match="Another job"), lease.claim(tmp_path, "run.json", ()):
            pass


def test_a_job_whose_folder_was_taken_over_stops_writing(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.2)
    with pytest.raises(OSError, match="took over"), lease.claim(tmp_path, "run.json", ()) as held:
        beat_elsewhere(tmp_path)
        wait_until(held.check_held, seconds=10)
    assert status.last_written(tmp_path).job == "j"


def test_status_needs_no_jax():
    program = "import sys, bsf_jax.jobs.overview, bsf_jax.jobs.schedulers; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"

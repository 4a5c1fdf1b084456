"""Through a real Slurm: `make test-slurm`."""

import os
import signal
import subprocess

import pytest

from bsf_jax.jobs.status import observe
from tests.commands import ANY_MESH, bsf, logged, saved_steps, train_flags, wait_until

pytestmark = pytest.mark.skipif("SLURM_TEST_FOLDER" not in os.environ, reason="needs tests/slurm.sh")


def queue():
    return subprocess.check_output(["squeue", "--noheader", "--format=%i"], text=True).split()


@pytest.fixture(autouse=True)
def in_empty_queue(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    for path in tmp_path.glob("slurm-*.out"):
        print(path.read_text())
    for job in queue():
        subprocess.run(["scancel", job], check=True)


def test_a_sweep_runs_as_an_array(planted_file, tmp_path):
    flags = train_flags(planted_file, tmp_path / "it's a sweep", **ANY_MESH)
    bsf("launch", "slurm", "--processes-per-node=2", "--", "sweep", *flags, "--over=train.learning_rate=0.02,1e38,0.04")
    wait_until(lambda: not queue(), seconds=240, pause=1)
    table = (tmp_path / "it's a sweep/results.csv").read_text()
    assert (table.count("finished"), table.count("failed")) == (2, 1)


def test_a_stopped_task_requeues_itself_and_not_its_array(planted_file, tmp_path):
    flags = train_flags(planted_file, tmp_path, train__tokens=1e9, checkpoint__every_steps=10**8)
    bsf("launch", "slurm", "--", "sweep", *flags, "--over=seed=0,1")
    first, last = tmp_path / "seed=0", tmp_path / "seed=1"
    wait_until(lambda: logged(first) and logged(last), pause=1)
    before = observe(first), observe(last)
    os.kill(before[1].pid, signal.SIGTERM)
    wait_until(lambda: observe(last).job != before[1].job, pause=1)
    assert saved_steps(last) and (observe(first).state, observe(first).job) == ("running", before[0].job)


def test_a_job_saves_and_requeues_before_its_time_limit_and_scancel_ends_it(planted_file, tmp_path):
    run = tmp_path / "run"
    flags = train_flags(planted_file, run, train__tokens=1e9, checkpoint__every_steps=10**8, **ANY_MESH)
    bsf("launch", "slurm", "--processes-per-node=2", "--time=2", "--warning-seconds=40", "--", *flags)
    (step,) = wait_until(lambda: saved_steps(run), pause=1)
    wait_until(lambda: observe(run).state == "stopped")
    wait_until(lambda: observe(run).state == "running" and logged(run)[-1]["step"] > step + 50, seconds=200, pause=1)
    assert f"from step {step:,}" in next(tmp_path.glob("slurm-*.out")).read_text()
    subprocess.run(["scancel", *queue()], check=True)
    wait_until(lambda: not queue(), pause=1)
    assert observe(run).state == "stopped" and saved_steps(run)[-1] > step

import os
import subprocess

import pytest

from bsf_jax.jobs.status import observe
from tests.commands import bsf, saved_steps, start, train_flags, wait_until


@pytest.fixture
def small_disk(tmp_path):
    folder = tmp_path / "disk"
    folder.mkdir()
    if os.geteuid() or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m", "tmpfs", folder]).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_is_named_and_loses_nothing(planted_file, small_disk, tmp_path):
    settings = {"model__num_blocks": 1024, "train__tokens": 128 * 400, "checkpoint__every_steps": 40}
    too_large = train_flags(planted_file, small_disk / "large", **settings | {"model__num_blocks": 8192})
    assert "The run needs" in bsf("train", *too_large, code=2).stderr

    run = small_disk / "run"
    job = start("train", *train_flags(planted_file, run, **settings))
    wait_until(lambda: saved_steps(run))
    room = os.statvfs(small_disk)
    (small_disk / "other").write_bytes(bytes(room.f_bavail * room.f_frsize - 300_000))
    errors = job.communicate(timeout=60)[1]
    assert job.returncode == 74, errors
    assert "the disk is full" in errors.splitlines()[-1] and "Traceback" not in errors
    assert "the disk is full" in observe(run).cause

    (small_disk / "other").unlink()
    assert "Resuming" in bsf("train", *train_flags(planted_file, run, **settings)).stderr
    bsf("train", *train_flags(planted_file, tmp_path / "whole", **settings))
    assert len({(each / "export/dictionary.safetensors").read_bytes() for each in (run, tmp_path / "whole")}) == 1

"""Jobs of several real processes, on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from bsf_jax.analysis import load_dictionary
from bsf_jax.formats.store import Store
from bsf_jax.jobs.status import observe
from bsf_jax.jobs.workdir import Workdir
from bsf_jax.training import train
from bsf_jax.training.checkpoint_export import read_checkpoint
from tests import faults
from tests.commands import (
    ANY_MESH,
    DEFAULT_RECIPE,
    bsf,
    is_gone,
    logged,
    on,
    saved_steps,
    small_recommended,
    start,
    train_flags,
    wait_until,
)

ENDLESS = {"train__tokens": 1e9, "train__dead_after_tokens": 1e4, "checkpoint__every_steps": 10**6, **ANY_MESH}

# As on a TPU pod, the devices give each host another index than the coordinator does.
SWAPPED_BSF = """
import sys
from jax._src.lib import xla_client
from bsf_jax.cli.main import main

original = xla_client.make_cpu_client

def make_cpu_client(*, node_id, num_nodes, **options):
    return original(node_id=num_nodes - 1 - node_id, num_nodes=num_nodes, **options)

xla_client.make_cpu_client = make_cpu_client
sys.exit(main())
"""
FAILING_HOSTS = """
import errno, time
from bsf_jax import errors
from bsf_jax.devices import hosts

def fail(*faults):
    if fault := hosts.my_share(faults)[0]:
        raise fault

hosts._FAREWELL_SECONDS, hosts._COORDINATOR_FAREWELL_SECONDS = 0.2, 2
hosts.join()
for faults in [
    (None, TimeoutError()),
    (None, FileNotFoundError(errno.ENOENT, "Missing")),
    (None, errors.Damaged("Short")),
    (errors.Damaged("Short"), OSError(errno.EIO, "Failed")),
]:
    try:
        hosts.gather(lambda: fail(*faults))
    except Exception as error:
        print(type(error).__name__, errors.exit_code_of(error), flush=True)
if hosts.is_first():
    time.sleep(100)  # stuck, as in a step that the other never takes
hosts.leave(74, "")
"""


def on_two_hosts(program, *arguments):
    """Runs Python code as both hosts of a job. Returns the exit code, output and errors of each."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = os.environ | {"BSF_COORDINATOR": f"127.0.0.1:{probe.getsockname()[1]}", "BSF_PROCESSES": "2"}
    command = [sys.executable, "-c", program, *arguments]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command, env=job | {"BSF_PROCESS_ID": str(i)}, **options) for i in range(2)]
    try:
        outputs = [process.communicate(timeout=200) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(process.returncode, *output) for process, output in zip(processes, outputs, strict=True)]


def assert_same_training(found, expected):
    np.testing.assert_allclose(load_dictionary(found).frames, load_dictionary(expected).frames, atol=1e-4)
    lines = [[(line["step"], line["fvu"]) for line in logged(run) if "fvu" in line] for run in (found, expected)]
    np.testing.assert_allclose(*lines, rtol=1e-4)


@pytest.fixture(scope="module")
def alone(planted_file, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("alone")
    train(small_recommended(planted_file), workdir)
    return workdir


@pytest.mark.long
def test_two_and_four_hosts_train_as_one_does_and_resume_each_other(alone, planted_file, tmp_path):
    """The FVU of every line is compared, so a batch that was repeated or skipped would show."""
    run = tmp_path / "run"
    done = bsf(*on(4, "--json"), *train_flags(planted_file, run, mesh__data=2, mesh__model=2, **DEFAULT_RECIPE))
    assert json.loads(done.stdout)["metrics"]["step"] == 40
    assert_same_training(run, alone)

    shutil.rmtree(run / "export")
    for path in (run / "checkpoints/40").rglob("*process_3/d/*"):  # what one host alone wrote
        path.write_bytes(b"")
    for path in (run / "checkpoints/40").rglob("*process_0/d/*"):
        path.unlink()
    flags = train_flags(planted_file, run, checkpoint__every_minutes=1e-9, **ANY_MESH, **DEFAULT_RECIPE)
    coordinator, first = on_two_hosts(SWAPPED_BSF, "train", *flags)
    assert (coordinator[0], first[0]) == (0, 0), (coordinator, first)
    assert "Going back to step 30" in first[2]
    assert_same_training(run, alone)
    # The hosts voted on the time at step 32, and learnt the result at their next vote.
    assert saved_steps(run) == [36, 40]
    np.testing.assert_array_equal(read_checkpoint(Workdir(run)).frames, load_dictionary(run).frames)


@pytest.mark.usefixtures("without_torch")
def test_a_stream_that_two_hosts_began_goes_on_alike_on_one(tiny_gpt2, text_file, tmp_path):
    stream = {"data__text": text_file, "data__model": tiny_gpt2[0], "data__layer": 1, "data__context_length": 32}
    run, whole = tmp_path / "run", tmp_path / "whole"
    bsf(*on(2), *train_flags("", run, **stream, **ANY_MESH, **DEFAULT_RECIPE))
    shutil.rmtree(run / "export")
    shutil.rmtree(run / "checkpoints/40")
    for workdir in (run, whole):
        train(small_recommended("", **stream), workdir)
    # Hosts pack other windows together, so a few activations round to the next bfloat16.
    lines = [[(line["step"], line["fvu"]) for line in logged(each) if "fvu" in line] for each in (run, whole)]
    np.testing.assert_allclose(*lines, rtol=2e-3)


def test_an_error_keeps_its_kind_across_hosts_and_all_end_with_its_code():
    first, second = on_two_hosts(FAILING_HOSTS)
    assert first[1].splitlines() == ["OSError 74", "BsfError 2", "Damaged 2", "OSError 74"], first
    assert (first[0], second[0]) == (74, 74)


def test_a_signal_to_any_one_host_saves_and_stops_all(planted_file, tmp_path):
    launcher = start(*on(2), *train_flags(planted_file, tmp_path, **ENDLESS, **DEFAULT_RECIPE))
    wait_until(lambda: logged(tmp_path))
    hosts = launcher.children()
    listening = [each.laddr.ip for host in hosts for each in host.net_connections() if each.status == "LISTEN"]
    assert listening and all(address.endswith("127.0.0.1") for address in listening)
    next(host for host in hosts if host.environ()["BSF_PROCESS_ID"] == "1").terminate()
    _, errors = launcher.communicate(timeout=60)
    (step,) = saved_steps(tmp_path)
    assert (launcher.returncode, errors.count(f"was stopped at step {step:,}")) == (75, 1)
    assert (observe(tmp_path).state, observe(tmp_path).step) == ("stopped", step)
    assert all(map(is_gone, hosts))


def test_restarts_are_bounded_and_nothing_outlives_the_launcher(planted_file, tmp_path):
    launcher, seen = start(*on(2, "--restarts=1"), *train_flags(planted_file, tmp_path, **ENDLESS)), []
    for _ in range(2):
        seen.extend(wait_until(lambda: len(new := [c for c in launcher.children() if c not in seen]) == 2 and new))
        seen[-1].kill()
    assert "No restart is left" in launcher.communicate(timeout=60)[1]
    assert launcher.returncode == 1

    launcher = start(*on(2), *train_flags(planted_file, tmp_path, **ENDLESS))
    seen.extend(wait_until(lambda: len(launcher.children()) == 2 and launcher.children()))
    launcher.kill()
    wait_until(lambda: all(map(is_gone, seen)), seconds=20)
    launcher.communicate()


@pytest.mark.long
def test_with_no_launcher_the_others_exit_soon_after_a_kill(planted_file, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = os.environ | {"BSF_COORDINATOR": f"127.0.0.1:{probe.getsockname()[1]}", "BSF_PROCESSES": "2"}
    flags = train_flags(planted_file, tmp_path, **ENDLESS)
    first, second = (start("train", *flags, env=job | {"BSF_PROCESS_ID": str(i)}) for i in range(2))
    wait_until(lambda: logged(tmp_path))
    second.kill()
    killed_at = time.monotonic()
    first.communicate(timeout=60)
    print(f"It exited {time.monotonic() - killed_at:.0f} s later.")
    assert first.returncode not in (0, 2, 3, 75) and second.wait() == -signal.SIGKILL
    assert observe(tmp_path).state in ("failed", "dead")


def test_a_damaged_shard_that_one_host_meets_ends_the_job_with_its_name(store, tmp_path):
    copy = Store(shutil.copytree(store.folder, tmp_path / "store"))
    np.memmap(copy.shard_path(0), np.uint8)[-1000] ^= 1
    done = bsf(*on(2), *train_flags(copy.folder, tmp_path / "run", train__tokens=1e5, **ANY_MESH), code=2)
    assert "shard-000000.safetensors is damaged" in done.stderr and "Traceback" not in done.stderr
    assert "shard-000000.safetensors is damaged" in observe(tmp_path / "run").cause


@pytest.mark.long
@pytest.mark.usefixtures("without_torch")
def test_kills_lose_nothing(tiny_gpt2, texts, tmp_path):
    text = tmp_path / "text.jsonl"
    text.write_text("".join(json.dumps({"text": f"{i} {text}"}) + "\n" for i in range(5) for text in texts))
    landed = faults.inject(tmp_path, tiny_gpt2[0], [text], tokens=50_000, kills=3)
    assert landed["in an export"] == 1 and landed.total() >= 2

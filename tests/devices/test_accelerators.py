"""Which devices a command takes. There is no accelerator here, so the plugin and the hardware are stand-ins."""

import os
import subprocess
import sys
import types

import jax
import pytest
from jax._src import hardware_utils

from bsf_jax.devices import accelerators
from tests.commands import train_flags

WITH_A_GPU = """
import sys
from jax._src import hardware_utils
from bsf_jax.cli.main import main
hardware_utils.has_visible_nvidia_gpu = lambda: True
sys.exit(main())
"""


@pytest.fixture
def environment(monkeypatch):
    """An environment of its own, without the variables that choose devices."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("TPU_", "CUDA_"))}
    variables.pop("JAX_PLATFORMS", None)
    monkeypatch.setattr(os, "environ", variables)
    return variables


def test_a_plugin_that_fails_beside_a_gpu_ends_the_job_with_its_cause(environment, planted_file, tmp_path):
    (tmp_path / "broken_cuda.py").write_text("def initialize():\n    raise RuntimeError('The driver is too old')")
    (tmp_path / "broken-1.dist-info").mkdir()
    (tmp_path / "broken-1.dist-info/METADATA").write_text("Name: broken\nVersion: 1\n")
    (tmp_path / "broken-1.dist-info/entry_points.txt").write_text("[jax_plugins]\nxla_cuda = broken_cuda\n")
    environment["CUDA_VISIBLE_DEVICES"] = "99"  # so that a real GPU does not start either
    command = [sys.executable, "-c", WITH_A_GPU, "train", *train_flags(planted_file, tmp_path / "run")]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    (message,) = done.stderr.splitlines()
    assert done.returncode == 2
    assert "The driver is too old" in message and "JAX_PLATFORMS=cpu" in message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("platform", "cause", "code"),
    [
        ("cuda", "FAILED_PRECONDITION: No visible GPU devices.", 74),
        ("cuda", "INTERNAL: CUDA_ERROR_ECC_UNCORRECTABLE: uncorrectable ECC error encountered", 74),
        ("cuda", "DEADLINE_EXCEEDED: GetKeyValue() timed out", 74),
        ("tpu", "ABORTED: The TPU is already in use by process with pid 7.", 74),
        ("tpu", "UNKNOWN: TPU initialization failed: open(/dev/vfio/0): Device or resource busy", 74),
        ("cuda", "CUDA driver version is insufficient for CUDA runtime version", 2),
        ("cuda", "Backend 'cuda' is not in the list of known backends: ['cpu', 'tpu'].", 2),
        ("tpu", "INTERNAL: Failed to open libtpu.so: libtpu.so: cannot open shared object file", 2),
    ],
)
def test_a_sick_or_busy_device_is_tried_again_and_a_wrong_setup_is_not(
    run, environment, monkeypatch, platform, cause, code
):
    def fail():
        raise RuntimeError(f"Unable to initialize backend '{platform}': {cause} (set JAX_PLATFORMS='' to choose one)")

    monkeypatch.setattr(jax, "default_backend", fail)
    monkeypatch.setattr(type(jax.config), "jax_platforms", f"{platform},cpu")
    found, _, errors = run("train", "--workdir=unused")
    assert found == code
    assert cause.rstrip(".") in errors and "JAX_PLATFORMS=''" not in errors


@pytest.mark.parametrize(("visible", "code"), [("0", 74), ("", 2)])
def test_a_node_that_has_lost_its_gpus_is_tried_again_unless_they_were_hidden(
    run, environment, monkeypatch, visible, code
):
    plugin = types.SimpleNamespace(value="jax_plugins.xla_cuda13")
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: [plugin])
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(type(jax.config), "jax_platforms", "cuda,cpu")
    environment["CUDA_VISIBLE_DEVICES"] = visible
    assert run("train", "--workdir=unused")[0] == code


@pytest.mark.parametrize(("platforms", "is_refused"), [("cuda,cpu", True), ("tpu,cpu", True), ("cpu", False)])
def test_the_cpu_does_not_stand_in_for_a_platform_that_was_asked_for(run, monkeypatch, platforms, is_refused):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    monkeypatch.setattr(type(jax.config), "jax_platforms", platforms)
    code, _, errors = run("train", "--workdir=unused", "--config.model.kk=1")
    assert (code, "accelerators did not start" in errors) == (2, is_refused)


@pytest.mark.parametrize(("platform", "hosts", "is_cached"), [("gpu", 2, False), ("gpu", 1, True), ("tpu", 2, True)])
def test_gpu_hosts_that_compile_together_use_no_cache(monkeypatch, platform, hosts, is_cached):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    monkeypatch.setattr(jax, "process_count", lambda: hosts)
    accelerators.start()
    found = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", True)
    assert found == is_cached


def test_a_one_host_command_takes_only_its_own_tpu_worker(run, environment, monkeypatch, tmp_path):
    (tmp_path / "libtpu.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(hardware_utils, "num_available_tpu_chips_and_device_id", lambda: (4, None))
    run("launch", "slurm", "--dry-run", "--", "--workdir=w", "--config.data.path=x")
    assert "TPU_PROCESS_BOUNDS" not in environment
    run("eval", tmp_path / "missing")
    assert (environment["TPU_PROCESS_BOUNDS"], environment["TPU_CHIPS_PER_PROCESS_BOUNDS"]) == ("1,1,1", "2,2,1")


def test_an_export_leaves_the_accelerators_to_the_run(run, environment, tmp_path):
    environment["JAX_PLATFORMS"] = "cuda"
    run("export", tmp_path / "missing", "--out", tmp_path / "out")
    assert environment["JAX_PLATFORMS"] == "cpu"

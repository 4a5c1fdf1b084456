"""The shipped 27B job, built for devices that are not here."""

import pytest

from benchmarks import absent, large_job
from bsf_jax.config import load_config
from tests.kernels.test_absent_hardware import needs_cuda_compiler


@needs_cuda_compiler
@pytest.mark.parametrize("devices", [8, 64])
def test_it_fits_on_h100s_as_planned(devices):
    found = large_job.measure(devices)
    assert found["compiled (GB)"] < 60
    assert found["planned (GB)"] == pytest.approx(found["compiled (GB)"], rel=0.2)
    assert 1 <= found["operations / twice the weights"] < 1.15


@pytest.mark.parametrize("devices", [8, 64])
def test_its_step_lowers_for_v5p(devices):
    shape = large_job.shape_of(load_config("qwen27b"))
    assert "tpu_custom_call" in absent.lower_for_tpu(shape, 1, devices, "v5p").as_text()

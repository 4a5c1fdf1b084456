"""The whole sharded step at full size, built for devices that are not here."""

import importlib.util
import re

import jax
import pytest

from benchmarks import absent
from benchmarks.common import LARGE, Shape
from bsf_jax.training.plan import plan

needs_cuda_compiler = pytest.mark.skipif(
    importlib.util.find_spec("jax_cuda13_plugin") is None or jax.__version_info__ < (0, 12),
    reason="needs the `compile` extra, under Python 3.12",
)
ANCHORED = {"model.kind": "anchored"}
DICTIONARY_BYTES = 4 * LARGE.G * LARGE.b * LARGE.d


@pytest.mark.parametrize("kind", absent.TPU_KINDS)
def test_the_step_lowers_for_tpu(kind):
    assert "tpu_custom_call" in absent.lower_for_tpu(LARGE, 2, 4, kind).as_text()


@pytest.mark.parametrize("function", ["initial_state", "step", "revive"])
def test_anchored_blocks_lower_for_tpu(function):
    text = absent.lower_for_tpu(LARGE, 2, 4, "v5p", function, config="recommended", **ANCHORED).as_text()
    assert ("tpu_custom_call" in text) == (function != "initial_state")


def test_a_step_that_gathers_evidence_lowers_for_tpu():
    lowered = absent.lower_for_tpu(LARGE, 2, 4, "v5e", "observing_step", **{"model.adaptive": True})
    assert "tpu_custom_call" in lowered.as_text()


@needs_cuda_compiler
@pytest.mark.parametrize(
    ("shape", "data", "model", "config"),
    [
        (LARGE, 1, 1, "base"),
        (LARGE, 2, 4, "base"),
        (LARGE._replace(G=16384, b=8, k=16), 2, 4, "recommended"),
        (Shape(1000, 896, 5000, 3, 7), 1, 2, "base"),
        (Shape(512, 2304, 8192, 8, 16), 1, 1, "base"),
    ],
)
def test_the_step_compiles_for_h100_without_spills_and_as_planned(monkeypatch, capfd, shape, data, model, config):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    trainer = absent.h100_trainer(shape, data, model, config=config)
    program = absent.trace(trainer).lower().compile().as_text()
    spills = re.findall(r"(\d+) bytes spill stores", "".join(capfd.readouterr()))
    assert program.count('"mosaic_gpu_v2"') >= 7  # energy, two selections, two projections, combine, accumulate, update
    assert set(spills) == {"0"}
    settings = {"data.width": shape.d, "mesh.data": data, "mesh.model": model}
    planned = plan(shape.config(config, **settings), "h100")
    assert planned["step_bytes"] == pytest.approx(absent.most_bytes_per_device(trainer), rel=0.2)


@needs_cuda_compiler
def test_the_steps_with_anchors_compile_for_h100_without_spills(monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    compiled = absent.compile_for_h100(LARGE._replace(G=16384, b=8, k=16), 2, 4, config="recommended", **ANCHORED)
    assert compiled.as_text().count('"mosaic_gpu_v2"') >= 7
    assert set(re.findall(r"(\d+) bytes spill stores", "".join(capfd.readouterr()))) == {"0"}


@needs_cuda_compiler
def test_starting_takes_less_memory_than_a_step():
    assert absent.bytes_per_device(absent.compile_for_h100(LARGE, 1, 1, "initial_state")) < 3 * DICTIONARY_BYTES


@needs_cuda_compiler
@pytest.mark.parametrize("kind", ["group_lasso", "batch_topk", "sae"])
def test_the_other_kinds_compile_for_h100(kind):
    shape = Shape(1024, 1024, 16384, 1 if kind == "sae" else 4, 16)
    assert absent.compile_for_h100(shape, 1, 2, **{"model.kind": kind}).as_text().count('"mosaic_gpu_v2"') >= 7


@needs_cuda_compiler
@pytest.mark.parametrize("function", ["step", "revive", "score", "observing_step"])
def test_no_device_holds_the_dictionary_and_only_activations_cross_the_model_axis(function):
    compiled = absent.compile_for_h100(LARGE, 1, 8, function, **{"model.adaptive": function == "observing_step"})
    assert absent.bytes_per_device(compiled) < DICTIONARY_BYTES
    assert absent.largest_transfers(compiled)["model"] == LARGE.B * LARGE.d


@needs_cuda_compiler
def test_a_review_sends_only_the_blocks_that_it_may_split():
    compiled = absent.compile_for_h100(LARGE, 1, 8, "review", **{"model.adaptive": True})
    assert absent.bytes_per_device(compiled) < DICTIONARY_BYTES
    assert absent.largest_transfers(compiled)["model"] == (8 + LARGE.G // 32) * LARGE.b * LARGE.d

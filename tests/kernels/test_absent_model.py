"""A large model's capture at full size, built for devices that are not here."""

import importlib.util

import pytest

from benchmarks import absent_model
from benchmarks.absent_model import LLAMA_8B, QWEN_27B

needs_cuda_compiler = pytest.mark.skipif(
    importlib.util.find_spec("jax_cuda13_plugin") is None, reason="needs the `compile` extra, under Python 3.12"
)
H100_BYTES = 80e9


def test_the_capture_lowers_for_tpu_with_no_library_calls():
    programs = absent_model.lower_for_tpu(absent_model.without_weights(QWEN_27B), 31, 4, 1024)
    assert len(programs) == 3  # the embedding, and a layer of each kind
    for program in programs[1:]:
        assert "dot_general" in program.as_text()
        assert "triangular_solve" not in program.as_text()
        assert "x17408xbf16>" in program.as_text()


@pytest.mark.parametrize(("config", "index"), [(QWEN_27B, 0), (QWEN_27B, 3), (LLAMA_8B, 0)])
def test_the_shapes_are_those_of_transformers(config, index):
    torch = pytest.importorskip("torch")
    import transformers

    text = absent_model.without_weights(config).config
    with torch.device("meta"):
        tensors = transformers.AutoModel.from_config(text).state_dict()
    expected = {name: tensor.shape for name, tensor in tensors.items() if name.startswith(f"layers.{index}.")}
    assert absent_model.stored_shapes(text, index) == expected


@needs_cuda_compiler
@pytest.mark.parametrize("context_length", [128, 1024])
def test_the_capture_fits_on_eight_h100s_and_is_as_planned(context_length):
    found = absent_model.measure_on_h100(absent_model.without_weights(QWEN_27B), 31, 8, context_length)
    total = found["weight_bytes"] + found["working_bytes"]
    assert total < 0.1 * H100_BYTES  # the rest is for the dictionary
    assert found["planned_weight_bytes"] + found["planned_working_bytes"] == pytest.approx(total, rel=0.2)
    assert 1 <= found["operations"] / found["twice_the_parameters"] < 1.15
    assert found["planned_operations"] == pytest.approx(found["operations"], rel=0.2)


@needs_cuda_compiler
@pytest.mark.parametrize(
    ("config", "layer", "context_length"), [(QWEN_27B, 31, 128), (QWEN_27B, 31, 1024), (LLAMA_8B, 15, 8192)]
)
def test_each_formula_holds_on_one_h100(config, layer, context_length):
    found = absent_model.measure_on_h100(absent_model.without_weights(config), layer, 1, context_length)
    for name in ("weight_bytes", "working_bytes", "operations"):
        assert found[f"planned_{name}"] == pytest.approx(found[name], rel=0.2)

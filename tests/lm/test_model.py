import json
import os
import shutil

import numpy as np
import pytest

from bsf_jax import lm
from bsf_jax.corpus.special_tokens import delimiters_of
from bsf_jax.errors import BsfError
from tests.helpers import hf_residual, worst_token_error

TOKENS = np.random.default_rng(0).integers(0, 300, (3, 21))


@pytest.mark.parametrize(
    "options",
    [
        {"scale_attn_by_inverse_layer_idx": True, "activation_function": "gelu", "n_inner": 40},
        {"scale_attn_weights": False, "activation_function": "relu", "layer_norm_epsilon": 1e-2},
    ],
)
def test_config_options_match_transformers(save_gpt2, options):
    folder, reference = save_gpt2(**options)
    assert worst_token_error(lm.load(folder).residual(TOKENS, 2), hf_residual(reference, TOKENS, 2)) < 1e-5


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "EleutherAI/pythia-70m-deduped", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_real_models_match_transformers(name):
    """Pythia's attention scores are so large that float32 alone moves a token by 5e-4, so float64 is the judge."""
    import transformers

    model = lm.load(name, backend="jax")
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").eval()
    sentences = (f"{month} has {days} days, and then it ends." for month in ("March", "June") for days in (28, 30, 31))
    text = model.repository.tokenizer(" ".join(sentences))["input_ids"]
    tokens = [[*delimiters_of(model.repository).opening, *text]]
    layers = model.num_layers // 2, model.num_layers - 1
    rounded = [hf_residual(reference, tokens, layer) for layer in layers]
    for layer, ours, theirs in zip(layers, model.residuals(tokens, layers), rounded, strict=True):
        exact = hf_residual(reference.double(), tokens, layer)
        assert worst_token_error(np.asarray(ours), exact) < max(1e-4, 3 * worst_token_error(theirs, exact))


def test_bfloat16_is_close(tiny_gpt2):
    folder, reference = tiny_gpt2
    error = worst_token_error(lm.load(folder, dtype="bfloat16").residual(TOKENS, 2), hf_residual(reference, TOKENS, 2))
    assert 1e-4 < error < 3e-2


@pytest.mark.parametrize(("platform", "dtype"), [("cpu", "float32"), ("gpu", "bfloat16"), ("tpu", "bfloat16")])
def test_auto_is_bfloat16_on_an_accelerator(tiny_gpt2, monkeypatch, platform, dtype):
    monkeypatch.setattr("jax.default_backend", lambda: platform)
    assert lm.load(tiny_gpt2[0], dtype="auto").dtype == dtype


@pytest.mark.parametrize("platform", ["tpu", "gpu"])
def test_torch_uses_the_cpu_beside_idle_accelerators_only_when_asked_to(tmp_path, monkeypatch, platform):
    (tmp_path / "config.json").write_text('{"model_type": "phi"}')
    monkeypatch.setattr("jax.default_backend", lambda: platform)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    with pytest.raises(BsfError, match=f"cannot use the host's {platform.upper()}s"):
        lm.load(tmp_path)
    assert lm.load(tmp_path, dtype="auto", backend="torch").dtype == "float32"
    assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_generation_ends_at_a_token_of_the_generation_config(tiny_gpt2, tmp_path, backend):
    prompt = TOKENS[:1, :5]
    (unbounded,) = lm.load(tiny_gpt2[0], backend=backend).generate(prompt, 6, temperature=5.0)
    folder = shutil.copytree(tiny_gpt2[0], tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [0, unbounded[3]]}))
    assert lm.load(folder, backend=backend).generate(prompt, 6, temperature=5.0) == [unbounded[:3]]


def test_positions_that_skip_are_refused(tiny_gpt2):
    with pytest.raises(BsfError, match="count up from 0"):
        lm.load(tiny_gpt2[0]).packed_activations([[5, 6, 7]], [[0, 2, -1]], [0])


def test_logits_of_packed_rows_and_a_cotangent_of_another_shape_are_refused(tiny_gpt2):
    model = lm.load(tiny_gpt2[0])
    with pytest.raises(BsfError, match="one window in each row"):
        model.run(lm.Tokens(np.array([[5, 6, 7]]), np.array([[0, 1, 0]])), [lm.LOGITS])
    with pytest.raises(BsfError, match="A cotangent must have the shape"):
        model.pull_back(lm.Tokens.from_mask(TOKENS), {lm.Place(0): np.ones(3)}, [lm.Place(0)])


def test_later_layers_are_never_run(save_gpt2):
    folder, reference = save_gpt2(lambda model: model.transformer.h[2].mlp.c_fc.weight.fill_(np.nan))
    assert worst_token_error(lm.load(folder).residual(TOKENS, 1), hf_residual(reference, TOKENS, 1)) < 1e-5


def test_local_revision_follows_the_weights(save_gpt2, tiny_gpt2):
    tuned, _ = save_gpt2(lambda model: model.transformer.h[0].mlp.c_fc.weight.mul_(1.01))
    revisions = [lm.load(folder).repository.revision for folder in (tiny_gpt2[0], save_gpt2()[0], tuned)]
    assert revisions[0] == revisions[1] != revisions[2]


@pytest.mark.parametrize(
    ("tokens", "layer", "message"),
    [
        (TOKENS, 3, "layers 0 to 2"),
        (TOKENS, -1, "layers 0 to 2"),
        (TOKENS[0], 1, "shape"),
        (TOKENS + 1000, 1, "between 0 and"),
        (np.zeros((1, 65), int), 1, "too long"),
    ],
)
def test_bad_requests_are_refused(tiny_gpt2, tokens, layer, message):
    with pytest.raises(BsfError, match=message):
        lm.load(tiny_gpt2[0]).residual(tokens, layer)


def test_truncated_weights_are_refused(tiny_gpt2, tmp_path):
    weights = shutil.copytree(tiny_gpt2[0], tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(BsfError, match="truncated"):
        lm.load(weights.parent).residual(TOKENS, 0)


def test_both_back_ends_count_the_same_cost(tiny_gpt2):
    """JAX counts only the matrices. PyTorch counts the biases and norms too."""
    ours, theirs = (lm.load(tiny_gpt2[0], backend=backend).cost(layer=2, devices=1) for backend in ("jax", "torch"))
    assert theirs[0] == 4 * tiny_gpt2[1].num_parameters()
    assert ours == pytest.approx(theirs, rel=0.05)

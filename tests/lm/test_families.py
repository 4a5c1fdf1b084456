"""Each family against transformers, on tiny random models."""

import functools
import json

import jax
import numpy as np
import pytest
import torch
import transformers

from bsf_jax import lm
from bsf_jax.errors import BsfError
from tests.helpers import hf_residual, relative_error, worst_token_error

TOKENS = np.random.default_rng(0).integers(3, 90, (3, 21))
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": 90}
GROUPED = {"num_key_value_heads": 2}
ROPE = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 16}
GEMMA = GROUPED | {"head_dim": 16, "query_pre_attn_scalar": 12, "sliding_window": 5}
GEMMA_3 = GEMMA | {
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 8.0},
    },
}
IN_JAX = {
    "gpt2": ("gpt2", {}),
    "neox": ("gpt_neox", {"rope_parameters": {"partial_rotary_factor": 0.5}}),
    "neox-serial": ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "hidden_act": "gelu_fast"}),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 12, "tie_word_embeddings": True}),
    "llama3": (
        "llama",
        GROUPED | {"rope_parameters": ROPE | {"rope_type": "llama3", "low_freq_factor": 0.5, "high_freq_factor": 2.0}},
    ),
    "llama-dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
    "mistral": ("mistral", {"num_key_value_heads": 1, "sliding_window": 6}),
    "qwen2": ("qwen2", GROUPED | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
    "qwen3-yarn": ("qwen3", GROUPED | {"head_dim": 16, "rope_parameters": ROPE | {"rope_type": "yarn"}}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA_3),
}
HYBRID = GROUPED | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
IN_TORCH = {"qwen3.5": ("qwen3_5_text", HYBRID), "phi": ("phi", {})}


def randomised(model):
    with torch.no_grad():
        for parameter in model.parameters():  # biases and norms too, which start at 0 and 1
            parameter += 0.15 * torch.randn_like(parameter)
    return model.eval()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(case):
        family, options = (IN_JAX | IN_TORCH)[case]
        torch.manual_seed(0)
        ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "max_position_embeddings": 64}
        config = transformers.AutoConfig.for_model(family, **SIZES, **ids, **options)
        reference = randomised(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
        reference.save_pretrained(folder := tmp_path_factory.mktemp("model"), max_shard_size="20KB")
        return folder, reference

    return save


def hf_logits(reference, tokens):
    with torch.no_grad():
        return reference(torch.as_tensor(tokens)).logits.numpy()


@pytest.mark.parametrize("case", IN_JAX | IN_TORCH)
def test_every_layer_and_the_logits(saved, case):
    folder, reference = saved(case)
    model = lm.load(folder)
    assert model.backend == ("jax" if case in IN_JAX else "torch")
    for layer, found in enumerate(model.residuals(TOKENS, [0, 1, 2])):
        assert worst_token_error(found, hf_residual(reference, TOKENS, layer)) < 2e-5
    assert relative_error(model.logits(TOKENS), hf_logits(reference, TOKENS)) < 2e-5


@pytest.mark.parametrize("case", IN_JAX | IN_TORCH)
def test_padding_on_either_side_changes_nothing(saved, case):
    folder, reference = saved(case)
    spans = [slice(0, 21), slice(7, 21), slice(0, 12)]
    mask = np.array([np.isin(np.arange(21), np.arange(21)[span]) for span in spans])
    found = np.asarray(lm.load(folder).residual(TOKENS, 2, mask))
    for row, span in enumerate(spans):
        assert worst_token_error(found[row, span], hf_residual(reference, TOKENS[row : row + 1, span], 2)[0]) < 2e-5


def packed_positions(rows, length):
    """`rows` gives the lengths of each row's windows."""
    counted = [[position for window in row for position in range(window)] for row in rows]
    return np.array([row + [-1] * (length - len(row)) for row in counted])


@pytest.mark.parametrize("case", ["gpt2", "gemma2", "qwen3.5", "phi"])
def test_each_window_of_a_packed_row_is_as_if_alone(saved, case):
    folder, reference = saved(case)
    rows = [[9, 1, 2, 9], [21], [], [3, 12]]
    tokens = np.random.default_rng(0).integers(3, 90, (4, 21))
    model = lm.load(folder)
    (found,) = model.packed_residuals(tokens, packed_positions(rows, 21), [2])
    assert (found.dtype, np.isfinite(found).all()) == (np.float32, True)
    if model.backend == "jax":
        assert [shard.data.shape for shard in found.addressable_shards] == [(1, 21, 32)] * 4
    for row, lengths in enumerate(rows):
        for end, length in zip(np.cumsum(lengths), lengths, strict=True):
            expected = hf_residual(reference, tokens[row : row + 1, end - length : end], 2)[0]
            assert worst_token_error(np.asarray(found)[row, end - length : end], expected) < 2e-5


@pytest.mark.parametrize(("case", "backend"), [("gemma2", "jax"), ("gemma2", "torch"), ("qwen3.5", "torch")])
def test_a_replaced_residual_goes_on_to_the_logits(saved, case, backend):
    folder, reference = saved(case)
    residual = np.random.default_rng(1).standard_normal((3, 21, 32), np.float32)
    for layer in (1, 2):
        with reference.model.layers[layer].register_forward_hook(lambda *_: torch.tensor(residual)):
            expected = hf_logits(reference, TOKENS)
        assert (
            relative_error(lm.load(folder, backend=backend).logits(TOKENS, replace=(layer, residual)), expected) < 2e-5
        )


@pytest.mark.parametrize("case", ["gpt2", "gemma3", "qwen3.5"])
def test_generation_matches_passes_over_the_whole_text(saved, case):
    folder, reference = saved(case)
    model, prompts = lm.load(folder), [TOKENS[0, :9].tolist(), TOKENS[1, :4].tolist()]
    shift = np.random.default_rng(0).standard_normal(32, np.float32)
    edit = lm.Edit(1, lambda residual, ids: residual + shift * (ids % 2)[..., None])
    blocks = next(child for child in reference.base_model.children() if isinstance(child, torch.nn.ModuleList))
    for prompt, found in zip(prompts, model.generate(prompts, 6, edit), strict=True):
        text = list(prompt)
        with blocks[1].register_forward_hook(
            lambda _m, _i, out, text=text: torch.tensor(edit.function(out.numpy(), np.array([text]))).float()
        ):
            while len(text) < len(prompt) + 6 and (token := hf_logits(reference, [text])[0, -1].argmax()) != 2:
                text.append(int(token))
        assert found == text[len(prompt) :]
    samples = [model.generate(prompts, 6, temperature=2.0, seed=seed) for seed in (0, 0, 1)]
    assert samples[0] == samples[1] != samples[2]


def test_the_text_of_a_multimodal_gemma(tmp_path):
    vision = SIZES | {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=SIZES | GEMMA_3, vision_config=vision, mm_tokens_per_image=4)
    reference = randomised(transformers.Gemma3ForConditionalGeneration(config))
    reference.save_pretrained(tmp_path)
    ours, theirs = (lm.load(tmp_path, backend=backend) for backend in ("jax", "torch"))
    assert relative_error(ours.logits(TOKENS), hf_logits(reference, TOKENS)) < 2e-5
    assert worst_token_error(theirs.residual(TOKENS, 1), np.asarray(ours.residual(TOKENS, 1))) < 2e-5


def test_an_encoder_runs_and_has_no_logits(tmp_path):
    reference = randomised(transformers.BertModel(transformers.BertConfig(**SIZES)))
    reference.save_pretrained(tmp_path)
    model = lm.load(tmp_path)
    expected = reference(torch.tensor(TOKENS), output_hidden_states=True).hidden_states[2].detach().numpy()
    assert worst_token_error(model.residual(TOKENS, 1), expected) < 2e-5
    with pytest.raises(BsfError, match="does not predict"):
        model.logits(TOKENS)


def test_weights_are_sharded_and_later_files_are_never_opened(saved, tmp_path):
    folder, reference = saved("llama3")
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {file for name, file in files.items() if "embed" in name or "layers.0." in name}
    for name in {*needed, "config.json", "model.safetensors.index.json"}:
        (tmp_path / name).symlink_to(folder / name)
    assert len(needed) < len(set(files.values()))
    model = lm.load(tmp_path)
    assert worst_token_error(model.residual(TOKENS, 0), hf_residual(reference, TOKENS, 0)) < 2e-5
    matrices = [weight for weight in jax.tree.leaves((model._layers, model._embedding)) if weight.ndim == 2]
    assert {weight.size // weight.addressable_shards[0].data.size for weight in matrices} == {4}


@pytest.mark.parametrize(
    ("case", "change", "named"),
    [
        ("gpt2", {"activation_function": "mish"}, "mish"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"attn_logit_softcapping": 9.0}, "attn_logit_softcapping"),
        ("mistral", {"quantization_config": {"quant_method": "awq"}}, "quantized"),
        ("qwen3-yarn", {"rope_parameters": ROPE | {"rope_type": "yarn", "mscale": 2.0}}, "mscale"),
        ("llama3", {"rope_parameters": {"rope_type": "proportional", "rope_theta": 9.0}}, "proportional"),
        ("phi", {}, "phi family"),
    ],
)
def test_what_jax_lacks_is_refused_there_and_goes_to_torch(saved, tmp_path, case, change, named):
    config = json.loads((saved(case)[0] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(BsfError, match=named):
        lm.load(tmp_path, backend="jax")
    assert lm.load(tmp_path).backend == "torch"


def test_remote_code_runs_only_when_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (tmp_path / "own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class OwnConfig(transformers.LlamaConfig):\n    model_type = 'own'\n"
    )
    config = SIZES | {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(BsfError, match="trust-remote-code"):
        lm.load(tmp_path)
    assert not (tmp_path / "ran").exists()
    assert lm.load(tmp_path, trust_remote_code=True).backend == "torch"
    assert (tmp_path / "ran").exists()

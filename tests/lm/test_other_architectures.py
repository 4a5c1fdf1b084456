"""Models that are not plain decoders: other options and files, other last layers, and no head for tokens."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from bsf_jax import lm
from bsf_jax.errors import BsfError
from bsf_jax.formats.dictionary import write_dictionary
from bsf_jax.formats.site import Site
from bsf_jax.torch.sites import find_sublayers, some_tokens
from tests.helpers import random_dictionary, relative_error, worst_token_error

TOKENS = np.random.default_rng(0).integers(3, 90, (1, 9))
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4, "vocab_size": 90}
GEMMA_4 = {"head_dim": 8, "global_head_dim": 8, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 90}


def save(folder, family, auto=transformers.AutoModelForCausalLM, seed=0, **options):
    torch.manual_seed(seed)
    ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    model = auto.from_config(transformers.AutoConfig.for_model(family, **SIZES | ids | options)).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # norms too, which start at 1
            parameter += 0.15 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def change_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@torch.no_grad()
def after_layer_1(model, tokens=TOKENS):
    return model(torch.tensor(tokens), output_hidden_states=True).hidden_states[2].numpy()


def error_against_transformers(folder):
    expected = after_layer_1(transformers.AutoModelForCausalLM.from_pretrained(folder))
    return worst_token_error(np.asarray(lm.load(folder).residual(TOKENS, 1)), expected)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "llama", "is_causal": False}, "is_causal=False"),
        ({"model_type": "gpt2", "is_causal": None}, "is_causal=None"),
        ({"model_type": "gemma3", "is_causal": False}, "is_causal=False"),
        ({"model_type": "qwen3_5", "text_config": {"is_causal": False}}, "is_causal=False"),
        ({"model_type": "gpt_neox", "head_dim": 32}, "head_dim=32"),
        ({"model_type": "llama", "sliding_window": 4}, "sliding_window=4"),
    ],
)
def test_a_field_that_transformers_reads_without_declaring_it_goes_to_torch(tmp_path, config, named):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(BsfError, match=named):
        lm.load(tmp_path, backend="jax")
    assert lm.load(tmp_path).backend == "torch"


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gpt2", "n_ctx": 1024, "task_specific_params": {}, "gradient_checkpointing": False},
        {"model_type": "gpt_neox", "rotary_pct": 0.25, "rotary_emb_base": 10000, "attention_probs_dropout_prob": 0},
        {"model_type": "llama", "is_llama_config": True, "rope_interleaved": False, "unsloth_fixed": True},
        {"model_type": "llama", "is_causal": True, "sliding_window": None, "layer_types": ["full_attention"] * 32},
        {"model_type": "llama", "sliding_window": 4096, "max_position_embeddings": 4096},
        {"model_type": "mistral", "attention_bias": False, "_attn_implementation_autoset": True},
        {"model_type": "qwen2", "use_mrope": False, "sliding_window": 32768, "use_sliding_window": False},
        {"model_type": "qwen3", "rope_scaling": None, "attn_implementation": "flash_attention_2"},
        {"model_type": "gemma2", "hidden_act": "gelu", "cache_implementation": "hybrid", "sliding_window_size": 4096},
        {"model_type": "gemma3_text", "rope_local_base_freq": 10000, "sliding_window_pattern": 6},
        {"model_type": "gemma3", "hidden_size": 2560, "eos_token_id": [1, 106], "mm_tokens_per_image": 256},
        {"model_type": "qwen3_5", "text_config": {"mtp_num_hidden_layers": 1, "mamba_ssm_dtype": "float32"}},
    ],
)
def test_the_extra_fields_of_published_configs_stay_in_jax(tmp_path, config):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert lm.load(tmp_path, backend="jax").backend == "jax"


@pytest.mark.parametrize(
    ("family", "auto", "options"),
    [
        ("llama", transformers.AutoModelForCausalLM, {"is_causal": False}),
        ("convbert", transformers.AutoModel, {"embedding_size": 32}),  # its convolution reads padding, masked or not
    ],
)
def test_windows_whose_tokens_see_later_ones_are_packed_as_if_alone(tmp_path, family, auto, options):
    reference = save(tmp_path, family, auto, **options)
    model = lm.load(tmp_path)
    windows = [TOKENS, TOKENS[:, 2:8]]
    (found,) = model.packed_activations(np.hstack(windows), [[*range(9), *range(6)]], [1])
    assert worst_token_error(found, np.hstack([after_layer_1(reference, window) for window in windows])) < 2e-5
    assert not model.predicts


def test_an_adapter_beside_the_weights_is_applied_and_makes_another_model(tmp_path, monkeypatch):
    import peft

    plain = save(tmp_path / "plain", "llama")
    folder = shutil.copytree(tmp_path / "plain", tmp_path / "adapted")
    adapted = peft.get_peft_model(plain, peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    adapted.save_pretrained(folder)
    model, without = lm.load(folder), lm.load(tmp_path / "plain")
    assert worst_token_error(model.residual(TOKENS, 1), after_layer_1(adapted)) < 2e-5
    assert worst_token_error(np.asarray(without.residual(TOKENS, 1)), after_layer_1(adapted)) > 1e-2
    assert model.repository.revision != without.repository.revision
    assert model.fingerprint(1) != without.fingerprint(1)

    adapted.save_pretrained(tmp_path / "alone")
    with pytest.raises(BsfError, match="only an adapter"):
        lm.load(tmp_path / "alone")
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name != "peft")
    with pytest.raises(BsfError, match="Install peft"):
        lm.load(folder)


def test_of_two_sets_of_weights_the_one_that_transformers_takes_is_read(tmp_path):
    folder = tmp_path / "model"
    save(tmp_path / "first", "llama").save_pretrained(folder, max_shard_size="20KB")
    save(tmp_path / "second", "llama", seed=1)
    shutil.copy(tmp_path / "second" / "model.safetensors", folder)
    assert error_against_transformers(folder) < 2e-5

    shutil.copy(tmp_path / "first" / "model.safetensors", folder / "tuned.safetensors")
    change_config(folder, transformers_weights="tuned.safetensors")
    assert error_against_transformers(folder) < 2e-5
    assert lm.load(folder).fingerprint(1) == lm.load(tmp_path / "first").fingerprint(1)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma4_text", GEMMA_4 | {"num_key_value_heads": 2}),  # it has a norm of another width
        ("olmo", {}),  # its norm has no weights
        ("nanochat", {"final_logit_softcapping": None}),  # its final norm is also its first
        ("cohere", {}),  # its norm centres, and it scales the logits
    ],
)
def test_the_logit_lens_is_that_of_the_final_norm_wherever_it_lies(tmp_path, family, options):
    save(tmp_path, family, **options)
    model = lm.load(tmp_path)
    x = np.random.default_rng(1).standard_normal((1, 1, 32), np.float32) + 1
    logits = model.logits(TOKENS[:, :1], replace=(2, x))[0, 0]
    found = model.unembedding() @ x[0, 0]
    assert relative_error(found / np.linalg.norm(found), logits / np.linalg.norm(logits)) < 1e-4


def test_a_model_that_does_more_before_its_head_has_no_logit_lens(tmp_path):
    save(tmp_path, "bert", is_decoder=True)
    with pytest.raises(BsfError, match="no logit lens"):
        lm.load(tmp_path).unembedding()


def test_a_list_of_parts_is_not_taken_for_the_layers(tmp_path):
    save(tmp_path, "xlm")  # it keeps a list of attentions, and another of MLPs
    with pytest.raises(BsfError, match="not the residual stream"):
        lm.load(tmp_path).residual(TOKENS, 0)


def test_the_mlp_of_a_real_model_is_found_in_bfloat16():
    """In its later layers, the norms of this model's special tokens are so large that rounding hides the rest."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16")
    layer = model.model.layers[20]
    found = find_sublayers(layer, lambda: model(some_tokens(model.config.vocab_size)))
    assert found == {"attention": layer.self_attn, "mlp": layer.mlp}
    with pytest.raises(BsfError, match="Rounding hides"):
        find_sublayers(layer, lambda: model(torch.arange(1, 9)[None]))


def test_attention_is_the_sublayer_that_reads_other_tokens_even_if_it_runs_second():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.pointwise = torch.nn.Linear(8, 8)
            self.mixing = torch.nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, x):
            return x + self.pointwise(x) + self.mixing(x, x, x)[0]

    torch.manual_seed(0)
    layer, x = Layer(), torch.randn(1, 6, 8)
    assert find_sublayers(layer, lambda: layer(x)) == {"attention": layer.mixing, "mlp": layer.pointwise}


@pytest.mark.parametrize("backend", ["jax", "torch"])
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("auto", [transformers.AutoModelForSequenceClassification, transformers.AutoModel])
def test_a_model_with_no_head_for_tokens_gives_activations_alone(tmp_path, auto, is_tied, backend):
    reference = save(tmp_path, "llama", auto, tie_word_embeddings=is_tied)
    model = lm.load(tmp_path, backend=backend)
    assert worst_token_error(np.asarray(model.residual(TOKENS, 1)), after_layer_1(reference)) < 2e-5
    assert not model.predicts
    for call in (
        lambda: model.logits(TOKENS),
        lambda: model.next_logits(TOKENS),
        lambda: model.gradient(TOKENS, [5], 1),
        lambda: model.generate(TOKENS, 1),
        model.unembedding,
    ):
        with pytest.raises(BsfError, match="no head for tokens"):
            call()


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_a_config_that_names_no_class_predicts_if_the_weights_have_a_head(tmp_path, backend):
    save(tmp_path, "llama")
    change_config(tmp_path, architectures=None)
    assert lm.load(tmp_path, backend=backend).predicts
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    del tensors["lm_head.weight"]
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    assert not lm.load(tmp_path, backend=backend).predicts


def test_a_tied_reward_model_is_evaluated_and_encoded_without_a_head(tmp_path, run, tiny_gpt2, text_file):
    folder = tmp_path / "model"
    sizes = {"vocab_size": 400, "num_labels": 1, "tie_word_embeddings": True}
    save(folder, "llama", transformers.AutoModelForSequenceClassification, **sizes)
    transformers.AutoTokenizer.from_pretrained(tiny_gpt2[0]).save_pretrained(folder)
    dictionary = dataclasses.replace(random_dictionary(width=32), site=Site(str(folder), "", 1, 32))
    write_dictionary(tmp_path / "dictionary", dictionary)
    flags = tmp_path / "dictionary", "--text", text_file, "--tokens=256", "--json"

    code, output, _ = run("eval", *flags)
    (row,) = json.loads(output)["dictionaries"]
    assert code == 0 and row["fvu"] > 0 and not [name for name, value in row.items() if "loss" in name and value]
    code, output, _ = run("encode", *flags, "--out", tmp_path / "codes")
    assert code == 0 and "no head for tokens" in output

"""Each architecture against transformers, on tiny random models."""

import contextlib
import copy
import functools
import json

import jax
import numpy as np
import pytest
import torch
import transformers

from bsf_jax import lm
from bsf_jax.errors import BsfError
from bsf_jax.lm import decoder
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
HYBRID = GROUPED | {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "rope_parameters": {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1], "mrope_interleaved": True},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 12, "linear_num_key_heads": 2, "linear_num_value_heads": 6},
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
    "qwen3.5": ("qwen3_5_text", HYBRID),
}
IN_TORCH = {"qwen3.5-torch": IN_JAX["qwen3.5"], "phi": ("phi", {})}
# OPT joins the first two axes inside a layer. Granite scales what its sublayers give.
OTHERS = {"opt": ("opt", {"ffn_dim": 48}), "granite": ("granite", {"residual_multiplier": 0.5})}


def load(saved, case):
    return lm.load(saved(case)[0], backend="torch" if case.endswith("-torch") else "auto")


def randomised(model):
    with torch.no_grad():
        for name, parameter in model.named_parameters():  # biases and norms too, which start at 0 and 1
            parameter += 0.15 * torch.randn_like(parameter)
            if name.endswith("A_log"):  # so that some heads remember for hundreds of tokens, and others for one
                parameter.copy_(torch.linspace(-6, 2, len(parameter)))
    return model.eval()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(case):
        family, options = (IN_JAX | IN_TORCH | OTHERS)[case]
        torch.manual_seed(0)
        ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "max_position_embeddings": 2048}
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
    reference = saved(case)[1]
    model = load(saved, case)
    assert model.backend == ("jax" if case in IN_JAX else "torch")
    for layer, found in enumerate(model.residuals(TOKENS, [0, 1, 2])):
        assert worst_token_error(found, hf_residual(reference, TOKENS, layer)) < 2e-5
    assert relative_error(model.logits(TOKENS), hf_logits(reference, TOKENS)) < 2e-5


@pytest.mark.parametrize("case", IN_JAX | IN_TORCH)
def test_padding_on_either_side_changes_nothing(saved, case):
    reference = saved(case)[1]
    spans = [slice(0, 21), slice(7, 21), slice(0, 12)]
    mask = np.array([np.isin(np.arange(21), np.arange(21)[span]) for span in spans])
    found = np.asarray(load(saved, case).residual(TOKENS, 2, mask))
    for row, span in enumerate(spans):
        assert worst_token_error(found[row, span], hf_residual(reference, TOKENS[row : row + 1, span], 2)[0]) < 2e-5


def packed_positions(rows, length):
    """`rows` gives the lengths of each row's windows."""
    counted = [[position for window in row for position in range(window)] for row in rows]
    return np.array([row + [-1] * (length - len(row)) for row in counted])


@pytest.mark.parametrize(
    ("case", "rows"),
    [
        ("gpt2", [[9, 1, 2, 9], [21], [], [3, 12]]),
        ("qwen3.5-torch", [[9, 1, 2, 9], [21], [], [3, 12]]),
        ("gemma2", [[1300], [255, 2, 600, 300], [], [512, 9]]),  # more blocks of queries than stages
        ("qwen3.5", [[300], [63, 1, 2, 62, 170], [], [3, 130]]),  # windows that start in chunks, and with them
    ],
)
def test_each_window_of_a_packed_row_is_as_if_alone(saved, case, rows):
    reference = saved(case)[1]
    tokens = np.random.default_rng(0).integers(3, 90, (4, sum(rows[0])))
    model = load(saved, case)
    (found,) = model.packed_activations(tokens, packed_positions(rows, tokens.shape[1]), [2])
    assert (found.dtype, np.isfinite(found).all()) == (np.float32, True)
    if model.backend == "jax":
        assert [shard.data.shape for shard in found.addressable_shards] == [(1, tokens.shape[1], 32)] * 4
    # Over hundreds of tokens, transformers' own two ways of computing linear attention differ by 2e-5.
    limit = 1e-4 if case == "qwen3.5" else 2e-5
    for row, lengths in enumerate(rows):
        for end, length in zip(np.cumsum(lengths), lengths, strict=True):
            expected = hf_residual(reference, tokens[row : row + 1, end - length : end], 2)[0]
            assert worst_token_error(np.asarray(found)[row, end - length : end], expected) < limit


@pytest.mark.parametrize(("case", "backend"), [("gemma2", "jax"), ("gemma2", "torch"), ("qwen3.5", "jax")])
def test_a_replaced_residual_goes_on_to_the_logits(saved, case, backend):
    folder, reference = saved(case)
    residual = np.random.default_rng(1).standard_normal((3, 21, 32), np.float32)
    for layer in (1, 2):
        with reference.model.layers[layer].register_forward_hook(lambda *_: torch.tensor(residual)):
            expected = hf_logits(reference, TOKENS)
        assert (
            relative_error(lm.load(folder, backend=backend).logits(TOKENS, replace=(layer, residual)), expected) < 2e-5
        )


@pytest.mark.parametrize("case", ["gpt2", "gemma3", "qwen3.5", "qwen3.5-torch"])
def test_generation_matches_passes_over_the_whole_text(saved, case):
    reference = saved(case)[1]
    model = load(saved, case)
    longest = 270 if case == "gemma3" else 9  # more than a block of queries
    prompts = [np.resize(TOKENS, longest).tolist(), TOKENS[1, :2].tolist()]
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


def site_module(reference, layer, site):
    """The module whose output is the site, by the names in transformers' source."""
    block = next(module for module in reference.modules() if isinstance(module, torch.nn.ModuleList))[layer]
    if site == "residual":
        return block
    if hasattr(block, "post_feedforward_layernorm"):
        return block.post_feedforward_layernorm if site == "mlp" else block.post_attention_layernorm
    names = ("mlp", "fc2") if site == "mlp" else ("attn", "attention", "self_attn", "linear_attn")
    return next(getattr(block, name) for name in names if hasattr(block, name))


def hf_at_site(reference, tokens, layer, site, change):
    return hf_at_places(reference, tokens, {(layer, site): change})


def hf_at_places(reference, tokens, changes):
    """Returns the logits when a function replaces the activations at each of some places."""

    def hook(change, _module, _inputs, output):
        tensor = output[0] if isinstance(output, tuple) else output
        changed = change(tensor.reshape(*np.shape(tokens), -1)).reshape(tensor.shape)
        return (changed, *output[1:]) if isinstance(output, tuple) else changed

    with contextlib.ExitStack() as hooks:
        for place, change in changes.items():
            hooks.enter_context(site_module(reference, *place).register_forward_hook(functools.partial(hook, change)))
        return reference(torch.as_tensor(tokens), use_cache=False).logits


def hf_gradient(reference, tokens, target, layer, site, at=None):
    leaves = []

    def start(x):
        leaves.append((x.detach() if at is None else torch.tensor(at)).requires_grad_())
        return leaves[0]

    log_probability = hf_at_site(reference, tokens, layer, site, start)[0, -1].log_softmax(-1)[target]
    (gradient,) = torch.autograd.grad(log_probability, leaves)
    return leaves[0].detach().numpy()[0], gradient.numpy()[0], log_probability.item()


# In turn: parallel sublayers, a norm after each sublayer, linear attention, and layers that JAX lacks.
SITE_CASES = [(case, "jax") for case in ("neox", "gemma2", "qwen3.5")]
SITE_CASES += [(case, "torch") for case in ("gpt2", "neox", "gemma2", "qwen3.5", "phi", "opt")]


@pytest.mark.parametrize("site", ["mlp", "attention"])
@pytest.mark.parametrize(("case", "backend"), SITE_CASES)
def test_a_sublayer_is_read_and_replaced(saved, case, backend, site):
    folder, reference = saved(case)
    model = lm.load(folder, backend=backend)
    layers = [2, 0, 1]
    positions = np.broadcast_to(np.arange(21), TOKENS.shape)
    for layer, found in zip(layers, model.packed_activations(TOKENS, positions, layers, site), strict=True):
        expected, _, _ = hf_gradient(reference, TOKENS[:1], 0, layer, site)
        assert worst_token_error(np.asarray(found)[0], expected) < 5e-5
    other = np.random.default_rng(1).standard_normal((3, 21, 32), np.float32)
    expected = hf_at_site(reference, TOKENS, 0, site, lambda _: torch.tensor(other)).detach().numpy()
    assert relative_error(model.logits(TOKENS, replace=(0, other), site=site), expected) < 2e-5


@pytest.mark.parametrize("site", ["residual", "mlp", "attention"])
@pytest.mark.parametrize(("case", "backend"), [("qwen3.5", "jax"), ("neox", "torch")])
def test_the_gradient_of_a_log_probability(saved, case, backend, site):
    folder, reference = saved(case)
    model = lm.load(folder, backend=backend)
    spans = [slice(0, 21), slice(7, 21), slice(0, 12)]
    mask = np.array([np.isin(np.arange(21), np.arange(21)[span]) for span in spans])
    targets = [5, 17, 60]
    for at in (None, np.random.default_rng(1).standard_normal((3, 21, 32), np.float32)):
        found = model.gradient(TOKENS, targets, 1, mask, site, at)
        for row, span in enumerate(spans):
            part = None if at is None else at[row : row + 1, span]
            expected = hf_gradient(reference, TOKENS[row : row + 1, span], targets[row], 1, site, part)
            assert relative_error(found.activations[row, span], expected[0]) < 2e-5
            assert relative_error(found.gradient[row, span], expected[1]) < 1e-4
            assert found.log_probability[row] == pytest.approx(expected[2], abs=1e-4)
        assert not found.gradient[~mask].any()
    logits = model.next_logits(TOKENS, mask, (1, at), site)
    np.testing.assert_allclose(
        torch.tensor(logits).log_softmax(-1)[range(3), targets], found.log_probability, atol=1e-4
    )
    other = model.gradient(TOKENS, [9, 9, 9], 1, mask, site, at)
    difference = model.gradient(TOKENS, np.c_[targets, [9, 9, 9]], 1, mask, site, at, weights=(1, -1))
    assert relative_error(difference.gradient, found.gradient - other.gradient) < 1e-4


@pytest.mark.parametrize("backend", ["jax", "torch"])
@pytest.mark.parametrize("case", ["neox", "gemma2"])
def test_several_reads_edits_and_gradients_match_hooks_and_autograd(saved, case, backend):
    folder, reference = saved(case)
    rng = np.random.default_rng(1)
    replaced, shift, at_mlp = rng.standard_normal((3, 3, 21, 32), np.float32)
    at_logits = rng.standard_normal((3, 21, 90), np.float32)
    edits = [
        lm.Edit(2, lambda x, ids: x + shift * (ids % 2)[..., None], "mlp"),
        lm.Replacement(1, replaced, "attention"),
        lm.Edit(1, lambda x, _: 0.5 * x, "attention"),
        lm.Edit(0, lambda x, _: x + shift),
    ]
    places = [lm.Place(layer, site) for layer in (2, 0, 1) for site in ("residual", "attention", "mlp")]
    kept = {}

    def edit_and_keep(place, x):
        values = x.detach().numpy()
        for edit in edits:
            if edit.place == place:
                values = edit.apply(values, TOKENS) if isinstance(edit, lm.Edit) else edit.activations
        kept[place] = x + (torch.tensor(values) - x).detach()
        return kept[place]

    logits = hf_at_places(reference, TOKENS, {place: functools.partial(edit_and_keep, place) for place in places})
    score = (logits * torch.tensor(at_logits)).sum() + (kept[1, "mlp"] * torch.tensor(at_mlp)).sum()
    score += (logits[:, -1] ** 2).sum() / 2
    expected_gradients = torch.autograd.grad(score, [kept[place] for place in places])

    model = lm.load(folder, backend=backend)
    tokens = lm.Tokens.from_mask(TOKENS)
    *found, found_logits = model.run(tokens, [*places, lm.LOGITS], edits)
    cotangents = {lm.LOGITS: at_logits, lm.Place(1, "mlp"): at_mlp, lm.NEXT_LOGITS: lambda logits: logits}
    values, gradients = model.pull_back(tokens, cotangents, places, edits)
    assert relative_error(found_logits, logits.detach().numpy()) < 2e-5
    for place, activations, gradient in zip(places, found, expected_gradients, strict=True):
        assert relative_error(activations, kept[place].detach().numpy()) < 2e-5
        assert relative_error(values[place], kept[place].detach().numpy()) < 2e-5
        assert relative_error(gradients[place], gradient.numpy()) < 1e-4

    _, gradients = model.pull_back(tokens, {lm.Place(1, "mlp"): at_mlp}, [lm.Place(1, "mlp"), lm.Place(2, "mlp")])
    np.testing.assert_array_equal(gradients[1, "mlp"], at_mlp)
    assert not gradients[2, "mlp"].any()


def test_a_prompt_of_a_new_length_compiles_nothing(saved):
    model = load(saved, "qwen3.5")
    model.gradient(TOKENS, [5, 6, 7], 1, site="attention")
    model.generate([TOKENS[0, :9]], 6)
    with jax.no_tracing():
        model.generate([TOKENS[0, :3]], 4)
        assert model.gradient(TOKENS[:1, :18], [8], 1, site="attention").gradient.shape == (1, 18, 32)


@pytest.mark.parametrize("backend", ["jax", "torch"])
@pytest.mark.parametrize("case", ["gpt2", "neox", "gemma3"])
def test_the_unembedding_gives_the_logits_up_to_a_factor(saved, case, backend):
    folder, reference = saved(case)
    model = lm.load(folder, backend=backend)
    x = np.random.default_rng(0).standard_normal((1, 2, 32), np.float32) + 1
    x[0, 1] = 0  # its logits come from the norm's bias alone
    logits = hf_at_site(reference, TOKENS[:1, :2], 2, "residual", lambda _: torch.tensor(x)).detach().numpy()[0]
    length = x[0, 0].std() if case != "gemma3" else np.sqrt(np.mean(x[0, 0] ** 2))
    assert relative_error(model.unembedding() @ x[0, 0] / length, logits[0] - logits[1]) < 1e-4
    if backend == "jax":
        assert not model._layers


def test_a_layer_that_is_no_sum_of_sublayers_has_only_a_residual(saved):
    with pytest.raises(BsfError, match="Only the residual site"):
        load(saved, "granite").activations(TOKENS, 1, site="mlp")


@pytest.mark.parametrize("site", ["mlp", "attention"])
@pytest.mark.parametrize("case", ["qwen3.5", "opt"])
def test_generation_with_an_edited_sublayer(saved, case, site):
    reference = saved(case)[1]
    model = load(saved, case)
    prompts = [TOKENS[0, :9].tolist(), TOKENS[1, :2].tolist()]
    shift = 3 * np.random.default_rng(0).standard_normal(32, np.float32)
    edit = lm.Edit(0, lambda x, ids: 0.5 * x + shift * (ids % 2)[..., None], site)
    generated = model.generate(prompts, 6, edit)
    assert generated != model.generate(prompts, 6)
    for prompt, found in zip(prompts, generated, strict=True):
        text = np.array([prompt + found])
        with torch.no_grad():
            logits = hf_at_site(reference, text, 0, site, lambda x, t=text: torch.tensor(edit.apply(x.numpy(), t)))
        assert found == logits[0, len(prompt) - 1 : -1].argmax(-1).tolist()


def test_the_text_of_a_multimodal_gemma(tmp_path):
    vision = SIZES | {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=SIZES | GEMMA_3, vision_config=vision, mm_tokens_per_image=4)
    reference = randomised(transformers.Gemma3ForConditionalGeneration(config))
    reference.save_pretrained(tmp_path)
    ours, theirs = (lm.load(tmp_path, backend=backend) for backend in ("jax", "torch"))
    assert relative_error(ours.logits(TOKENS), hf_logits(reference, TOKENS)) < 2e-5
    assert worst_token_error(theirs.residual(TOKENS, 1), np.asarray(ours.residual(TOKENS, 1))) < 2e-5


def test_the_text_of_a_multimodal_qwen(tmp_path):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen3_5Config(text_config=SIZES | HYBRID, vision_config=vision, tie_word_embeddings=True)
    reference = randomised(transformers.Qwen3_5ForConditionalGeneration(config))
    reference.save_pretrained(tmp_path)
    assert relative_error(lm.load(tmp_path, backend="jax").logits(TOKENS), hf_logits(reference, TOKENS)) < 2e-5


def test_linear_attention_in_bfloat16_is_closer_than_in_transformers(saved):
    folder, reference = saved("qwen3.5")
    tokens = np.resize(TOKENS, (1, 150))
    tokens[0, 70:] = 5  # equal keys make a chunk's equations hardest to solve
    expected = hf_logits(reference, tokens)
    with torch.no_grad():
        theirs = copy.deepcopy(reference).bfloat16()(torch.tensor(tokens)).logits.float().numpy()
    ours = lm.load(folder, dtype="bfloat16").logits(tokens)
    assert 0 < np.linalg.norm(ours - expected) < np.linalg.norm(theirs - expected)


def test_the_memory_of_attention_is_linear_in_the_context(saved):
    model = load(saved, "qwen3.5")
    model.residual(TOKENS, 1)

    def temporary_bytes(length):
        state = decoder.State(jax.ShapeDtypeStruct((4, length, 32), "float32"))
        positions = jax.ShapeDtypeStruct((4, length), "int32")
        stage = decoder.Stage(model.spec, model.spec.attention[1], model._by_row)
        compiled = decoder.advance.lower(stage, model._layers[1], state, positions, None).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(16384) < 4.4 * temporary_bytes(4096)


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
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("phi", {}, "phi architecture"),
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

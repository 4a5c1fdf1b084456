"""The PyTorch module against NumPy, and splicing against a plain hook on one sequence at a time."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
import transformers

from bsf_jax.errors import BsfError
from bsf_jax.formats.dictionary import write_dictionary
from bsf_jax.formats.site import Delimiters, Site
from bsf_jax.kinds import KINDS
from bsf_jax.torch import Codes, load_module, spliced
from bsf_jax.torch import module as implementation
from tests.helpers import random_dictionary, relative_error

X = 4 * np.random.default_rng(0).standard_normal((60, 12), np.float32) + 1
BOS = 0
PROMPTS = [[BOS, 5, 9, 13, 7, 22], [17, 8, 30]]  # the second has no BOS, and gets padding


@pytest.mark.parametrize("k", [4, 18])  # with 18 of 20, some slots of an SAE are empty
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_matches_numpy(kind, k, monkeypatch):
    monkeypatch.setattr(implementation, "_WORKING_FLOATS", 400)  # several chunks, with different numbers of slots
    dictionary = random_dictionary(kind, k=k)
    module = load_module(dictionary)
    expected = dictionary.encode(X)
    x = torch.tensor(X).view(3, 20, 12)
    codes = module.encode(x)
    np.testing.assert_array_equal(codes.blocks.flatten(0, 1), expected.blocks)
    assert relative_error(codes.coordinates.flatten(0, 1), expected.coordinates) < 1e-5
    assert relative_error(module(x).flatten(0, 1), dictionary.decode(expected)) < 1e-5
    assert relative_error(module(x[0, 0]), dictionary.decode(expected)[0]) < 1e-5
    assert module(x[:, :0]).shape == (3, 0, 12)
    np.testing.assert_array_equal(module.keeps(4 * x).flatten(), dictionary.keeps(4 * X))


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_match_finite_differences(kind):
    module = load_module(random_dictionary(kind, num_blocks=6, k=2), dtype=torch.float64)
    weights = {name: weight.clone().requires_grad_() for name, weight in module.named_parameters()}

    def reconstruct(x, *values):
        return torch.func.functional_call(module, dict(zip(weights, values, strict=True)), x)

    x = torch.tensor(X[:5], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(reconstruct, (x, *weights.values()), fast_mode=True)


@pytest.mark.parametrize("kind", KINDS)
def test_the_backward_pass_keeps_no_code_of_an_inactive_block(kind):
    dictionary = random_dictionary(kind, num_blocks=2000)
    if dictionary.rule.cut == "threshold":
        dictionary = dataclasses.replace(dictionary, threshold=np.full(2000, 5, "f"))
    module = load_module(dictionary)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None):
        module(torch.tensor(X, requires_grad=True))
    assert saved and max(shape.numel() for shape in saved if shape[:1] == (len(X),)) < len(X) * 2000


def test_bfloat16_activations_are_encoded_in_the_modules_type():
    dictionary = random_dictionary()
    x = torch.tensor(X).bfloat16()
    expected = torch.tensor(dictionary.decode(dictionary.encode(x.float().numpy())))
    found = load_module(dictionary)(x)
    assert found.dtype == torch.bfloat16 and relative_error(found.float(), expected) < 2**-8
    errors = (load_module(dictionary, dtype=torch.bfloat16)(x) - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert errors.median() < 2**-6  # rounding changes a few tokens' blocks


def test_it_loads_from_a_folder(tmp_path):
    write_dictionary(tmp_path, random_dictionary())
    assert repr(load_module(tmp_path)) == "DictionaryModule(grassmannian, G=20, b=3, d=12, k=4)"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda module: module(X), "x must be a tensor.*ndarray"),
        (lambda module: module(torch.ones(3, 11)), r"\[..., 12\].*\(3, 11\)"),
        (lambda module: module(torch.ones(3, 12, dtype=torch.int64)), "floats"),
        (lambda module: module.decode(torch.ones(3, 60)), "codes must be"),
        (lambda module: module.decode(Codes(torch.tensor([[1]]), torch.ones(1, 1, 2))), "coordinates"),
        (lambda module: module.decode(Codes(torch.tensor([[20]]), torch.ones(1, 1, 3))), "between 0 and 19"),
        (lambda module: module.splice(torch.ones(2, 3, 12), torch.ones(3)), "`where` must"),
        (lambda module: spliced(torch.nn.Linear(12, 12), module).__enter__(), "from transformers"),
        (lambda module: load_module(random_dictionary(), dtype="bfloat16"), "dtype must"),
    ],
)
def test_wrong_arguments_are_named(call, message):
    with pytest.raises(BsfError, match=message):
        call(load_module(random_dictionary()))


def test_masked_tokens_pass_through_and_spoil_no_gradient():
    module = load_module(random_dictionary()).requires_grad_()
    x = torch.tensor(X[:5])
    x[2] *= 100
    x[3] = torch.nan
    found = module.splice(x.requires_grad_())
    torch.testing.assert_close(found[[0, 2, 3]], x[[0, 2, 3]], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(found[[1, 4]], module(x[[1, 4]]))
    found[[1, 4]].sum().backward()
    assert x.grad.isfinite().all() and module.frames.grad.isfinite().all()


@pytest.fixture(scope="module", params=["gpt2", "gemma2"])
def model(request):
    """A model, and by hand the parts of its layer 1 that give each site."""
    torch.manual_seed(0)
    shared = {"vocab_size": 40, "bos_token_id": BOS, "eos_token_id": None, "pad_token_id": 1, "initializer_range": 0.3}
    if request.param == "gpt2":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=12, n_head=2, n_layer=3, **shared))
        layer = model.transformer.h[1]
        return model.eval(), {"residual": layer, "mlp": layer.mlp, "attention": layer.attn}
    sizes = {"hidden_size": 12, "intermediate_size": 24, "head_dim": 6, "num_hidden_layers": 3}
    config = transformers.Gemma2Config(**sizes, num_attention_heads=2, num_key_value_heads=2, **shared)
    model = transformers.Gemma2ForCausalLM(config)
    layer = model.model.layers[1]
    parts = {"residual": layer, "mlp": layer.post_feedforward_layernorm, "attention": layer.post_attention_layernorm}
    return model.eval(), parts


def dictionary_at(kind):
    site = Site.from_header({"model": "", "revision": "", "layer": 1, "context_length": 0, "site": kind})
    return dataclasses.replace(random_dictionary(), site=site)


def logits_by_hand(model, parts, dictionaries, token_ids):
    """Splices in NumPy, for one sequence with no padding and no cache."""

    def hook_for(dictionary):
        def hook(_module, _inputs, output):
            x = (output[0] if isinstance(output, tuple) else output)[0].numpy()  # a view
            is_replaced = dictionary.keeps(x) & (np.arange(len(x)) > 0) & (np.array(token_ids) != BOS)
            x[is_replaced] = dictionary.decode(dictionary.encode(x[is_replaced]))

        return parts[dictionary.site.kind].register_forward_hook(hook)

    hooks = [hook_for(dictionary) for dictionary in dictionaries]
    with torch.no_grad():
        logits = model(torch.tensor([token_ids])).logits[0]
    for hook in hooks:
        hook.remove()
    return logits


def left_padded():
    ids = torch.tensor([[1] * (6 - len(prompt)) + prompt for prompt in PROMPTS])
    return {"input_ids": ids, "attention_mask": (ids != 1).long()}


@pytest.mark.parametrize("cache", ["dynamic", "static", None])
@pytest.mark.parametrize("kind", ["residual", "mlp", "attention"])
def test_padded_generation_equals_splicing_by_hand(model, kind, cache):
    model, parts = model
    dictionary = dictionary_at(kind)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    options |= {"cache_implementation": cache} if cache else {"use_cache": False}
    with spliced(model, load_module(dictionary)):
        found = model.generate(**left_padded(), **options)
    for row, prompt in enumerate(PROMPTS):
        token_ids = prompt + found.sequences[row, -3:-1].tolist()
        expected = logits_by_hand(model, parts, [dictionary], token_ids)[-3:]
        assert relative_error(torch.stack(found.logits)[:, row], expected) < 1e-4
        assert relative_error(logits_by_hand(model, parts, [], token_ids)[-3:], expected) > 1e-2


@torch.no_grad()
def test_two_dictionaries_in_one_layer_with_a_cache_and_no_mask(model):
    model, parts = model
    dictionaries = [dictionary_at("residual"), dictionary_at("mlp")]
    token_ids = [17, 8, BOS, 30, 4]
    clean = model(torch.tensor([token_ids])).logits
    with spliced(model, load_module(dictionaries[0])), spliced(model, load_module(dictionaries[1])):
        first = model(torch.tensor([token_ids[:-1]]), use_cache=True)
        last = model(torch.tensor([token_ids[-1:]]), past_key_values=first.past_key_values)
        with pytest.raises(BsfError, match="outside a call"):
            parts["mlp"](torch.ones(1, 5, 12))
    found = torch.cat([first.logits[0], last.logits[0]])
    assert relative_error(found, logits_by_hand(model, parts, dictionaries, token_ids)) < 1e-4
    assert torch.equal(model(torch.tensor([token_ids])).logits, clean)


def generation_error(model, parts, generate=None, **options):
    """Returns how far the logits of spliced generation are from splicing each prompt and its continuation by hand."""
    dictionary = dictionary_at("residual")
    options = left_padded() | {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True} | options
    with spliced(generate or model, load_module(dictionary)):
        found = (generate or model).generate(**options)
    errors = []
    for row, prompt in enumerate(PROMPTS[: len(found.sequences)]):
        expected = logits_by_hand(model, parts, [dictionary], prompt + found.sequences[row, -3:-1].tolist())
        errors.append(relative_error(torch.stack(found.logits)[:, row], expected[-3:]))
    return max(errors)


def other_model(family, **options):
    torch.manual_seed(0)
    sizes = {"vocab_size": 40, "hidden_size": 12, "num_hidden_layers": 3, "num_attention_heads": 2}
    ids = {"bos_token_id": BOS, "eos_token_id": None, "pad_token_id": 1}
    config = transformers.AutoConfig.for_model(family, **sizes | ids | options, initializer_range=0.3)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    layers = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    return model, {"residual": layers[1]}


UNPADDED = {"input_ids": torch.tensor(PROMPTS[:1]), "attention_mask": None}


@pytest.mark.parametrize(
    ("family", "sizes", "options"),
    [
        ("mamba", {}, {}),  # its cache may not count tokens
        ("rwkv", {}, UNPADDED),  # its cache is a list of tensors
        ("bloom", {}, {"cache_implementation": "static"}),  # no positions, and a mask as long as the cache
        ("mpt", {}, {"cache_implementation": "static"}),  # no positions, and a mask of four axes
        ("recurrent_gemma", {"intermediate_size": 16, "head_dim": 8}, {"cache_implementation": "static"}),
    ],
)
def test_generation_is_spliced_whatever_the_model_is_told_of_earlier_tokens(family, sizes, options):
    assert generation_error(*other_model(family, **sizes), **options) < 1e-4


def test_generation_from_embeddings_leaves_every_bos_alone(model):
    model, parts = model
    token_ids = [17, 8, BOS, 30]
    embeddings = model.get_input_embeddings()(torch.tensor([token_ids]))
    dictionary = dictionary_at("residual")
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    with spliced(model, load_module(dictionary)):
        found = model.generate(inputs_embeds=embeddings, **options)
    expected = logits_by_hand(model, parts, [dictionary], token_ids + found.sequences[0, -3:-1].tolist())
    assert relative_error(torch.cat(found.logits), expected[-3:]) < 1e-4


def test_beams_are_the_same_with_and_without_a_cache(model):
    model, _ = model
    options = {"max_new_tokens": 4, "num_beams": 3, "output_scores": True, "return_dict_in_generate": True}
    clean = model.generate(**left_padded(), **options)
    with spliced(model, load_module(dictionary_at("residual"))):
        cached, uncached = (model.generate(**left_padded(), **options, use_cache=flag) for flag in (True, False))
    assert torch.equal(cached.sequences, uncached.sequences)
    assert relative_error(cached.sequences_scores, uncached.sequences_scores) < 1e-4
    assert relative_error(clean.sequences_scores, uncached.sequences_scores) > 1e-2


@torch.no_grad()
def test_each_sequence_of_a_packed_row_is_spliced_as_if_alone(model):
    model, parts = model
    dictionary = dictionary_at("residual")
    positions = torch.tensor([[position for prompt in PROMPTS for position in range(len(prompt))]])
    with spliced(model, load_module(dictionary)):
        found = model(torch.tensor([PROMPTS[0] + PROMPTS[1]]), position_ids=positions, use_cache=False).logits[0]
    expected = torch.cat([logits_by_hand(model, parts, [dictionary], prompt) for prompt in PROMPTS])
    assert relative_error(found, expected) < 1e-4


@pytest.mark.parametrize("use_cache", [True, False])
def test_a_peft_model_is_spliced_in_calls_and_in_generation(use_cache):
    import peft

    model, parts = other_model("llama", intermediate_size=16)
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
    wrapped = peft.get_peft_model(model, config).eval()
    assert generation_error(model, parts, wrapped, use_cache=use_cache) < 1e-4
    dictionary = dictionary_at("residual")
    with spliced(wrapped, load_module(dictionary)), torch.no_grad():
        found = wrapped(**left_padded(), use_cache=use_cache).logits[1, -3:]
    assert relative_error(found, logits_by_hand(model, parts, [dictionary], PROMPTS[1])) < 1e-4


@torch.no_grad()
def test_the_text_of_a_multimodal_model_is_spliced_after_its_padding():
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
    text = sizes | {"num_key_value_heads": 2, "head_dim": 6, "vocab_size": 40, "bos_token_id": BOS, "pad_token_id": 1}
    config = transformers.Gemma3Config(text_config=text, vision_config=sizes | {"image_size": 8, "patch_size": 4})
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    dictionary = dictionary_at("residual")
    with spliced(model, load_module(dictionary)):
        found = model(**left_padded()).logits[1, -3:]
    parts = {"residual": model.model.language_model.layers[1]}
    assert relative_error(found, logits_by_hand(model, parts, [dictionary], PROMPTS[1])) < 1e-4


@torch.no_grad()
def test_an_encoder_decoder_is_spliced_in_its_encoder_where_the_dictionary_was_trained():
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=40, d_model=12, d_kv=6, d_ff=16, num_layers=3, num_heads=2)
    model = transformers.T5ForConditionalGeneration(config).eval()
    module = load_module(dictionary_at("residual"))
    inputs = {"input_ids": torch.tensor([[17, 8, 30]]), "decoder_input_ids": torch.tensor([[0, 5]])}
    with spliced(model, module):
        found = model(**inputs).logits
    assert relative_error(found, model(**inputs).logits) > 1e-2
    with model.encoder.block[1].register_forward_hook(lambda _m, _i, out: (module.splice(out[0]), *out[1:])):
        assert relative_error(found, model(**inputs).logits) < 1e-4


@pytest.mark.parametrize(
    ("delimiters", "token_ids", "is_text"),
    [
        (Delimiters((7,), (9,)), [7, 5, 6, 9], [False, True, True, False]),  # as BERT's
        (Delimiters((), (9,)), [4, 5, 6, 9], [True, True, True, False]),  # as T5's
        (Delimiters((7, 8)), [7, 8, BOS, 9], [False, False, True, True]),  # the config's BOS is not among them
    ],
)
@torch.no_grad()
def test_the_delimiters_that_the_dictionary_records_pass_through(delimiters, token_ids, is_text):
    model, parts = other_model("gpt2")
    dictionary = dictionary_at("residual")
    site = dataclasses.replace(dictionary.site, delimiters=delimiters)
    module = load_module(dataclasses.replace(dictionary, site=site))
    seen = []
    with (
        parts["residual"].register_forward_hook(lambda _m, _i, x: seen.append(x[0])),
        spliced(model, module),
        parts["residual"].register_forward_hook(lambda _m, _i, x: seen.append(x[0])),
    ):
        model(torch.tensor([[1, *token_ids]]), attention_mask=torch.tensor([[0, 1, 1, 1, 1]]))
    before, after = seen
    assert (before != after).any(-1).tolist() == [False, *is_text]
    torch.testing.assert_close(module.splice(before[1:]), after[1:])


def test_with_the_error_kept_a_codes_gradient_predicts_a_small_edit(model):
    model, _ = model
    module = load_module(dictionary_at("residual"))
    factors = torch.ones(2, 6, 4, 1, requires_grad=True)

    def last_logit(factors):
        with spliced(model, module, lambda codes: codes._replace(coordinates=factors * codes.coordinates), True):
            return model(**left_padded()).logits[0, -1, 3]

    unedited = last_logit(factors)
    assert unedited == model(**left_padded()).logits[0, -1, 3]
    (gradient,) = torch.autograd.grad(unedited, factors)
    assert not gradient[:, 0].any()
    step = 1e-2 * gradient / gradient.norm()
    change = (last_logit(factors + step) - last_logit(factors - step)).item() / 2
    assert change == pytest.approx((gradient * step).sum().item(), rel=0.02)


def test_with_the_error_kept_only_an_edit_changes_values_or_gradients():
    module = load_module(random_dictionary())
    x = torch.tensor(X, requires_grad=True)
    module.splice(x, keep_error=True).sum().backward()
    torch.testing.assert_close(x.grad, torch.ones_like(x))

    def ablate_in_place(codes):
        codes.coordinates[codes.blocks == 7] = 0
        return codes

    codes = module.encode(x)
    contributions = (codes.coordinates * (codes.blocks == 7)[..., None]).sum(1) @ module.frames[7] / module.scale
    assert contributions[1:].any()
    torch.testing.assert_close(module.splice(x, None, ablate_in_place, keep_error=True)[1:], (x - contributions)[1:])


@torch.no_grad()
def test_the_input_comes_from_where_it_reads_and_the_output_goes_where_it_writes(model):
    model, parts = model
    module = load_module(dictionary_at("attention"))
    module.writes = dictionary_at("residual").site
    seen = []
    with (
        spliced(model, module),
        parts["attention"].register_forward_hook(lambda _m, _i, x: seen.append(x[0] if isinstance(x, tuple) else x)),
        parts["residual"].register_forward_hook(lambda _m, _i, x: seen.append(x)),
    ):
        model(torch.tensor(PROMPTS[:1]))
    read, written = seen
    torch.testing.assert_close(written[:, 1:], module(read)[:, 1:])


def test_a_model_that_lacks_the_site_is_refused(model):
    with pytest.raises(BsfError, match=r"layer 6 .* has 3 layers"), spliced(model[0], load_module(random_dictionary())):
        pass
    unplaced = load_module(dataclasses.replace(random_dictionary(), site=None))
    with pytest.raises(BsfError, match="does not say where"), spliced(model[0], unplaced):
        pass


@pytest.mark.parametrize(
    ("trained", "loaded", "is_named"),
    [("float32", torch.float16, True), ("float32", torch.float32, False), ("bfloat16", torch.bfloat16, False)],
)
def test_a_model_in_a_coarser_type_than_in_training_is_named(model, trained, loaded, is_named, caplog):
    dictionary = dictionary_at("residual")
    dictionary = dataclasses.replace(dictionary, site=dataclasses.replace(dictionary.site, compute_dtype=trained))
    with spliced(copy.deepcopy(model[0]).to(loaded), load_module(dictionary)):
        assert ('dtype="float32"' in caplog.text) == is_named

"""Exchange with other tools, on files that those tools write and read."""

import dataclasses
import http.server
import importlib.resources
import json
import os
import pickle
import re
import threading

import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.numpy
import torch
import yaml

from bsf_jax.analysis import load_dictionary
from bsf_jax.errors import BsfError
from bsf_jax.exchange.model_names import hub_name
from bsf_jax.formats.dictionary import write_dictionary
from bsf_jax.formats.site import Site
from bsf_jax.kinds import KINDS
from tests.helpers import as_dense, random_dictionary, relative_error

X = 2 * np.random.default_rng(0).standard_normal((50, 12), np.float32) + 1


def reconstruct(path, x=X):
    dictionary = load_dictionary(path)
    return dictionary.decode(dictionary.encode(x))


def shaken(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data = parameter.data + 0.2 * torch.randn_like(parameter)
    return module.requires_grad_(False)


def save_saelens(folder, architecture="topk", metadata=None, **options):
    import sae_lens

    metadata = {"hook_name": "blocks.3.hook_resid_post", "model_name": "gpt2-small"} | (metadata or {})
    config = {"architecture": architecture, "d_in": 12, "d_sae": 24, "k": 3, "block_size": 2, "metadata": metadata}
    sae = shaken(sae_lens.SAE.from_dict(config | options))
    sae.save_model(folder)
    return sae


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_saelens_loads_our_exports_or_they_are_refused(run, tmp_path, kind, size):
    import sae_lens

    write_dictionary(tmp_path / "ours", dictionary := random_dictionary(kind, size=size))
    exit_code, _, errors = run("export", tmp_path / "ours", "--format=saelens", "--out", tmp_path / "theirs")
    if kind == "soft_group_lasso" or (kind == "anchored" and size > 1):
        assert exit_code == 2 and "load_module" in errors and not (tmp_path / "theirs").exists()
        return
    assert exit_code == 0
    sae = sae_lens.SAE.load_from_disk(tmp_path / "theirs")
    assert relative_error(sae(torch.tensor(X)).detach(), reconstruct(tmp_path / "ours")) < 1e-5
    assert (sae.cfg.metadata.hook_name, sae.cfg.metadata.model_name) == ("blocks.6.hook_resid_post", "some/model")
    assert relative_error(reconstruct(tmp_path / "theirs"), reconstruct(tmp_path / "ours")) < 1e-5
    assert load_dictionary(tmp_path / "theirs").site == dictionary.site


@pytest.mark.parametrize("subtracts", [True, False])
@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        *((name, {}) for name in ("standard", "gated", "topk", "abstopk", "jumprelu", "topk_bsf", "jumprelu_bsf")),
        *((name, {"rescale_acts_by_decoder_norm": True}) for name in ("topk", "topk_bsf")),
    ],
)
def test_we_import_saelens(run, tmp_path, architecture, options, subtracts):
    sae = save_saelens(tmp_path / "theirs", architecture, apply_b_dec_to_input=subtracts, **options)
    assert run("import", str(tmp_path / "theirs"), f"--out={tmp_path / 'ours'}")[0] == 0
    assert relative_error(reconstruct(tmp_path / "ours"), sae(torch.tensor(X))) < 1e-5
    dictionary = load_dictionary(tmp_path / "ours")
    assert (dictionary.site.model, dictionary.site.layer) == ("openai-community/gpt2", 3)
    assert dictionary.frames.shape[1] == (2 if "bsf" in architecture else 1)
    assert relative_error(dictionary.stretches @ dictionary.subspaces, dictionary.frames) < 1e-5


def test_saelens_before_version_6_and_with_centred_activations(tmp_path):
    import sae_lens

    save_saelens(tmp_path)
    old = {"d_in": 12, "d_sae": 24, "dtype": "float32", "hook_point": "blocks.3.hook_resid_pre"}
    old |= {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 4}}
    (tmp_path / "cfg.json").write_text(json.dumps(old))
    sae = sae_lens.SAE.load_from_disk(tmp_path).requires_grad_(False)
    assert relative_error(reconstruct(tmp_path), sae(torch.tensor(X))) < 1e-5
    assert load_dictionary(tmp_path).site.layer == 2
    centred = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
    (tmp_path / "cfg.json").write_text(json.dumps(old | centred))
    assert relative_error(reconstruct(tmp_path), sae(torch.tensor(X - X.mean(1, keepdims=True)))) < 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"architecture": "matching_pursuit"}, "matching_pursuit"),
        ({"normalize_activations": "layer_norm"}, "layer_norm"),
        ({"metadata": {"hook_name": "blocks.3.attn.hook_z"}}, "hook_z"),
        ({"metadata": {"hook_name": "blocks.3.mlp.hook_post"}}, "hook_post"),
        ({"metadata": {"hook_name": "blocks.3.hook_resid_mid"}}, "hook_resid_mid"),
        ({"metadata": {"hook_name": "blocks.0.hook_resid_pre"}}, "hook_resid_pre"),
        ({"metadata": {"hook_name": "model.layers.3.mlp", "model_name": "google/gemma-2-2b"}}, "before the norm"),
    ],
)
def test_what_we_would_misread_is_refused(tmp_path, options, message):
    save_saelens(tmp_path, **options)
    with pytest.raises(BsfError, match=message):
        load_dictionary(tmp_path)


def test_saelens_training_checkpoints_are_understood(tmp_path):
    import sae_lens

    for architecture in ("standard", "gated", "topk", "jumprelu", "topk_bsf"):
        config = {"architecture": architecture, "d_in": 12, "d_sae": 24, "k": 3, "block_size": 2}
        shaken(sae_lens.TrainingSAE.from_dict(config)).save_model(tmp_path / architecture)
        sae = sae_lens.SAE.load_from_disk(tmp_path / architecture).requires_grad_(False)
        assert relative_error(reconstruct(tmp_path / architecture), sae(torch.tensor(X))) < 1e-5, architecture


@pytest.mark.parametrize("rescales", [True, False])
@pytest.mark.parametrize("architecture", ["batchtopk", "batchtopk_bsf", "matryoshka_batchtopk"])
def test_a_batch_topk_checkpoint_encodes_as_saelens_does_at_inference(tmp_path, architecture, rescales):
    import sae_lens

    config = {"architecture": architecture, "d_in": 12, "d_sae": 24, "k": 2.5, "block_size": 2}
    config |= {"rescale_acts_by_decoder_norm": rescales, "topk_threshold_lr": 1.0, "matryoshka_widths": [8, 24]}
    training = shaken(sae_lens.TrainingSAE.from_dict(config))
    training.training_forward_pass(sae_lens.saes.sae.TrainStepInput(torch.tensor(X[::-1] * 1.01), {}, None, 0, False))
    assert training.topk_threshold > 0
    training.save_model(tmp_path / "checkpoint")
    training.save_inference_model(tmp_path / "inference")
    sae = sae_lens.SAE.load_from_disk(tmp_path / "inference").requires_grad_(False)
    dictionary = load_dictionary(tmp_path / "checkpoint")
    codes = as_dense(dictionary.encode(X), len(dictionary.frames))
    assert relative_error(codes.reshape(len(X), -1), sae.encode(torch.tensor(X))) < 1e-5
    assert relative_error(reconstruct(tmp_path / "checkpoint"), sae(torch.tensor(X))) < 1e-5


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


EARLY_CONFIG = {"d_in": 12, "d_sae": 24, "dtype": "torch.float32", "hook_point": "blocks.3.hook_resid_pre"}
EARLY_CONFIG |= {"model_name": "gpt2-small", "l1_coefficient": 1e-4, "resample_batches": 10, "use_ghost_grads": False}


@pytest.mark.parametrize(
    ("changes", "is_centred"),
    [
        ({}, True),  # such as a copy of gpt2-small-res-jb, under any name
        ({"model_from_pretrained_kwargs": {"center_writing_weights": False}}, False),
        ({"model_name": "gemma-2b"}, False),  # TransformerLens does not centre a model with RMSNorm
        ({"model_name": "Qwen/Qwen2-7B", "model_from_pretrained_kwargs": {"center_writing_weights": True}}, False),
    ],
)
def test_the_input_is_centred_where_transformer_lens_centred_it(tmp_path, changes, is_centred):
    sae = save_saelens(tmp_path, "standard")
    (tmp_path / "cfg.json").write_text(json.dumps(EARLY_CONFIG | changes))
    x = X - X.mean(1, keepdims=True) if is_centred else X
    assert relative_error(reconstruct(tmp_path), sae(torch.tensor(x))) < 1e-5


@pytest.fixture(scope="module")
def releases():
    """The releases of our sites in SAELens's directory that are in its own format."""
    text = importlib.resources.files("sae_lens").joinpath("pretrained_saes.yaml").read_text()
    return {
        name: release
        for name, release in yaml.load(text, yaml.CSafeLoader).items()
        if not release.get("conversion_func") and re.search("-res|-mlp|-att", name) and "resid-mid" not in name
    }


@pytest.mark.filterwarnings("ignore::UserWarning:sae_lens")
def test_releases_get_the_corrections_that_saelens_gives_them(releases, hub):
    import sae_lens

    corrected = []
    for name, release in releases.items():
        overrides = dict(release.get("config_overrides") or {})
        overrides.pop("dataset_path", None)
        entry = max(release["saes"], key=lambda entry: "norm_scaling_factor" in entry)
        is_scaled = "norm_scaling_factor" in entry
        if not (overrides or is_scaled):
            continue
        corrected.append(name)
        folder = hub(release["repo_id"], entry["path"])
        save_saelens(folder, "standard")
        config = {"d_in": 12, "d_sae": 24, "hook_name": "blocks.3.hook_resid_pre", "model_name": release["model"]}
        (folder / "cfg.json").write_text(json.dumps(config | {"normalize_activations": is_scaled}))
        sae = sae_lens.SAE.from_pretrained(name, entry["id"]).requires_grad_(False)
        if sae.cfg.normalize_activations != "none":
            with pytest.raises(BsfError, match=sae.cfg.normalize_activations):
                load_dictionary(folder)
            continue
        if name == "gpt2-small-mlp-tm":  # only SAELens's directory holds the factor of each of its SAEs
            with pytest.raises(BsfError, match="does not hold the factor"):
                load_dictionary(folder)
            continue
        is_centred = (sae.cfg.metadata.model_from_pretrained_kwargs or {}).get("center_writing_weights")
        x = X - X.mean(1, keepdims=True) if is_centred else X
        assert relative_error(reconstruct(f"hf://{release['repo_id']}/{entry['path']}"), sae(torch.tensor(x))) < 1e-5
    assert {"gpt2-small-res-jb", "mistral-7b-res-wg", "gemma-2b-res-jb", "gpt2-small-mlp-tm"} <= set(corrected)


def test_short_model_names_mean_what_they_do_in_transformer_lens(releases, tmp_path):
    from transformer_lens.supported_models import MODEL_ALIASES

    for official, aliases in MODEL_ALIASES.items():
        for alias in aliases:
            if (found := hub_name(alias)) != alias:  # TransformerLens gives no owner for the GPT-2 models
                assert f"/{found}".lower().endswith(f"/{official}".lower()), alias
    assert all("/" in hub_name(release["model"]) for release in releases.values())
    save_saelens(tmp_path, metadata={"model_name": "pythia-70m-deduped"})
    assert load_dictionary(tmp_path).site.model == "EleutherAI/pythia-70m-deduped"


def test_a_name_without_its_owner_is_resolved_or_asked_for(run, tmp_path):
    from transformer_lens.supported_models import OFFICIAL_MODEL_NAMES

    text = importlib.resources.files("sae_lens").joinpath("pretrained_saes.yaml").read_text()
    released = set(re.findall(r"^  model: (\S+/\S+)", text, re.MULTILINE))
    for full in released | {name for name in OFFICIAL_MODEL_NAMES if "/" in name}:
        owner, short = full.split("/")
        must_resolve = full in released and owner in ("meta-llama", "google", "Qwen", "deepseek-ai", "openai")
        assert hub_name(short).lower() in ([full.lower()] if must_resolve else [full.lower(), short.lower()])
    assert hub_name("Llama-3.1-8B-Instruct") == "meta-llama/Llama-3.1-8B-Instruct"
    assert hub_name("gemma-tuned/step-100") == "gemma-tuned/step-100"

    save_saelens(tmp_path / "theirs", metadata={"model_name": "Llama-3.1-8B-Instruct-tuned"})
    command = "import", tmp_path / "theirs", "--out", tmp_path / "ours"
    assert "only as 'Llama-3.1-8B-Instruct-tuned'. Give --model" in run(*command)[2]
    assert run(*command, "--model=someone/tuned")[0] == 0
    assert load_dictionary(tmp_path / "ours").site.delimiters is None


def save_sparsify(folder):
    import sparsify

    sae = shaken(sparsify.SparseCoder(12, sparsify.SparseCoderConfig(num_latents=24, k=14)))
    sae.save_to_disk(folder)
    return sae


@pytest.mark.parametrize("folder", ["layers.5", "h.5/seed0", "gpt_neox.layers.5/seed12"])
def test_we_import_sparsify(hub, folder):
    run = hub("someone/saes", "a-run")
    sae = save_sparsify(run / folder)
    (run / "config.json").write_text(json.dumps({"model": "some/model", "ctx_len": 64, "revision": None}))
    assert relative_error(reconstruct(run / folder), sae(torch.tensor(X)).sae_out) < 1e-5
    assert load_dictionary(f"hf://someone/saes/a-run/{folder}").site.describe() == "layer 5 of some/model"
    edit_json(run / "config.json", revision="step1000")
    assert load_dictionary(run / folder).site.revision == "step1000"


def save_gemma_scope(folder):
    folder.mkdir(parents=True, exist_ok=True)
    shapes = {"w_enc": (12, 24), "b_enc": 24, "w_dec": (24, 12), "b_dec": 12, "threshold": 24}
    arrays = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(arrays, folder / "params.safetensors")


@pytest.mark.parametrize(
    ("save", "folder"),
    [
        (save_sparsify, "layers.5.mlp.act_fn"),
        (save_sparsify, "h.1.ln_2/seed0"),
        (save_sparsify, "embed_tokens/seed1"),
        (save_sparsify, "vision_tower.encoder.layers.3"),
        (save_gemma_scope, "gemma-scope-2b-pt-att/layer_7/width_16k/average_l0_20"),
        (save_gemma_scope, "gemma-scope-2b-pt-res/embedding/width_4k/average_l0_6"),
        (save_gemma_scope, "attn_out_all/layer_7_width_16k_l0_small"),
        (save_gemma_scope, "transcoder/layer_7_width_16k_l0_small"),
    ],
)
def test_other_places_in_a_model_are_refused(tmp_path, save, folder):
    save(tmp_path / folder)
    with pytest.raises(BsfError, match="It must read the residual"):
        load_dictionary(tmp_path / folder)


def test_gemma_scope_2_is_placed_by_its_config_under_any_name(tmp_path):
    save_gemma_scope(tmp_path / "layer_9")
    config = {"architecture": "jump_relu", "type": "sae", "model_name": "google/gemma-3-270m-pt", "width": 24}
    (tmp_path / "layer_9/config.json").write_text(json.dumps(config | {"hf_hook_point_in": "model.layers.4.output"}))
    assert load_dictionary(tmp_path / "layer_9").site.describe() == "layer 4 of google/gemma-3-270m"
    edit_json(tmp_path / "layer_9/config.json", hf_hook_point_in="model.layers.4.post_feedforward_layernorm.output")
    assert load_dictionary(tmp_path / "layer_9").site.describe() == "the MLP output of layer 4 of google/gemma-3-270m"
    edit_json(tmp_path / "layer_9/config.json", hf_hook_point_in="model.layers.4.self_attn.o_proj.input")
    with pytest.raises(BsfError, match="It must read the residual"):
        load_dictionary(tmp_path / "layer_9")


def save_trained_on_arrays(folder):
    write_dictionary(folder, dataclasses.replace(random_dictionary(), site=None))


@pytest.mark.parametrize("save", [save_trained_on_arrays, save_sparsify, save_gemma_scope])
def test_only_the_user_can_name_an_unknown_site(run, tmp_path, save):
    save(folder := tmp_path / "mine/layer_7/width_16k/average_l0_20")
    assert load_dictionary(folder).site is None
    assert run("export", folder, "--format=saelens", "--out", tmp_path / "theirs")[0] == 0
    assert "resid" not in (tmp_path / "theirs/cfg.json").read_text()

    command = ["import", folder, "--model=some/model", "--layer=7", "--out", tmp_path / "ours"]
    assert "--site=residual" in run(*command)[2]
    assert run(*command, "--site=residual")[0] == 0
    assert load_dictionary(tmp_path / "ours").site.describe() == "layer 7 of some/model"
    assert run(*command[:-1], tmp_path / "mlp", "--site=mlp")[0] == 0
    assert load_dictionary(tmp_path / "mlp").site.describe() == "the MLP output of layer 7 of some/model"
    assert "says that it reads" in run("import", tmp_path / "mlp", "--site=residual", "--out", tmp_path / "other")[2]


@pytest.mark.parametrize(
    ("model", "module", "kind"),
    [
        ("gpt2", "h.1.mlp", "mlp"),
        ("EleutherAI/pythia-70m", "layers.1.attention", "attention"),
        ("meta-llama/Llama-3.1-8B", "layers.1.self_attn", "attention"),
        ("google/gemma-2-2b", "layers.1.post_attention_layernorm", "attention"),
        ("google/gemma-2-2b", "layers.1.post_feedforward_layernorm", "mlp"),
        ("ibm-granite/granite-3.3-2b-base", "layers.1.mlp", None),  # it scales what it adds
        ("google/gemma-2-2b", "layers.1.mlp", BsfError),
        ("meta-llama/Llama-3.1-8B", "layers.1.post_attention_layernorm", BsfError),
    ],
)
def test_a_module_is_a_site_only_where_its_output_is_added_as_it_is(tmp_path, model, module, kind):
    save_sparsify(tmp_path / module)
    (tmp_path / "config.json").write_text(json.dumps({"model": model}))
    if kind is BsfError:
        with pytest.raises(BsfError, match="It must read the residual"):
            load_dictionary(tmp_path / module)
    else:
        site = load_dictionary(tmp_path / module).site
        assert (site and site.kind) == kind


@pytest.mark.parametrize("folder", ["gemma-scope-2b-pt-mlp/layer_7/width_16k/l0_20", "mlp_out_all/layer_7_width_16k"])
def test_gemma_scopes_mlp_saes_are_known_by_their_paths(tmp_path, folder):
    save_gemma_scope(tmp_path / folder)
    assert load_dictionary(tmp_path / folder).site.describe().startswith("the MLP output of layer 7")


@pytest.mark.parametrize("kind", ["mlp", "attention"])
def test_a_sublayers_dictionary_goes_to_saelens_and_back(run, tmp_path, kind):
    import sae_lens

    site = Site.from_header(random_dictionary().site.to_header() | {"site": kind})
    write_dictionary(tmp_path / "ours", dataclasses.replace(random_dictionary(), site=site))
    assert run("export", tmp_path / "ours", "--format=saelens", "--out", tmp_path / "theirs")[0] == 0
    hook = {"mlp": "blocks.6.hook_mlp_out", "attention": "blocks.6.hook_attn_out"}[kind]
    assert sae_lens.SAE.load_from_disk(tmp_path / "theirs").cfg.metadata.hook_name == hook
    assert load_dictionary(tmp_path / "theirs").site == site


def save_papers(folder):
    tensors = {"W_enc": np.ones((12, 24), "f"), "b_enc": np.ones(24, "f"), "W_dec": np.ones((24, 12), "f")}
    safetensors.numpy.save_file(tensors, folder / "bsf.safetensors")


@pytest.mark.parametrize("save", [save_saelens, save_sparsify, save_gemma_scope, save_papers])
def test_a_tensor_that_is_not_understood_is_refused(run, tmp_path, save):
    save(tmp_path)
    (path,) = tmp_path.glob("*.safetensors")
    flags = ["--raw", "--k=2", "--block-size=3"] if save is save_papers else []
    assert run("import", path, *flags, "--out", tmp_path / "plain")[0] == 0
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | {"skip": np.eye(12, dtype="f")}, path)
    exit_code, _, errors = run("import", path, *flags, "--out", tmp_path / "skipping")
    assert exit_code == 2 and "not understood: 'skip'" in errors


@pytest.mark.parametrize(
    ("save", "changes", "message"),
    [
        (save_saelens, {"use_tanh": False}, "use_tanh"),
        (save_saelens, {"activation_fn_kwargs": {"k": 3, "postact_fn": "tanh"}}, "postact_fn"),
        (save_saelens, {"metadata": {"model_from_pretrained_kwargs": {"checkpoint_index": 3}}}, "checkpoint_index"),
        (save_saelens, {"normalize_activations": "expected_average_only_in"}, "does not hold the factor"),
        (save_sparsify, {"normalize_io": True}, "normalize_io"),
        (save_sparsify, {"activation": "groupmax"}, "groupmax"),
    ],
)
def test_an_option_that_is_not_understood_is_refused(tmp_path, save, changes, message):
    save(tmp_path)
    edit_json(tmp_path / "cfg.json", **changes)
    with pytest.raises(BsfError, match=message):
        load_dictionary(tmp_path)


def test_flags_that_would_do_nothing_are_refused(run, tmp_path):
    save_saelens(tmp_path)
    assert "for the paper's state dicts" in run("import", tmp_path, "--k=5", "--out", tmp_path / "ours")[2]


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["import"], "dictionary.safetensors"),
        (["export"], "dictionary.safetensors"),
        (["export"], "dictionary.json"),
        (["export", "--format=saelens"], "sae_weights.safetensors"),
        (["export", "--format=saelens"], "cfg.json"),
    ],
)
def test_no_file_is_overwritten(run, tmp_path, command, name):
    write_dictionary(tmp_path / "ours", random_dictionary())
    (tmp_path / name).write_text("a month of work")
    exit_code, _, errors = run(*command, tmp_path / "ours", "--out", tmp_path)
    assert exit_code == 2 and "overwritten" in errors
    assert (tmp_path / name).read_text() == "a month of work"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Makes a repository's folder in a cache of the Hub, which is then used offline."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def folder(repository, inside=""):
        root = tmp_path / "hub" / f"models--{repository.replace('/', '--')}"
        (root / "refs").mkdir(parents=True)
        (root / "refs" / "main").write_text("a" * 40)
        (root / "snapshots" / ("a" * 40) / inside).mkdir(parents=True)
        return root / "snapshots" / ("a" * 40) / inside

    return folder


def test_gemma_scope_from_the_hub_as_saelens_reads_it(hub):
    from sae_lens.loading.pretrained_sae_loaders import gemma_2_sae_huggingface_loader as loader
    from sae_lens.saes.jumprelu_sae import JumpReLUSAE, JumpReLUSAEConfig

    config = JumpReLUSAEConfig(12, 24, apply_b_dec_to_input=False)
    arrays = {name: value.numpy() for name, value in shaken(JumpReLUSAE(config)).state_dict().items()}
    repository, inside = "google/gemma-scope-2b-pt-res", "layer_7/width_16k/average_l0_20"
    np.savez(hub(repository, inside) / "params.npz", **arrays)
    sae = JumpReLUSAE(config).requires_grad_(False)
    sae.load_state_dict(loader(repository, inside)[1])
    assert relative_error(reconstruct(f"{repository}/{inside}"), sae(torch.tensor(X))) < 1e-5
    assert load_dictionary(f"hf://{repository}/{inside}").site.describe() == "layer 7 of google/gemma-2-2b"

    second = hub("google/gemma-scope-2-1b-pt", "resid_post/layer_13_width_16k_l0_small")
    safetensors.numpy.save_file({name.lower(): a for name, a in arrays.items()}, second / "params.safetensors")
    assert relative_error(reconstruct(second), sae(torch.tensor(X))) < 1e-5
    assert load_dictionary(second).site.describe() == "layer 13 of google/gemma-3-1b-pt"


def test_our_own_from_the_hub_and_a_typo_that_stays_local(hub, tmp_path, monkeypatch):
    write_dictionary(hub("someone/bsf"), dictionary := random_dictionary())
    assert load_dictionary("someone/bsf").digest == dictionary.digest
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    with pytest.raises(BsfError, match="runs/typo does not exist"):
        load_dictionary("runs/typo")


@pytest.mark.parametrize(
    ("status", "complaint", "is_bad_input"),
    [
        (401, "Invalid credentials in Authorization header", False),
        (401, "", True),  # the Hub's answer for a missing repository
        (404, "", True),
        *((status, "", False) for status in (429, 500, 503, None)),
    ],
)
def test_a_hub_that_is_down_is_a_passing_fault(tmp_path, monkeypatch, status, complaint, is_bad_input):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if status:  # otherwise the connection ends with no reply
                self.send_response(status)
                self.send_header("X-Error-Message", complaint)
                self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        with pytest.raises(BsfError if is_bad_input else OSError, match="the Hub did not supply it"):
            load_dictionary("hf://someone/bsf")
        server.shutdown()


def test_a_repository_that_is_not_cached_is_bad_input_when_offline(hub):
    with pytest.raises(BsfError, match="the Hub did not supply it"):
        load_dictionary("hf://someone/bsf")


@pytest.mark.parametrize("variant", ["gamma", "log_gamma", "vanilla", "group_lasso"])
def test_we_import_the_papers_state_dicts(run, tmp_path, variant):
    torch.manual_seed(0)
    np.save(tmp_path / "x.npy", X)
    mean, scale = X.mean(0), (X - X.mean(0)).std() ** -1
    x = torch.tensor(scale * (X - mean))
    if "gamma" in variant:
        state = {"B_raw": torch.randn(8, 12, 3), variant: torch.rand(8 if variant == "gamma" else ())}
        gain = state["gamma"][:, None] if variant == "gamma" else state["log_gamma"].exp()
        atoms = torch.linalg.qr(state["B_raw"]).Q.mT
        codes = gain * torch.einsum("gbd,nd->ngb", atoms, x)
    else:
        state = {"W_dec": torch.randn(24, 12), "W_enc": torch.randn(12, 24) / 3, "b_enc": torch.randn(24)}
        atoms, codes = state["W_dec"].reshape(8, 3, 12), (x @ state["W_enc"] + state["b_enc"]).reshape(-1, 8, 3)
    is_active = codes.norm(dim=-1) >= codes.norm(dim=-1).topk(2).values[:, -1:]
    if variant == "group_lasso":
        state |= {"raw_theta": 0.1 + 0.3 * torch.rand(8), "inited": torch.tensor(True)}
        is_active = codes.norm(dim=-1) > torch.nn.functional.softplus(10 * state["raw_theta"])
    torch.save(state, tmp_path / "bsf.pt")
    command = ["import", str(tmp_path / "bsf.pt"), f"--out={tmp_path / 'ours'}"]
    assert "--data" in run(*command)[2]
    assert run(*command, "--k=2", "--block-size=3", "--data", str(tmp_path / "x.npy"))[0] == 0
    expected = mean + torch.einsum("ngb,gbd->nd", codes * is_active[..., None], atoms).numpy() / scale
    assert relative_error(reconstruct(tmp_path / "ours"), expected) < 1e-5
    assert run(*command, "--raw", "--k=2", "--block-size=3")[0] == 2  # it would overwrite


def test_the_papers_own_group_lasso_shrinks_its_codes(run, tmp_path):
    state = {"W_enc": torch.eye(4), "W_dec": torch.eye(4), "b_enc": torch.zeros(4), "log_theta": torch.zeros(())}
    torch.save(state, tmp_path / "bsf.pt")
    assert run("import", tmp_path / "bsf.pt", "--raw", "--block-size=2", "--out", tmp_path / "ours")[0] == 0
    found = reconstruct(tmp_path / "ours", np.array([[3, 4, 0, 2], [0.6, 0.6, -3, 0], [0, 0, 0, 0]]))
    np.testing.assert_allclose(found, [[2.4, 3.2, 0, 1], [0, 0, -2, 0], [0, 0, 0, 0]], atol=1e-6)
    assert "no architecture" in run("export", tmp_path / "ours", "--format=saelens", "--out", tmp_path / "theirs")[2]


def test_a_pickle_is_never_run(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "bsf.pt").write_bytes(pickle.dumps({"B_raw": Marker()}, protocol=2))
    with pytest.raises(BsfError, match="tensors alone"):
        load_dictionary(tmp_path / "bsf.pt")
    assert not (tmp_path / "ran").exists()

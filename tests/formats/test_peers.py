"""Exchange with other tools, on files that those tools write and read."""

import json
import os
import pickle

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
import torch

from bsf_jax.analysis import load_dictionary
from bsf_jax.errors import BsfError
from bsf_jax.formats.dictionary import write_dictionary
from bsf_jax.kinds import KINDS
from tests.helpers import random_dictionary, relative_error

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


@pytest.mark.parametrize("kind", KINDS)
def test_saelens_loads_our_exports(run, tmp_path, kind):
    import sae_lens

    write_dictionary(tmp_path / "ours", dictionary := random_dictionary(kind))
    assert run("export", str(tmp_path / "ours"), "--format=saelens", f"--out={tmp_path / 'theirs'}")[0] == 0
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
        ({"metadata": {"hook_name": "blocks.3.hook_mlp_out"}}, "hook_mlp_out"),
    ],
)
def test_what_we_would_misread_is_refused(tmp_path, options, message):
    save_saelens(tmp_path, **options)
    with pytest.raises(BsfError, match=message):
        load_dictionary(tmp_path)


def test_we_import_sparsify(tmp_path):
    import sparsify

    sae = shaken(sparsify.SparseCoder(12, sparsify.SparseCoderConfig(num_latents=24, k=14)))
    sae.save_to_disk(tmp_path / "layers.5")
    (tmp_path / "config.json").write_text(json.dumps({"model": "some/model", "ctx_len": 64}))
    assert relative_error(reconstruct(tmp_path / "layers.5"), sae(torch.tensor(X)).sae_out) < 1e-5
    assert load_dictionary(tmp_path / "layers.5").site.describe() == "layer 5 of some/model"
    with pytest.raises(BsfError, match="Only the residual"):
        load_dictionary((tmp_path / "layers.5").rename(tmp_path / "layers.5.mlp"))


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


def test_a_pickle_is_never_run(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "bsf.pt").write_bytes(pickle.dumps({"B_raw": Marker()}, protocol=2))
    with pytest.raises(BsfError, match="tensors alone"):
        load_dictionary(tmp_path / "bsf.pt")
    assert not (tmp_path / "ran").exists()

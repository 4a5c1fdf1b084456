"""Weights that would be misread, copies of one model, and a Hub that fails."""

import http.server
import json
import shutil
import subprocess
import threading
import time

import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch

from bsf_jax import lm
from bsf_jax.errors import BsfError
from bsf_jax.lm.fingerprint import fingerprint
from bsf_jax.lm.repository import Repository
from bsf_jax.lm.weights import tensors_in

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODULE = "transformer.h.0.mlp.c_fc"


def altered(source, folder, change, **fields):
    """Copies a model, with `change(weight)` giving some tensors of one module, and with more fields in its config."""
    shutil.copytree(source, folder)
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    tensors |= {f"{MODULE}.{name}": tensor for name, tensor in change(tensors[f"{MODULE}.weight"]).items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | fields))
    return folder


def in_fp8(weight):
    return {"weight": (100 * weight).to(torch.float8_e4m3fn), "weight_scale": torch.tensor(0.01)}


@pytest.mark.parametrize("backend", ["jax", "torch"])
@pytest.mark.parametrize(
    ("change", "named"),
    [
        (in_fp8, "c_fc.weight"),
        (lambda weight: {"weight": weight.to(torch.float8_e5m2)}, "c_fc.weight as F8_E5M2"),
        (lambda weight: {"weight": (100 * weight).to(torch.int8)}, "c_fc.weight as I8"),
        (lambda weight: {"weight_scale_inv": torch.ones(1)}, "c_fc.weight_scale_inv"),
        (lambda weight: {"input_quantizer._pre_quant_scale": torch.ones(32)}, "_pre_quant_scale"),
    ],
)
def test_weights_that_would_be_misread_are_refused_by_name(tiny_gpt2, tmp_path, backend, change, named):
    folder = altered(tiny_gpt2[0], tmp_path / "model", change)
    with pytest.raises(BsfError, match=f"{named}.*quantized"):
        lm.load(folder, backend=backend).residual([[1, 2]], 0)


def test_a_quantization_that_transformers_would_skip_is_refused(tiny_gpt2, tmp_path):
    folder = altered(tiny_gpt2[0], tmp_path / "model", in_fp8, quantization_config={"quant_method": "unheard-of"})
    with pytest.raises(BsfError, match="F8_E4M3"):
        lm.load(folder).residual([[1, 2]], 0)


def test_a_tensor_is_read_whole_from_many_pieces(tiny_gpt2, tmp_path, monkeypatch):
    monkeypatch.setattr("bsf_jax.lm.weights._PIECE_BYTES", 1000)
    folder = altered(tiny_gpt2[0], tmp_path / "model", lambda weight: {"weight": weight.bfloat16()})
    expected = tiny_gpt2[1].state_dict()[f"{MODULE}.weight"].bfloat16().float().numpy()
    found = Repository(str(folder)).tensor(f"{MODULE}.weight").read()
    np.testing.assert_array_equal(found.astype(np.float32), expected)


def test_tensors_are_found_among_others_of_every_type(tmp_path):
    types = [torch.bool, torch.uint8, torch.float8_e4m3fn, torch.int16, torch.int64, torch.complex64]
    others = {str(dtype): torch.ones(3, 5).to(dtype) for dtype in types} | {"empty": torch.ones(0)}
    weights = {"wide": torch.randn(2, 7, dtype=torch.float64), "narrow": torch.randn(3, dtype=torch.float16)}
    safetensors.torch.save_file(others | weights, tmp_path / "model.safetensors", {"format": "pt"})
    found = tensors_in(tmp_path / "model.safetensors")
    for name, expected in weights.items():
        np.testing.assert_array_equal(found[name].read(), expected.numpy())


def test_a_git_lfs_pointer_is_named(tiny_gpt2, tmp_path):
    shutil.copy(tiny_gpt2[0] / "config.json", tmp_path)
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\nsize 5\n")
    with pytest.raises(BsfError, match="git lfs pull"):
        lm.load(tmp_path).residual([[1, 2]], 0)


def test_copies_of_a_hub_model_have_its_fingerprint_and_commit(tmp_path):
    original = Repository(NAME)
    weights = original.with_weights() / "model.safetensors"
    downloaded, copied = tmp_path / "downloaded", tmp_path / "copied"
    huggingface_hub.hf_hub_download(NAME, "config.json", revision=original.revision, local_dir=downloaded)
    copied.mkdir()
    shutil.copy(original.folder / "config.json", copied)
    for folder in (downloaded, copied):
        for path in original.folder.glob("tokenizer*"):
            shutil.copy(path, folder)
        (folder / weights.name).symlink_to(weights)
    copies = [Repository(str(folder)) for folder in (original.folder, downloaded, copied)]
    assert {fingerprint(copy, 2) for copy in copies} == {fingerprint(original, 2)}
    assert [copy.commit for copy in (original, *copies)] == [original.revision] * 3 + [""]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_clone_records_its_commit(tiny_gpt2, tmp_path):
    def git(*arguments):
        identity = "-c", "user.name=A", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=false"
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True).strip()

    shutil.copy(tiny_gpt2[0] / "config.json", tmp_path)
    git("init")
    git("commit", "--allow-empty", "--message=First")
    for command in (["status"], ["pack-refs", "--all"], ["checkout", "--detach"]):
        git(*command)
        assert Repository(str(tmp_path)).commit == git("rev-parse", "HEAD")


@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-70m-deduped"])
def test_a_model_that_was_saved_again_keeps_its_fingerprint(name, tmp_path):
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.save_pretrained(tmp_path, max_shard_size="100MB")
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(tmp_path)
    assert fingerprint(Repository(str(tmp_path)), 3) == fingerprint(Repository(name), 3)


def test_any_change_up_to_the_layer_changes_the_fingerprint(tiny_gpt2, save_gpt2, tmp_path):
    other_tokens = shutil.copytree(tiny_gpt2[0], tmp_path / "other-tokens")
    tokenizer = json.loads((other_tokens / "tokenizer.json").read_text())
    tokenizer["model"]["merges"] = []
    (other_tokens / "tokenizer.json").write_text(json.dumps(tokenizer))
    folders = [
        tiny_gpt2[0],
        save_gpt2(lambda model: model.transformer.h[2].mlp.c_fc.weight.mul_(1.001))[0],
        save_gpt2(lambda model: model.transformer.h[1].mlp.c_fc.weight.mul_(1.001))[0],
        save_gpt2(lambda model: model.transformer.wte.weight[177].zero_())[0],
        save_gpt2(layer_norm_epsilon=0.1)[0],
        other_tokens,
    ]
    original, tuned_later, *others = (fingerprint(Repository(str(folder)), 1) for folder in folders)
    assert original == tuned_later
    assert original not in others


def test_the_fingerprint_needs_no_file_of_later_layers(tiny_gpt2, tmp_path):
    tiny_gpt2[1].save_pretrained(tmp_path, max_shard_size="60KB")
    expected = fingerprint(Repository(str(tmp_path)), 0)
    files = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    later = set(files.values()) - {file for name, file in files.items() if ".h.0." in name or "wte" in name}
    for file in later:
        (tmp_path / file).unlink()
    assert later
    assert fingerprint(Repository(str(tmp_path)), 0) == expected


@pytest.mark.parametrize(
    ("status", "expected"), [(503, OSError), (429, OSError), (None, OSError), (401, BsfError), (404, BsfError)]
)
def test_only_a_refusal_by_the_hub_is_bad_input(tmp_path, monkeypatch, status, expected):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if status:  # otherwise it hangs up
                self.send_error(status)

    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        with pytest.raises(expected, match="the Hub did not supply it"):
            Repository("some/model")
        server.shutdown()


def test_with_no_network_a_cache_opens_without_a_generation_config(tmp_path, monkeypatch):
    snapshot = Repository(NAME).folder
    cached = shutil.copytree(
        snapshot.parent.parent,
        tmp_path / snapshot.parent.parent.name,
        ignore=lambda _, names: [
            name for name in names if name in ("blobs", "generation_config.json", "model.safetensors")
        ],
    )
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert Repository(NAME).folder.is_relative_to(cached)
    with pytest.raises(BsfError, match="the Hub did not supply it"):
        Repository("some/model")

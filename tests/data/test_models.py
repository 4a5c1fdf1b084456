"""A copy of a model stands in for it, and the model's type is kept."""

import json
import shutil

import jax
import numpy as np
import pytest

from bsf_jax import downloads
from bsf_jax.analysis import load_dictionary
from bsf_jax.formats.store import Store
from tests.commands import train_flags

COMMIT = "a" * 40


@pytest.fixture
def on_the_hub(tiny_gpt2, tmp_path, monkeypatch):
    """The tiny model, under the name some/model."""
    snapshot = shutil.copytree(tiny_gpt2[0], tmp_path / "snapshots" / COMMIT)
    monkeypatch.setattr(downloads, "download", lambda *_: snapshot)
    return monkeypatch


def stream_flags(workdir, model, text_file):
    data = {"data__model": model, "data__layer": 1, "data__text": text_file, "data__context_length": 32}
    return train_flags("", workdir, **data, train__tokens=1024)


def test_a_local_copy_stands_in_for_a_hub_model(run, on_the_hub, tiny_gpt2, save_gpt2, text_file, tmp_path):
    assert run("train", *stream_flags(tmp_path / "run", "some/model", text_file))[0] == 0
    evaluate = "eval", tmp_path / "run", "--json", "--splice-tokens=64"
    expected = json.loads(run(*evaluate)[1])["dictionaries"]
    on_the_hub.setattr(downloads, "download", None)  # there is no network now

    copy = tiny_gpt2[0]
    assert json.loads(run(*evaluate, f"--model={copy}")[1])["dictionaries"] == expected
    assert run("train", *stream_flags(tmp_path / "run", copy, text_file))[0] == 0
    harvest = "harvest", f"--model={copy}", "--layer=1", f"--text={text_file}", "--tokens=1e5", "--context-length=32"
    assert run(*harvest, f"--out={tmp_path / 'store'}")[0] == 0
    assert run(*evaluate, f"--model={copy}", f"--data={tmp_path / 'store'}")[0] == 0

    tuned, _ = save_gpt2(lambda model: model.transformer.h[1].mlp.c_fc.weight.mul_(1.01))
    code, _, errors = run(*evaluate, f"--model={tuned}")
    assert code == 2 and f"some/model at {COMMIT}" in errors
    assert run("train", *stream_flags(tmp_path / "run", tuned, text_file))[0] == 2


def test_the_type_that_an_accelerator_chose_is_kept_on_a_cpu(run, tiny_gpt2, text_file, tmp_path, monkeypatch):
    from bsf_jax import lm

    store = tmp_path / "store"
    harvest = "harvest", f"--model={tiny_gpt2[0]}", "--layer=1", f"--text={text_file}", "--tokens=900", f"--out={store}"
    harvest += ("--context-length=32",)
    train = "train", *stream_flags(tmp_path / "run", tiny_gpt2[0], text_file)
    load = lm.load

    def load_as_on_a_gpu(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(jax, "default_backend", lambda: "gpu")
            return load(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(lm, "load", load_as_on_a_gpu)
        assert run(*harvest)[0] == run(*train)[0] == 0
    written = Store(store).read(np.arange(3))
    Store(store).shard_path(0).unlink()
    assert run(*harvest)[0] == run(*train)[0] == 0
    np.testing.assert_array_equal(Store(store).read(np.arange(3)), written)
    assert (
        Store(store).contents.site.compute_dtype == load_dictionary(tmp_path / "run").site.compute_dtype == "bfloat16"
    )
    code, _, errors = run(*train, "--config.data.dtype=float32")
    assert code == 2 and "was 'bfloat16', now 'float32'" in errors


def test_a_job_keeps_its_commit_when_the_branch_moves(run, tiny_gpt2, save_gpt2, text_file, tmp_path, monkeypatch):
    tuned, _ = save_gpt2(lambda model: model.transformer.h[1].mlp.c_fc.weight.mul_(1.01))
    folders = {COMMIT: tiny_gpt2[0], "b" * 40: tiny_gpt2[0], "c" * 40: tuned}  # the second commit edits no weight
    snapshots = {name: shutil.copytree(folder, tmp_path / "snapshots" / name) for name, folder in folders.items()}
    branches = {None: COMMIT, "early": COMMIT}
    monkeypatch.setattr(downloads, "download", lambda _n, _p, asked, _c: snapshots[branches.get(asked, asked)])
    harvest = "harvest", "--model=some/model", "--layer=1", f"--text={text_file}", "--tokens=900", "--context-length=32"
    jobs = [
        ("train", *stream_flags(tmp_path / "run", "some/model", text_file)),
        (*harvest, f"--out={tmp_path / 'main'}"),
        (*harvest, f"--out={tmp_path / 'early'}", "--revision=early"),
    ]
    assert [run(*job)[0] for job in jobs] == [0, 0, 0]
    written = Store(tmp_path / "early").read(np.arange(3))

    branches[None] = "b" * 40
    assert run(*harvest, f"--out={tmp_path / 'later'}", "--tokens=1e5")[0] == 0
    assert run("eval", tmp_path / "run", f"--data={tmp_path / 'later'}", "--splice-tokens=0")[0] == 0

    branches.update({None: "c" * 40, "early": "c" * 40})
    Store(tmp_path / "early").shard_path(0).unlink()
    assert [run(*job)[0] for job in jobs] == [0, 0, 0]
    np.testing.assert_array_equal(Store(tmp_path / "early").read(np.arange(3)), written)
    code, _, errors = run(*harvest, f"--out={tmp_path / 'early'}")  # another branch is another model
    assert code == 2 and f"was '{COMMIT}'" in errors


def test_a_model_that_bfloat16_spoils_runs_in_float32(run, save_gpt2, text_file, tmp_path, monkeypatch):
    """As in Pythia, the attention's queries and keys are large, and so are the errors of their products."""
    from bsf_jax.lm import LanguageModel

    def enlarge(model):
        for layer in model.transformer.h:
            layer.attn.c_attn.bias[:64] += 300

    monkeypatch.setattr(LanguageModel, "_has_accelerator", lambda _: True)
    folder, _ = save_gpt2(enlarge)
    harvest = "harvest", f"--model={folder}", "--layer=1", f"--text={text_file}", "--tokens=900", "--context-length=32"
    stores = {}
    for dtype in ("auto", "float32", "bfloat16"):
        assert run(*harvest, f"--dtype={dtype}", f"--out={tmp_path / dtype}")[0] == 0
        stores[dtype] = Store(tmp_path / dtype)
    assert [store.contents.site.compute_dtype for store in stores.values()] == ["float32", "float32", "bfloat16"]
    np.testing.assert_array_equal(stores["auto"].read(np.arange(9)), stores["float32"].read(np.arange(9)))

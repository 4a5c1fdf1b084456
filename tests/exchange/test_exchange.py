"""What `bsf export` and `bsf import` leave behind: a program that runs, and a folder that a second try finishes."""

import dataclasses
import errno
import json
import runpy

import numpy as np
import pytest
import torch

from bsf_jax import lm
from bsf_jax.analysis import load_dictionary
from bsf_jax.evaluation.splice import spliced_losses
from bsf_jax.formats import files, paths
from bsf_jax.formats.dictionary import write_dictionary
from bsf_jax.formats.site import UNRECORDED, Delimiters, Site
from tests.helpers import random_dictionary

TEXT = "The meeting was moved from March to April."  # that of the exported program


@pytest.mark.parametrize(
    ("delimiters", "opening", "kind"), [(Delimiters((7,)), 7, "residual"), (UNRECORDED, 0, "mlp")], ids=["new", "old"]
)
def test_the_exported_program_gets_our_loss_in_saelens(run, tiny_gpt2, tmp_path, delimiters, opening, kind):
    model = lm.load(tiny_gpt2[0])
    ids = np.array(model.repository.tokenizer(TEXT)["input_ids"])
    norms = np.linalg.norm(model.activations([[opening, *ids]], 1, site=kind)[0], axis=1)
    limit = np.sort(norms[norms >= norms[0]])[-2:].mean()  # it masks one token, and not the opening one
    dictionary = random_dictionary(width=32)
    dictionary = dataclasses.replace(
        dictionary,
        site=Site(str(tiny_gpt2[0]), "", 1, 64, kind=kind, delimiters=delimiters),
        normalization=dictionary.normalization._replace(max_norm=limit),
    )
    write_dictionary(tmp_path / "ours", dictionary)
    printed = run("export", tmp_path / "ours", "--format=saelens", "--out", tmp_path / "theirs")[1]
    shipped = tmp_path / "theirs/run_in_saelens.py"
    assert shipped.read_text().partition("def pass_outliers")[2] in printed

    result = runpy.run_path(str(shipped))
    assert result["tokens"].tolist() == [[opening, *ids]]
    losses = torch.nn.functional.cross_entropy(result["logits"][0, 1:-1], torch.tensor(ids[1:]), reduction="none")
    (ours,) = spliced_losses(
        model,
        dictionary.site,
        ids,
        np.array([len(ids)]),
        dictionary.normalization,
        [lambda x, _: [dictionary.decode(dictionary.encode(x))]],
    )
    is_counted = norms[1:-1] <= limit
    assert not is_counted.all()
    assert losses[is_counted].mean().item() == pytest.approx(ours["clean_loss"] + ours["loss_rise"], rel=1e-5)

    imported = load_dictionary(tmp_path / "theirs")
    assert (imported.site, imported.normalization.max_norm) == (dictionary.site, limit)


def contents(folder):
    return {name: files.read_bytes(folder / name) for name in paths.names_in(folder)}


@pytest.mark.parametrize(
    "command",
    [["import"], ["export"], ["export", "--format=saelens"], ["export", "--share", "--keep-training-hashes"]],
    ids=" ".join,
)
def test_the_same_command_finishes_after_a_full_disk(run, codes, tmp_path, monkeypatch, command):
    assert run(*command, codes, "--out", tmp_path / "whole")[0] == 0
    whole = contents(tmp_path / "whole")
    for room in range(len(whole)):
        written = iter(range(room))

        def fsync(_, written=written):
            if next(written, None) is None:
                raise OSError(errno.ENOSPC, "No space left on device")

        out = tmp_path / str(room)
        with monkeypatch.context() as patch:
            patch.setattr("os.fsync", fsync)
            assert run(*command, codes, "--out", out)[0] == 74
        assert run(*command, codes, "--out", out)[0] == 0
        assert contents(out) == whole


@pytest.mark.parametrize("is_in_a_bucket", [False, True])
def test_a_folder_that_lacks_its_card_is_finished_only_by_the_same_dictionary(run, trained, tmp_path, is_in_a_bucket):
    out = paths.to_path(f"gs://bucket/{tmp_path.name}" if is_in_a_bucket else tmp_path / "out")
    assert run("export", trained, "--share", "--out", out)[0] == 0
    whole = contents(out)
    assert "README.md would be overwritten" in run("export", trained, "--share", "--out", out)[2]
    (out / "README.md").unlink()
    write_dictionary(tmp_path / "other", random_dictionary())
    assert "would be overwritten" in run("export", tmp_path / "other", "--share", "--out", out)[2]
    assert run("export", trained, "--share", "--out", out)[0] == 0
    assert contents(out) == whole


def test_what_a_killed_export_left_is_not_shared(run, trained, tmp_path):
    (tmp_path / ".dictionary.json.partial").write_text("{")
    result = json.loads(run("export", trained, "--share", "--out", tmp_path, "--json")[1])
    assert result["files"] == ["README.md", "dictionary.json", "dictionary.safetensors"]


def test_a_dictionary_is_not_shared_over_itself(run, trained, tmp_path):
    write_dictionary(tmp_path, load_dictionary(trained))
    before = contents(tmp_path)
    assert "would be overwritten" in run("export", tmp_path, "--share", "--out", tmp_path)[2]
    assert contents(tmp_path) == before

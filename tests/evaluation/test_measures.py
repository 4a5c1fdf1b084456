"""The optional measures, sweeps and comparisons, through the commands."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from bsf_jax.analysis import load_codes, load_dictionary, load_family, score_interpretability
from bsf_jax.analysis.manifolds.families import find_family
from bsf_jax.cli import compare, evaluate
from bsf_jax.evaluation.embedder import load_embedder
from bsf_jax.evaluation.sweeps import evaluate_sweeps
from bsf_jax.formats.dictionary import write_dictionary
from tests.helpers import random_dictionary, random_frames

RELEASED = Path(__file__).parents[1] / "released" / "files"


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """The folder of a small random text encoder, and the model."""
    import torch
    import transformers

    folder = tmp_path_factory.mktemp("bert")
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh", *(f"##{letter}" for letter in "abcdefgh")]
    transformers.BertTokenizer({piece: i for i, piece in enumerate(pieces)}).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.BertModel(transformers.BertConfig(vocab_size=len(pieces), **sizes)).eval()
    model.save_pretrained(folder)
    return folder, model


@pytest.fixture(scope="module")
def reversed_blocks(trained, tmp_path_factory):
    """The trained dictionary, with its blocks in the opposite order."""
    dictionary = load_dictionary(trained)
    folder = tmp_path_factory.mktemp("reversed")
    frames = dictionary.frames[::-1].copy()
    write_dictionary(folder, dataclasses.replace(dictionary, frames=frames, gain=dictionary.gain[::-1].copy()))
    return folder


def test_an_embedding_does_not_depend_on_its_batch(bert):
    import torch

    folder, model = bert
    alone = model(torch.tensor([[2, 5, 14, 3]])).last_hidden_state[0].mean(0).detach().numpy()
    found = load_embedder(str(folder))(["abc def gh", "ab", ""])
    np.testing.assert_allclose(found[1], alone / np.linalg.norm(alone), atol=1e-6)


def test_compare_finds_every_block_again(run, trained, reversed_blocks, codes, tmp_path):
    result = json.loads(run("compare", trained, reversed_blocks, "--out", tmp_path / "a.csv", "--json")[1])
    assert [result["overlap"], result["shared_firing"], *result["squared_cosines"]] == pytest.approx([1] * 4, abs=1e-4)
    assert result["second_overlap"] < 0.6 and result["second_shared_firing"] < 0.5
    assert np.loadtxt(tmp_path / "a.csv", delimiter=",", skiprows=1, usecols=2).tolist() == list(range(31, -1, -1))
    assert "Direction 2" in compare.format_result(result)
    assert json.loads(run("compare", codes, codes, "--json")[1])["shared_firing"] == 1


def test_compare_needs_no_data(run, tmp_path):
    write_dictionary(tmp_path, random_dictionary("sae"))
    result = json.loads(run("compare", tmp_path, tmp_path, "--json")[1])
    assert (round(result["overlap"], 4), result["shared_firing"]) == (1, None)
    assert "Shared firing" not in compare.format_result(result)


@pytest.fixture(scope="module")
def frequent(texts, tmp_path_factory):
    """A file with the five commonest words, as a family."""
    words, counts = np.unique(" ".join(texts).split(), return_counts=True)
    path = tmp_path_factory.mktemp("family") / "frequent.txt"
    path.write_text("\n".join(words[np.argsort(-counts)[:5]]))
    return path


def test_one_planted_block_names_the_members_and_a_random_block_does_not(run, codes, store, frequent, tmp_path):
    encoded = load_codes(codes)
    rows, members = find_family(encoded, load_family(frequent))
    discriminants = LinearDiscriminantAnalysis().fit(encoded.residuals(rows), members).scalings_
    unplanted = random_frames(np.random.default_rng(0), 2, 4, 32)
    planted = np.stack([unplanted[0], np.linalg.qr(discriminants).Q.T]).astype(np.float32)
    for name, frames in (("planted", planted), ("random", unplanted)):
        always_active = {"frames": frames, "gain": np.ones(2, np.float32), "k": 2}
        write_dictionary(tmp_path / name, dataclasses.replace(encoded.dictionary, **always_active))
    flags = ["--data", store.folder, "--family", frequent, "--units=1", "--tokens=512", "--splice-tokens=0", "--json"]
    result = json.loads(run("eval", tmp_path / "planted", tmp_path / "random", *flags)[1])
    found, control = (row["members"]["families"]["frequent"] for row in result["dictionaries"])
    assert found["units"] == [1] and found["by_units"]["1"] > 0.8
    assert found["shuffled"] < 0.4 and control["by_units"]["1"] < 0.7


def test_saved_and_new_codes_give_the_same_measures(run, codes, reversed_blocks, frequent, bert):
    flags = ["--agreement", "--family", frequent, "months", "--units=4", "--count=32"]
    flags += ["--interpretability", "--embedder", bert[0], "--tokens=512", "--splice-tokens=0", "--json"]
    result = json.loads(run("eval", codes, reversed_blocks, *flags)[1])
    saved, new = result["dictionaries"]
    assert saved["agreement"]["overlap"] == pytest.approx(1, abs=1e-4)
    assert saved["members"]["by_dimensions"]["8"] == pytest.approx(new["members"]["by_units"]["4"], abs=0.02)
    assert saved["splitting"]["joint_f1"] == pytest.approx(new["splitting"]["joint_f1"], abs=0.02)
    # A random embedder scores hardly above chance. `tests/analysis/test_measures.py` checks the score on planted codes.
    direct = score_interpretability(load_codes(codes), load_embedder(str(bert[0])), blocks=32)
    for name in ("score", "shuffled"):
        assert saved["interpretability"][name]["accuracy"] == pytest.approx(direct[name]["accuracy"], abs=1e-6)
    assert ("family", "months") in [(each["unit"], each["first"]) for each in result["left_out"]]
    table = evaluate.format_result(result)
    assert all(label in table for label in ("Overlap, second best", "frequent, 1 unit", "Absorbed", "Detection"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--agreement"], "two dictionaries"), (["--family=nothing"], "neither a file"), (["--embedder=a"], "goes with")],
)
def test_bad_flags_are_refused(run, trained, flags, message):
    code, _, errors = run("eval", trained, *flags)
    assert code == 2 and message in errors


def test_a_sweeps_table_has_the_values_that_its_runs_used(run, tmp_path):
    sweep = shutil.copytree(RELEASED / "sweep", tmp_path / "sweep")
    config = json.loads((sweep / "k=3" / "config.json").read_text())
    (sweep / "k=3" / "config.json").write_text(json.dumps(config | {"train.learning_rate": 0.01}))
    result = json.loads(run("eval", sweep, "--data", RELEASED / "store", "--splice-tokens=0", "--json")[1])
    (row,) = result["dictionaries"]
    assert (row["run"], row["settings"], row["best"]) == ("k=2", {"model.k": 2, "train.learning_rate": 0.15}, True)
    assert ("run", "k=3") in [(each["unit"], each["first"]) for each in result["left_out"]]
    assert evaluate.format_result(result).splitlines()[1].split()[:3] == ["*", "2", "0.15"]


def test_the_best_run_is_marked_at_each_sparsity_and_site(tmp_path):
    runs = {"a": (6, 8, 0.3), "b": (6, 8.2, 0.2), "c": (6, 16, 0.4), "d": (6, 16, 0.5), "e": (7, 8, 0.9)}
    dictionary = random_dictionary()
    for name, (layer, *_) in runs.items():
        site = dataclasses.replace(dictionary.site, layer=layer)
        write_dictionary(tmp_path / name, dataclasses.replace(dictionary, site=site))

    def planted(dictionaries):
        rows = [{"name": name, "refitted": False} for name in dictionaries]
        for row in rows:
            _, row["active_latents"], row["fvu"] = runs[Path(row["name"]).name]
        return {"tokens": 1, "held_out": True, "training_data_unknown": [], "dictionaries": rows}

    result = evaluate_sweeps([str(tmp_path / name) for name in runs], planted)
    assert [Path(row["name"]).name for row in result["dictionaries"] if row["best"]] == ["b", "c", "e"]


def test_sparse_probes_find_a_label_that_the_last_word_gives(run, trained, reversed_blocks, texts, tmp_path):
    words = texts[1].split()[1:3]
    lines = [f"{text[:20].strip()} {words[i % 2]},{'cat' if i % 2 else 'dog'}" for i, text in enumerate(texts)]
    (tmp_path / "pets.csv").write_text("\n".join(["text,label", *lines]))
    flags = ["--labels", tmp_path / "pets.csv", "--units=2", "--tokens=512", "--splice-tokens=0", "--json"]
    result = json.loads(run("eval", trained, reversed_blocks, *flags)[1])
    first, second = (row["probing"]["pets"] for row in result["dictionaries"])
    assert first["by_units"]["2"] == first["by_dimensions"]["4"] > 0.9 > 0.75 > first["shuffled"]
    assert first["by_units"] == pytest.approx(second["by_units"], abs=0.01)
    assert sorted(first["units"]) == sorted(31 - unit for unit in second["units"])
    assert "pets, 4 dimensions" in evaluate.format_result(result)

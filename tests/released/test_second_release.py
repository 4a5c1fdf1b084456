"""Files that the second release wrote must open whole, and go on working, in every later release.

`write_second.py` made `second_files/`, and `second_values.json` holds what that release read and computed from them.
Never write either again. The model `qwen` declares its special tokens as Qwen's do, and `bert` is an encoder.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from bsf_jax import Lens
from bsf_jax.analysis import load_codes, load_dictionary, load_probe
from bsf_jax.cli import sweep
from bsf_jax.config import RECIPE_SECTIONS
from bsf_jax.formats.store import Store
from tests.released.helpers import check_arrays, check_dictionary, lines_of

HERE = Path(__file__).parent
FILES = HERE / "second_files"
VALUES = json.loads((HERE / "second_values.json").read_text("utf-8"))
X = np.array(VALUES["x"], np.float32)
# Another CPU rounds a few of the model's activations to a neighbouring bfloat16, which moves a sum by about 0.01 each.
ROUNDING_OF_SUMS = 0.2


def check_computed(read, expected):
    """Compares arrays that the model has just computed with their summaries. Whole numbers must be equal."""
    for name, recorded in expected.items():
        is_rounded = name in ("activations", "coordinates")
        check_arrays(read, {name: recorded}, ROUNDING_OF_SUMS if is_rounded else 1e-6)


def check_ending(workdir, expected):
    """Compares a finished run with what the release came to, when it resumed the same checkpoint."""
    tensors = load_dictionary(Path(workdir)).tensors
    for name, tensor in expected["tensors"].items():
        np.testing.assert_allclose(tensors[name], tensor, atol=5e-3, err_msg=name)
    metrics = json.loads(Path(workdir, "summary.json").read_text("utf-8"))["metrics"]
    for name in ("step", "masked", "eval_tokens", "eval_fvu"):
        assert metrics[name] == pytest.approx(expected["metrics"][name], abs=1e-3), name


def check_scores(found, expected):
    assert (found["tokens"], found["held_out"]) == (expected["tokens"], True)
    (row,), (expected_row,) = found["dictionaries"], expected["dictionaries"]
    for score in ("fvu", "active_blocks", "clean_loss", "loss_rise"):
        assert row.get(score) == pytest.approx(expected_row.get(score), abs=2e-3), score


def data_of(workdir):
    """Returns what tells a run's tokens, and which of them it trains on."""
    record = json.loads(Path(workdir, "run.json").read_text("utf-8"))
    return [record["data"].get(key) for key in ("data token_digest", "data checksum")], record["training_chunks"]


@pytest.mark.parametrize("name", VALUES["stores"])
def test_a_store_opens_whole_and_the_same_harvest_keeps_or_finishes_it(name, bsf):
    expected = VALUES["stores"][name]
    written = {path: path.read_bytes() for path in Path(name).glob("shard-*")}
    bsf(*expected["command"], f"--out={name}")
    assert all(path.read_bytes() == content for path, content in written.items())
    store = Store(name)
    windows = np.arange(len(store.layout.window_edges) - 1)
    check_computed(lambda array: store.read(windows, array), expected["arrays"])
    assert [document.text for document in store.documents()] == expected["texts"]


@pytest.mark.parametrize("name", VALUES["dictionaries"])
def test_a_dictionary_gives_the_same_codes(name, bsf):
    bsf("export", name, "--out=again")
    for folder in (name, "again"):
        check_dictionary(load_dictionary(Path(folder)), X, VALUES["dictionaries"][name])


def test_codes_open_whole_and_encoding_again_or_anew_agrees(bsf):
    encoded = load_codes("codes/store")
    check_arrays(vars(encoded.codes).get, VALUES["codes"])
    np.testing.assert_array_equal(encoded.residuals(np.arange(len(X))), X)
    for out in ("codes/store", "codes/new"):
        bsf("encode", "sweep/k=2", f"--out={out}")
        check_arrays(vars(load_codes(out).codes).get, VALUES["codes"], tolerance=1e-3)


def test_sharing_the_codes_again_says_the_same_of_each_block(bsf):
    bsf("export", "codes/store", "--share", "--model=someone/tiny-qwen", "--out=again")
    found, expected = (json.loads(Path(folder, "blocks.json").read_text("utf-8")) for folder in ("again", "shared"))
    assert found["encoded_tokens"] == expected["encoded_tokens"]
    for row, expected_row in zip(found["blocks"], expected["blocks"], strict=True):
        assert {key: row[key] for key in expected_row} == expected_row


@pytest.mark.parametrize("name", VALUES["eval"])
def test_eval_gives_the_same_scores_on_the_tokens_that_were_held_out(name, bsf):
    check_scores(bsf("eval", name), VALUES["eval"][name])


@pytest.mark.parametrize("name", VALUES["new_text"])
def test_a_dictionary_reads_new_text_in_the_windows_that_it_was_trained_on(name, bsf):
    expected = VALUES["new_text"][name]
    bsf("encode", name, "--text=new.jsonl", "--out=codes/new")
    check_computed(vars(load_codes("codes/new").codes).get, expected["codes"])
    lens = Lens(name)
    for recorded in expected["readings"]:
        reading = lens.read(recorded["text"])
        np.testing.assert_array_equal(reading.token_ids, recorded["token_ids"])
        np.testing.assert_array_equal(reading.blocks, recorded["blocks"])
        np.testing.assert_allclose(reading.coordinates, recorded["coordinates"], atol=0.03)


@pytest.mark.parametrize("name", VALUES["probes"])
def test_a_probe_gives_the_same_scores(name, bsf):
    expected = VALUES["probes"][name]
    probe = load_probe(name)
    assert probe.kind == expected["kind"]
    np.testing.assert_allclose(probe.score(X), expected["scores"], rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(probe.score_span(X), expected["span"], rtol=1e-4, atol=1e-5)

    printed, recorded = bsf("probe", name, f"--score={VALUES['scored']}"), expected["printed"]
    scores = {"two_classes": "all_tokens", "many_classes": "chances", "number": "prediction"}[probe.kind]
    np.testing.assert_allclose(printed[scores], recorded[scores], rtol=0.01, atol=0.01)
    if recorded["pooled"]:
        np.testing.assert_allclose(printed["whole_text"][scores], recorded["whole_text"][scores], rtol=0.01, atol=0.01)
    for key in recorded.keys() - {scores, "whole_text"}:
        assert printed[key] == recorded[key], key


def test_status_reads_every_run(bsf):
    runs = bsf("status", "runs", "sweep")["runs"]
    assert {run["run"]: [run["state"], run["step"]] for run in runs} == VALUES["status"]


@pytest.mark.parametrize("name", sorted(VALUES["runs"].keys() - {"anchored"}))
def test_the_command_that_began_a_run_takes_it_to_the_same_end(name, bsf):
    expected = VALUES["runs"][name]
    bsf("train", f"--workdir=runs/{name}", *expected["arguments"])
    check_ending(f"runs/{name}", expected)
    if "eval" in expected:
        check_scores(bsf("eval", f"runs/{name}"), expected["eval"])


def test_an_anchored_run_goes_on_from_its_checkpoint(bsf, caplog):
    """Its release also whitened, weighed tokens, restarted duplicates and averaged the frames, so its end differs."""
    expected = VALUES["runs"]["anchored"]
    before = lines_of("runs/anchored/metrics.jsonl")
    bsf("export", "runs/anchored", "--out=interrupted")
    metrics = bsf("train", "--workdir=runs/anchored", *expected["arguments"])["metrics"]
    assert "goes on without" in caplog.text
    assert lines_of("runs/anchored/metrics.jsonl")[: len(before)] == before  # they hold timings
    assert load_dictionary(Path("runs/anchored")).kind == "anchored"
    for name in ("step", "masked", "eval_tokens"):
        assert metrics[name] == pytest.approx(expected["metrics"][name]), name
    interrupted, finished = (row["fvu"] for row in bsf("eval", "interrupted", "runs/anchored")["dictionaries"])
    assert finished < 0.8 * interrupted
    bsf("export", "runs/anchored", f"--step={metrics['step']}", "--out=exported")  # a checkpoint with no average


def test_an_older_sweep_gives_added_runs_its_own_recipe(bsf):
    command = [*VALUES["sweep"]["command"], "--over=model.k=4"]
    bsf(*command)
    assert bsf(*command, "--dry-run")["tasks"] == []
    older, added = (load_dictionary(Path("sweep", name)).config for name in ("k=3", "k=4"))
    assert all(older[section] == added[section] for section in RECIPE_SECTIONS)
    assert (added["train"]["growth_share"], added["train"]["anchored_until"]) == (0.4, 0)


def test_the_sweep_goes_on_to_the_same_end(bsf):
    command = VALUES["sweep"]["command"]
    assert bsf(*command, "--dry-run")["tasks"] == [["k=3"]]
    bsf("sweep", "--workdir=sweep", "--task", "k=3")
    assert [(row["run"], row["state"]) for row in bsf(*command)["runs"]] == [("k=2", "finished"), ("k=3", "finished")]
    check_ending("sweep/k=3", VALUES["sweep"])
    assert load_dictionary(Path("sweep/k=2")).digest == VALUES["dictionaries"]["sweep/k=2"]["digest"]


@pytest.mark.parametrize("name", ["arrays", "mixed_stream"])
def test_a_run_of_a_sweep_that_had_not_begun_gets_the_data_of_one_that_had(name, bsf, monkeypatch):
    monkeypatch.setattr(sweep, "run_locally", lambda *_, **__: 0)
    bsf("sweep", "--workdir=late", "--over=train.revive=true,false", *VALUES["runs"][name]["arguments"])
    late, begun = sorted(Path("late").glob("*=*"))
    shutil.copytree(f"runs/{name}", begun, dirs_exist_ok=True)
    bsf("sweep", "--workdir=late", "--task", late.name)
    assert data_of(late) == data_of(begun)


def test_a_warm_start_on_the_same_arrays_holds_out_the_rows_that_its_parent_did(bsf):
    arguments = VALUES["runs"]["arrays"]["arguments"]
    bsf("train", "--workdir=runs/arrays", *arguments)
    bsf("train", "--workdir=child", *arguments, "--config.train.start_from=runs/arrays")
    assert data_of("child") == data_of("runs/arrays")

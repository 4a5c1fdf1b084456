"""Files that the first release wrote must open whole, and go on working, in every later release.

`write.py` made `files/`, and `values.json` holds what that release read from them. Never write either again.
"""

import json
from pathlib import Path

import numpy as np
import pytest

from bsf_jax.analysis import load_codes, load_dictionary, load_probe
from bsf_jax.formats.store import Store
from tests.released.helpers import check_arrays, check_dictionary, flags, lines_of

HERE = Path(__file__).parent
FILES = HERE / "files"
VALUES = json.loads((HERE / "values.json").read_text("utf-8"))
X = np.array(VALUES["x"], np.float32)


def check_store():
    store = Store("store")
    windows = np.arange(len(store.layout.window_edges) - 1)
    check_arrays(lambda name: store.read(windows, name), VALUES["store"])
    documents = [{"text": document.text, **document.fields} for document in store.documents()]
    assert documents == lines_of("text.jsonl")


def test_the_store_opens_whole_and_harvesting_again_keeps_it(bsf):
    check_store()
    assert bsf(*VALUES["harvest"], "--out=store")["tokens"] == VALUES["store"]["token_ids"]["shape"][0]
    check_store()


@pytest.mark.parametrize("name", VALUES["dictionaries"])
def test_a_dictionary_gives_the_same_codes(name, bsf):
    expected = VALUES["dictionaries"][name]
    bsf("export", name, "--out=again")
    for dictionary in map(load_dictionary, (Path(name), Path("again"))):
        check_dictionary(dictionary, X, expected)


@pytest.mark.parametrize("name", VALUES["codes"])
def test_codes_open_whole(name):
    encoded = load_codes(name)
    check_arrays(lambda array: getattr(encoded.codes, array), VALUES["codes"][name])
    written = lines_of("text.jsonl")
    for document in np.unique(encoded.codes.document_ids):
        assert encoded.documents[document].text == written[document]["text"]
    assert "".join(encoded.tokens(np.flatnonzero(encoded.codes.document_ids == 0))).split()[-1].endswith(".")


def test_codes_find_their_store_and_their_run():
    encoded = load_codes("codes/store")
    np.testing.assert_array_equal(encoded.residuals(np.arange(len(X))), X)
    assert encoded.run == Path("sweep/k=2").resolve()


def test_encoding_again_keeps_the_codes_and_encoding_anew_agrees(bsf):
    assert bsf("encode", "dictionaries/sae", "--tokens=100", "--out=codes/arrays")["tokens"] == 128
    for out in ("codes/store", "codes/new"):
        bsf("encode", "sweep/k=2", f"--out={out}")
        check_arrays(vars(load_codes(out).codes).get, VALUES["codes"]["codes/store"], tolerance=1e-3)


def test_eval_gives_the_same_scores_on_the_tokens_that_were_held_out(bsf):
    found = bsf("eval", "sweep/k=2")
    assert found["tokens"] == VALUES["eval"]["tokens"]
    for score in ("fvu", "active_blocks", "clean_loss", "loss_rise"):
        assert found["dictionaries"][0][score] == pytest.approx(VALUES["eval"]["dictionaries"][0][score], abs=1e-3)


def test_the_probe_gives_the_same_scores(bsf):
    probe = load_probe("probe")
    assert probe.comparison["auroc"] == VALUES["probe"]["auroc"]
    np.testing.assert_allclose(probe.score(X), VALUES["probe"]["chances"], atol=1e-5)
    scored = bsf("probe", "probe", f"--score={VALUES['scored']['text']}")
    for task in ("all_tokens", "claims_only"):
        np.testing.assert_allclose(scored[task], VALUES["scored"]["result"][task], atol=1e-3)


def test_status_reads_every_job(bsf):
    runs = {run["run"]: (run["state"], run["step"]) for run in bsf("status", "runs", "sweep", "store")["runs"]}
    assert runs.pop("runs/vanilla")[0] == "dead"  # it was killed, where the others were asked to stop
    assert runs.pop("store")[0] == "finished"
    assert runs.pop("sweep/k=2") == ("finished", 40)
    assert list(runs.values()) == [("stopped", 21)] * 5


@pytest.mark.parametrize("name", VALUES["runs"])
def test_a_checkpoint_exports_and_trains_to_its_end(name, bsf):
    bsf("export", f"runs/{name}", "--out=exported")
    saved = load_dictionary(Path("dictionaries", name))
    for tensor, expected in saved.tensors.items():
        np.testing.assert_allclose(load_dictionary("exported").tensors[tensor], expected, atol=1e-5)

    before = [line for line in lines_of(f"runs/{name}/metrics.jsonl") if line["step"] <= VALUES["steps"][name]]
    metrics = bsf("train", f"--workdir=runs/{name}", *flags(VALUES["runs"][name]))["metrics"]
    assert metrics["step"] == 40
    assert metrics["eval_fvu"] < 0.4
    # These lines hold timings, so a run that started again would have written others.
    assert before and lines_of(f"runs/{name}/metrics.jsonl")[: len(before)] == before
    final = load_dictionary(Path("runs", name))
    assert final.kind == saved.kind
    assert not np.allclose(final.frames, saved.frames)


def test_the_sweep_goes_on_to_its_end(bsf):
    command = ["sweep", "--workdir=sweep", "--over=model.k=2,3", *flags(VALUES["sweep"])]
    assert bsf(*command, "--dry-run")["tasks"] == [["k=3"]]
    bsf("sweep", "--workdir=sweep", "--task", "k=3")
    rows = bsf(*command)["runs"]
    assert [(row["run"], row["state"]) for row in rows] == [("k=2", "finished"), ("k=3", "finished")]
    assert rows[1]["eval_fvu"] < rows[0]["eval_fvu"]
    assert load_dictionary(Path("sweep/k=2")).digest == VALUES["dictionaries"]["sweep/k=2"]["digest"]

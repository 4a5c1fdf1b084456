"""A score never includes training data unannounced."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

from bsf_jax import left_out
from bsf_jax.analysis import load_dictionary
from bsf_jax.data.harvest import harvest
from bsf_jax.data.held_out import hold_out
from bsf_jax.data.inputs import open_inputs
from bsf_jax.data.sources import StoreSource, open_source, whole
from bsf_jax.data.stream import TextStream
from bsf_jax.data.trained_on import hashes_of
from bsf_jax.encoding.request import Request, model_of, open_requested, open_unseen
from bsf_jax.errors import BsfError
from bsf_jax.formats.dictionary import write_dictionary
from bsf_jax.formats.store import Store
from bsf_jax.training import train
from tests.helpers import random_dictionary, small_config

NEW = ["a new document about cabbage", "a second one, about a badge"]


@pytest.fixture(scope="module")
def held_out(store):
    """The texts that the `trained` run did not train on."""
    ids = store.read(hold_out(StoreSource(store), 512)[1].chunks, "document_ids")
    return {document.text for i, document in enumerate(store.documents()) if i in ids}


def write(path, texts, field="text"):
    path.write_text("".join(json.dumps({field: text}) + "\n" for text in texts))
    return str(path)


def scored(dictionaries, **request):
    """The texts that would be scored, the dictionaries that cannot be checked, and how many documents are left out."""
    with left_out.collecting() as omissions:
        split, unchecked = open_unseen(dictionaries, Request(**request), 10**6)
    windows = split.source
    ids = windows.layout.documents_at(split.source.chunk_edges[split.chunks])
    texts = {document.text for i, document in enumerate(windows.documents()) if i in ids}
    return texts, unchecked, sum(each.count for each in omissions if "trained on" in each.cause)


def as_released(dictionary, **data):
    config = dictionary.config | {"data": dictionary.config["data"] | data}
    before = {key: value for key, value in dictionary.data.items() if key != "training_chunks"}
    return dataclasses.replace(dictionary, trained_on=None, data=before, config=config)


@pytest.mark.parametrize("change", ["{}\n", " {}", "{:.120}", "{} and a little more"])
def test_near_copies_of_training_documents_are_left_out(trained, texts, held_out, tmp_path, change):
    seen = [text for text in texts if text not in held_out and len(text) > 120]
    changed = write(tmp_path / "a.jsonl", [*map(change.format, seen), *NEW])
    assert scored({"run": load_dictionary(trained)}, text=[changed]) == (set(NEW), [], len(seen))


def test_training_documents_are_found_in_packed_rows_of_ids(trained, stream, texts, held_out, tmp_path):
    tokenize = stream.model.repository.tokenizer
    seen = [ids for ids in tokenize([text for text in texts if text not in held_out])["input_ids"] if len(ids) >= 32]
    new, *others = tokenize(NEW)["input_ids"]
    rows = write(tmp_path / "ids.jsonl", [*([*new, 0, *ids[:32]] for ids in seen), *others], "input_ids")
    assert scored({"run": load_dictionary(trained)}, text=[rows]) == (set(NEW), [], len(seen))


def test_training_documents_are_left_out_whatever_the_source(trained, stream, texts, held_out, tmp_path):
    changed = write(tmp_path / "a.jsonl", [NEW[0], *texts[::-1], NEW[1]])
    store = harvest(TextStream(stream.model, 1, [changed], 10**6, 20), tmp_path / "store")
    ids = write(tmp_path / "ids.jsonl", stream.model.repository.tokenizer(texts + NEW)["input_ids"], "input_ids")
    snapshot = next((trained / "snapshots").iterdir())
    for request in ({"text": [changed]}, {"data": [str(store.folder)]}, {"text": [ids]}):
        for path in (trained, snapshot):
            found = scored({"it": load_dictionary(path)}, **request)
            assert found == (held_out | set(NEW), [], len(texts) - len(held_out))


def test_eval_on_its_own_text_gives_the_held_out_score(run, trained, text_file, texts, held_out, tmp_path):
    assert run("export", trained, "--step=200", "--out", tmp_path / "exported")[0] == 0
    own, from_text = (
        json.loads(run("eval", *arguments, "--splice-tokens=0", "--json")[1])
        for arguments in ([trained], [tmp_path / "exported", "--text", text_file])
    )
    assert from_text["held_out"] and from_text["tokens"] == own["tokens"]
    assert from_text["dictionaries"][0]["fvu"] == pytest.approx(own["dictionaries"][0]["fvu"], rel=1e-3)
    assert [each["count"] for each in from_text["left_out"]] == [len(texts) - len(held_out)]


def test_a_long_file_is_recognised_after_its_cuts_have_moved(trained, stream, texts, tmp_path):
    words, rng = " ".join(texts).split(), np.random.default_rng(0)
    old, new = ("\n".join(" ".join(rng.choice(words, 20)) for _ in range(lines)) for lines in (1600, 1000))
    (path := tmp_path / "a.txt").write_text(old)
    trained_on = hashes_of(whole(TextStream(stream.model, 1, [path], 10**6, 32)))
    path.write_text(f"{new}\n{old}")
    dictionary = dataclasses.replace(load_dictionary(trained), trained_on=trained_on)
    (passage,), _, left = scored({"it": dictionary}, text=[str(path)])
    assert passage in new and left == 3


def test_every_dictionary_that_is_compared_counts(trained, stream, text_file, held_out, tmp_path):
    first, *others = sorted(held_out)
    source = TextStream(stream.model, 1, [write(tmp_path / "a.jsonl", others)], 10**6, 32)
    dictionary = load_dictionary(trained)
    second = dataclasses.replace(dictionary, trained_on=hashes_of(whole(source)))
    imported = dataclasses.replace(dictionary, trained_on=None, config={}, data={})
    dictionaries = {"first": dictionary, "second": second, "imported": imported}
    assert scored(dictionaries, text=[str(text_file)])[:2] == ({first}, ["imported"])
    with pytest.raises(BsfError, match="trained on all of this"):
        scored(dictionaries, text=[str(tmp_path / "a.jsonl")])


def test_a_released_dictionary_is_checked_while_its_data_lasts(
    trained, store, stream, texts, held_out, tmp_path, monkeypatch
):
    changed = write(tmp_path / "a.jsonl", texts + NEW)
    dictionary = load_dictionary(trained)
    ids = write(tmp_path / "ids.jsonl", stream.model.repository.tokenizer(texts + NEW)["input_ids"], "input_ids")
    bare = dataclasses.replace(store.layout, marks=None, mark_owners=None)
    monkeypatch.setattr(Store, "layout", property(lambda self: bare))  # as that release wrote it
    for text in (changed, ids):
        assert scored({"it": as_released(dictionary)}, text=[text])[:2] == (held_out | set(NEW), [])
    monkeypatch.undo()
    again = harvest(TextStream(stream.model, 1, [changed], 10**6, 32), tmp_path / "store")
    lost = {"it": as_released(dictionary, path=str(again.folder))}
    assert scored(lost, data=[str(store.folder)])[:2] == (held_out, [])
    assert scored(lost, text=[changed])[1] == ["it"]
    with pytest.raises(BsfError, match="its data has changed"):
        scored(lost)


def test_rows_of_arrays_are_recognised_in_other_files(tmp_path):
    x = np.random.default_rng(0).standard_normal((3000, 12), "f")
    x[::100] = 1  # like the row of BOS, which all data has
    np.save(tmp_path / "train.npy", x[:1000])
    dictionary = dataclasses.replace(
        random_dictionary(), trained_on=hashes_of(whole(open_source([tmp_path / "train.npy"])))
    )
    np.save(tmp_path / "all.npy", np.concatenate([x[1000:1300], x[:1000].astype("d"), x[1300:]]))
    split, unchecked = open_unseen({"it": dictionary}, Request([str(tmp_path / "all.npy")]), 10**6)
    assert split.chunks.tolist() == [0, 1, *range(11, 24)]  # the training rows are 300 to 1,299
    assert not unchecked


def test_a_copy_of_an_array_is_not_evaluated_on(tmp_path):
    x = np.random.default_rng(0).standard_normal((60, 128, 12), "f")  # in chunks
    np.save(tmp_path / "a.npy", x.reshape(-1, 12))
    np.save(tmp_path / "b.npy", x[:30].reshape(-1, 12))
    inputs = open_inputs(small_config(tmp_path, eval__tokens=1024), {})
    held_out = inputs.evaluation.chunks
    unseen = np.setdiff1d(held_out % 60, inputs.training.chunks % 60)
    assert 0 < len(unseen) < len(held_out)
    inputs.leave_out_copies(inputs.trained_on)
    np.testing.assert_array_equal(np.unique(inputs.held_out), np.unique(x[unseen]))


def test_a_streamed_run_from_another_folder(run, tiny_gpt2, texts, tmp_path, monkeypatch):
    """Its paths are relative, its model runs in bfloat16, and its thresholds decide how many blocks are active."""
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    shutil.copytree(tiny_gpt2[0], "model")
    write(project / "a.jsonl", texts)
    data = {"data__text": "*.jsonl", "data__model": "model", "data__layer": 1, "data__context_length": 32}
    config = small_config("", **data, data__dtype="bfloat16", model__kind="group_lasso", train__tokens=1280)
    result = train(config, workdir := tmp_path / "run")
    assert result.metrics["active_blocks"] == pytest.approx(result.metrics["eval_active_blocks"], abs=0.01)
    assert result.metrics["active_latents"] == pytest.approx(2 * result.metrics["eval_active_blocks"], abs=0.01)
    assert str(tmp_path) not in (workdir / "export/dictionary.json").read_text()

    monkeypatch.chdir(tmp_path)
    dictionaries = {"run": load_dictionary(workdir)}
    before = scored(dictionaries, dictionary="run")[0]
    write(project / "b.jsonl", NEW)
    assert scored(dictionaries, dictionary="run")[0] == before | set(NEW)
    model = open_requested(dictionaries, Request(backend="torch", dictionary="run"), None).source.model
    assert (model.backend, model.dtype) == ("torch", "bfloat16")


def test_later_commands_load_the_model_as_it_was_harvested(run, tiny_gpt2, text_file, trained, tmp_path):
    flags = "--layer=1", "--tokens=300", "--context-length=32", "--dtype=bfloat16"
    assert run("harvest", "--model", tiny_gpt2[0], "--text", text_file, *flags, "--out", tmp_path / "store")[0] == 0
    source = open_source([tmp_path / "store"])
    assert model_of(source.site, Request()).dtype == "bfloat16"
    exact = TextStream(model_of(load_dictionary(trained).site, Request()), 1, [text_file], 300, 32).read(np.arange(5))
    errors = np.abs(source.read(np.arange(5)).astype("f") - exact.astype("f"))
    assert 0 < errors.max() < 0.05 * np.abs(exact.astype("f")).max()

    write_dictionary(tmp_path / "old", dataclasses.replace(load_dictionary(trained), data=source.identity))
    header = json.loads((path := tmp_path / "old/dictionary.json").read_text())
    del header["compute_dtype"]  # the first release had it only under `data`
    path.write_text(json.dumps(header))
    assert load_dictionary(tmp_path / "old").site.compute_dtype == "bfloat16"

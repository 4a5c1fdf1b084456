import json
import logging
import shutil

import numpy as np
import pytest
from jax.sharding import NamedSharding

from benchmarks.absent_model import QWEN_27B
from bsf_jax import lm
from bsf_jax.analysis import load_dictionary
from bsf_jax.config import load_config
from bsf_jax.data import inputs
from bsf_jax.data.order import Order
from bsf_jax.data.pipeline import batches
from bsf_jax.data.sources import StoreSource, whole
from bsf_jax.data.stream import TextStream
from bsf_jax.devices.mesh import BY_TOKEN, make_mesh
from bsf_jax.encoding.request import Request, open_unseen
from bsf_jax.formats import files
from bsf_jax.jobs import sweep
from bsf_jax.training import train, train_together
from bsf_jax.training.plan import plan
from tests.helpers import small_config, small_settings


@pytest.fixture
def streaming(tiny_gpt2, text_file):
    return {"data__text": text_file, "data__model": tiny_gpt2[0], "data__layer": 1, "data__context_length": 32}


@pytest.fixture
def computed(monkeypatch):
    """For each pass of a model, how many tokens of text it held."""
    counts = []
    run = lm.LanguageModel.run

    def counting(model, tokens, *arguments):
        counts.append(int((tokens.positions > 0).sum()))
        return run(model, tokens, *arguments)

    monkeypatch.setattr(lm.LanguageModel, "run", counting)
    return counts


def reuse_of(workdir):
    return load_dictionary(workdir).config["data"]["reuse"]


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_a_stream_computes_each_buffer_once_and_serves_its_stores_batches(
    backend, tiny_gpt2, text_file, store, computed
):
    def read(source):
        split = whole(source)
        order = Order(split.chunk_lengths, 0, 64, 512, reuse=3, most_tokens=1024)
        sharding = NamedSharding(make_mesh(4, 2, 2), BY_TOKEN)
        return np.array(list(batches([source], split.chunks, order, range(5, 48), sharding)), np.float32)

    stream = TextStream(lm.load(tiny_gpt2[0], backend=backend), 1, [text_file], 10**6, 32)
    np.testing.assert_allclose(read(stream), read(StoreSource(store)), rtol=2**-7, atol=1e-5)
    assert 1024 <= sum(computed) <= 1024 + 3 * 31  # a window that the end of a buffer cuts is run whole


def test_a_run_reads_its_share_of_the_text_and_resumes_exactly(streaming, tmp_path, computed, caplog, monkeypatch):
    monkeypatch.setattr(inputs, "_DOCUMENT_SLACK", 256)  # so that the sample is smaller than the text
    config = small_config("", **streaming, data__reuse=4, data__shuffle_tokens=640)
    with caplog.at_level(logging.INFO, "bsf_jax"):
        result = train(config, tmp_path / "whole")
    assert "computes the activations of 1,280 tokens, and trains on each 4 times" in caplog.text
    assert result.metrics["tokens"] == 5120
    assert sum(computed) - result.metrics["eval_tokens"] == pytest.approx(1280, abs=4 * 31)

    # Step 30 lies in the third use of the second buffer.
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed", ignore=shutil.ignore_patterns("export", "40"))
    train(config, tmp_path / "resumed")
    dictionary = load_dictionary(tmp_path / "whole")
    np.testing.assert_array_equal(load_dictionary(tmp_path / "resumed").frames, dictionary.frames)

    assert dictionary.data["tokens"] >= 5120  # the windows that were run come from all over a larger sample

    unseen, _ = open_unseen({"it": dictionary}, Request(), 10**6)
    assert unseen.source.identity["token_digest"] == dictionary.data["token_digest"]
    assert unseen.chunks.tolist() == list(
        range(dictionary.data["training_chunks"][1], len(unseen.source.chunk_edges) - 1)
    )


def test_runs_on_one_stream_agree_on_their_reuse(streaming, tmp_path):
    settings = small_settings("", **streaming, train__tokens=1024, data__shuffle_tokens=0, model__num_blocks=8)
    del settings["model.k"]
    members = sweep.expand("base", settings, {"model.k": [4, 1]})
    alone = [plan(member.config, "cpu")["reuse"] for member in members.values()]
    assert alone[0] > alone[1] > 1

    sweep.write_sweep(tmp_path, members)
    train(members["k=4"].config, tmp_path / "k=4")
    assert reuse_of(tmp_path / "k=4") == alone[1]

    # A run keeps what it began with, and a new run beside it takes the same.
    shutil.copytree(tmp_path / "k=4", tmp_path / "other/old", ignore=shutil.ignore_patterns("export"))
    train_together({tmp_path / "other" / name: members["k=4"].config for name in ("new", "old")})
    assert reuse_of(tmp_path / "other/new") == alone[1]


def test_a_run_that_began_with_no_record_of_reuse_goes_on_without(streaming, tmp_path):
    config = small_config("", **streaming, model__num_blocks=8)
    assert plan(config, "cpu")["reuse"] > 1
    train(small_config("", **streaming, model__num_blocks=8, data__reuse=1), tmp_path / "whole")
    shutil.copytree(tmp_path / "whole", tmp_path / "old", ignore=shutil.ignore_patterns("export", "40"))
    record = files.read_json(tmp_path / "old/run.json")
    del record["config"]["data.reuse"], record["derived"]["data.reuse"]
    files.write_json(tmp_path / "old/run.json", record)
    train(config, tmp_path / "old")
    np.testing.assert_array_equal(*(load_dictionary(tmp_path / name).frames for name in ("old", "whole")))


def test_the_default_follows_the_sizes_and_the_plan_counts_it(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_27B))

    def planned(hardware="h100", **settings):
        settings = {key.replace("__", "."): value for key, value in settings.items()}
        return plan(load_config("qwen27b", {"data.model": tmp_path, "data.text": "corpus"} | settings), hardware, 64)

    once = planned(data__reuse=1)
    four_times = planned(data__reuse=4)
    assert four_times["steps"] == once["steps"]
    assert four_times["model_operations"] == pytest.approx(once["model_operations"] / 4, rel=1e-4)

    large = {"data__shuffle_tokens": 2**26, "train__tokens": 1e8}
    assert planned(**large)["reuse"] == planned("v5p", **large)["reuse"] == 4
    assert planned(**large, data__layer=6)["reuse"] == 2  # seven layers cost about four steps
    assert planned(**large | {"train__tokens": 1e9})["reuse"] == 1  # the buffer would hold too little of the text
    assert planned(**large | {"train__tokens": 1e7})["reuse"] == 1  # and here, too few tokens for so many blocks
    assert planned()["reuse"] == 1

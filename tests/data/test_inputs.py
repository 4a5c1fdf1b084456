"""Text, images and activations as other tools save them."""

import json
import zlib

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import safetensors.numpy
from PIL import Image

from bsf_jax import left_out, lm
from bsf_jax.data.harvest import harvest, harvest_layers
from bsf_jax.data.images import ImageStream
from bsf_jax.data.stream import TextStream
from bsf_jax.errors import BsfError
from bsf_jax.formats.store import DTYPE
from bsf_jax.readers import text
from bsf_jax.readers.arrays import Arrays
from bsf_jax.training import train
from tests.helpers import small_config, worst_token_error

RECORDS = [{"text": 'one, "two"', "domain": "a"}, {"text": "caf\u00e9\nthree", "domain": "b"}]
TABLE = 'text,domain\n"one, ""two""",a\n"caf\u00e9\nthree",b\n'
CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]


def read(*patterns):
    files = [text.read_file(path, "text", None, left_out.Counts()) for path in text.find_text_files(patterns)]
    return [{"text": each.text, **each.fields} for documents in files for each in documents]


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        "My corpus\n\n" + TABLE.replace("text,", " Text ,") + ",\n\n",
        TABLE.replace(",d", ";d").replace('",', '";'),
        TABLE.replace(",d", "\td").replace('",', '"\t'),
    ],
)
def test_tables_as_people_save_them(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content.encode())
    assert read(tmp_path) == RECORDS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text\nfine\none, two\n", "line 3 has 2 cells"),
        ("a.csv", 'text\n"never closed\nnext\n', "line 2 has a stray quotation"),
        ("a.csv", "body,domain\nx,y\n", "no column 'text'.*body,domain"),
        ("a.parquet", "text\nx\n", "damaged"),
        ("a.xlsx", "", "Save it as CSV"),
    ],
)
def test_bad_tables_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(BsfError, match=message):
        read(tmp_path / name)


def test_parquet_and_datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), tmp_path / "set" / "test.parquet")
    datasets.Dataset.from_list(RECORDS).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "set") == read(tmp_path / "saved") == read(f"dataset:{tmp_path}/set::test") == RECORDS
    with pytest.raises(BsfError, match="train"):
        read(f"dataset:{tmp_path}/set")


def test_conversations_go_through_the_template(tmp_path, tiny_gpt2):
    shared = [{"from": "human", "value": "Hello"}, {"from": "gpt", "value": "Good day"}]
    (tmp_path / "a.jsonl").write_text(f"{json.dumps({'messages': CHAT})}\n{json.dumps({'conversations': shared})}\n")
    model = lm.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    stream, expected = TextStream(model, 0, [tmp_path], 1000), model.repository.tokenizer.apply_chat_template(CHAT)
    for window in (0, 1):
        assert [*stream.contents.site.delimiters.opening, *stream.read(np.array([window]), "token_ids")] == expected[
            "input_ids"
        ]
    with pytest.raises(BsfError, match=r"record 1.*no chat template"):
        TextStream(lm.load(tiny_gpt2[0]), 0, [tmp_path], 1000, 32)


def test_several_layers_in_one_pass(stream, store, tmp_path, monkeypatch):
    outs, windows = {0: tmp_path / "0", 1: tmp_path / "1"}, np.arange(40)
    first, second = harvest_layers(stream, outs, shard_tokens=2048)
    np.testing.assert_array_equal(second.read(windows), store.read(windows))
    np.testing.assert_array_equal(
        first.read(windows), harvest(stream.at(0, "residual"), tmp_path / "alone", 2048).read(windows)
    )
    deleted = {path: path.read_bytes() for path in (first.shard_path(0), first.shard_path(1), second.shard_path(1))}
    for path in deleted:
        path.unlink()
    untouched = second.shard_path(0).stat().st_ino
    asked, start = [], stream.start_capture
    monkeypatch.setattr(stream, "start_capture", lambda windows, sites: asked.append(sites) or start(windows, sites))
    harvest_layers(stream, outs)
    assert [[site.layer for site in sites] for sites in asked] == [[0, 1]]  # both shards are in one group
    assert {path: path.read_bytes() for path in deleted} == deleted
    assert second.shard_path(0).stat().st_ino == untouched


def test_patches_of_images(tmp_path):
    import torch
    import transformers

    name, rng = "facebook/dinov2-small", np.random.default_rng(0)
    for i, (mode, size) in enumerate([("RGB", (300, 240)), ("L", (90, 400)), ("RGBA", (256, 256))]):
        Image.fromarray(rng.integers(0, 256, (9, 9, 3), np.uint8)).resize(size).convert(mode).save(
            tmp_path / f"{i}.PNG"
        )
    store = harvest(ImageStream(lm.load(name), 1, [tmp_path], 10**6), tmp_path / "store")
    origin = list(store.documents())[store.layout.document_ids[2]].origin
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(
        Image.open(origin).convert("RGB"), return_tensors="pt"
    )
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(name)(**pixels, output_hidden_states=True).hidden_states[2]
    assert worst_token_error(store.read(np.array([2])).astype(np.float32), expected[0, 1:].numpy()) < 5e-3
    assert store.contents.tokens == 3 * 256
    config = small_config(
        "", data__images=tmp_path, data__model=name, data__layer=1, train__tokens=1280, eval__tokens=64
    )
    assert train(config, tmp_path / "run").metrics["eval_fvu"] < 1
    (tmp_path / "bad.jpg").write_bytes(b"no image")
    with pytest.raises(BsfError, match=r"bad\.jpg is damaged"):
        ImageStream(lm.load(name), 1, [tmp_path], 10**6)


def test_activations_in_safetensors(tmp_path):
    x = np.random.default_rng(0).standard_normal((300, 6)).astype(DTYPE)
    safetensors.numpy.save_file({"ids": np.arange(300), "resid": x}, tmp_path / "a.safetensors", {"by": "a user"})
    arrays = Arrays([tmp_path])
    np.testing.assert_array_equal(arrays.read(np.array([2, 0])), np.concatenate([x[256:], x[:128]]))
    rows_read = []
    assert arrays.checksum(0, rows_read.append) == zlib.crc32(x.tobytes())
    assert sum(rows_read) == 300
    safetensors.numpy.save_file({"a": x, "b": x}, tmp_path / "a.safetensors")
    with pytest.raises(BsfError, match="one tensor of floats"):
        Arrays([tmp_path])

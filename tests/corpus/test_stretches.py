"""A corpus that is far larger than the sample is still sampled from all over."""

import collections
import gzip
import json

import pyarrow.parquet
import pytest

from bsf_jax import left_out
from bsf_jax.corpus import sample, text_files
from bsf_jax.corpus.tokenizer import Tokenizer
from bsf_jax.data.stream import TextStream
from bsf_jax.readers.stretches import stretches_of
from bsf_jax.readers.text import read_file

RECORDS = [{"text": f"{i // 1000} {i:04} abc é"} for i in range(8000)]  # sorted by their first word
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def write(folder, name):
    path = folder / name
    if name == "dataset":
        path.mkdir()
        for shard in range(8):
            table = pyarrow.Table.from_pylist(RECORDS[1000 * shard : 1000 * (shard + 1)])
            pyarrow.parquet.write_table(table, path / f"train-{shard}.parquet")
        return f"dataset:{path}"
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), path, row_group_size=250)
    elif path.suffix == ".txt":
        path.write_bytes("".join(f"{record['text']}\r\n<|endoftext|>\r\n" for record in RECORDS).encode())
    elif path.suffix == ".csv":
        path.write_text("text\n" + "".join(f"{record['text']}\n" for record in RECORDS))
    else:
        path.write_bytes(gzip.compress(LINES.encode()) if path.suffix == ".gz" else LINES.encode())
    return path


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.txt", "a.csv", "a.jsonl.gz", "dataset"])
def test_a_sorted_corpus_is_sampled_from_all_over(stream, tmp_path, monkeypatch, name):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(sample, "_LEAST_SURVEYED_BYTES", 1)
    monkeypatch.setattr(sample, "_SURVEYED_BYTES_PER_TOKEN", 2)  # a tenth of the text
    monkeypatch.setattr(text_files, "_LARGE_BYTES", 1)
    monkeypatch.setattr(text_files, "_STRETCHES", 32)
    part = TextStream(stream.model, 1, [write(tmp_path, name)], 6000, 32)
    counts = collections.Counter(document.text[0] for document in part.documents())
    assert len(counts) == 8
    assert max(counts.values()) < 2 * min(counts.values())
    assert any("far larger" in omission.cause for omission in part.omissions)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.txt"])
@pytest.mark.parametrize("count", [2, 7, 100])
def test_stretches_hold_every_line_once(tmp_path, name, count):
    def lines(source):
        return [line for each in read_file(source, "text", None, left_out.Counts()) for line in each.text.split("\n")]

    path = write(tmp_path, name)
    stretches = stretches_of(path, path.stat().st_size, count)
    assert len(stretches) == min(count, 32 if name == "a.parquet" else count)
    assert sum(stretch.share for stretch in stretches) == pytest.approx(1)
    assert [line for stretch in stretches for line in lines(stretch)] == lines(path)


@pytest.mark.parametrize(
    "record", [{"text": "abc def\n" * 2**19}, {"text": "abc " * 2**20}, {"input_ids": [5, 6] * 2**19}]
)
def test_a_small_sample_does_not_tokenize_all_of_a_vast_record(stream, tmp_path, monkeypatch, record):
    counts = []
    tokenize = Tokenizer.tokenize

    def counted(self, documents):
        for each in tokenize(self, documents):
            counts.append(len(each.token_ids))
            yield each

    monkeypatch.setattr(Tokenizer, "tokenize", counted)
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    assert TextStream(stream.model, 1, [tmp_path / "a.jsonl"], 1000, 32).contents.tokens == 1000
    assert 1000 <= sum(counts) < 2**18

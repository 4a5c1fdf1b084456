"""Drawing a sample of a corpus, and keeping it in the cache."""

import collections
import concurrent.futures
import hashlib
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import zlib

import numpy as np
import pytest

from bsf_jax import left_out
from bsf_jax.corpus import sample, text_files, token_shards
from bsf_jax.corpus.cache import VARIABLE
from bsf_jax.corpus.text_files import TextFiles
from bsf_jax.corpus.tokenizer import Tokenizer
from bsf_jax.data.harvest import harvest
from bsf_jax.data.held_out import hold_out
from bsf_jax.data.inputs import open_inputs
from bsf_jax.data.stream import TextStream
from bsf_jax.errors import BsfError
from bsf_jax.formats.store import Store
from tests.helpers import small_config


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def draw(stream):
    return lambda path, tokens: TextStream(stream.model, 1, [path], tokens, 32)


@pytest.fixture
def tokenized(monkeypatch):
    """The texts that are tokenized during the test."""
    texts, tokenize = [], Tokenizer.tokenize

    def watched(self, documents):
        for each in tokenize(self, documents):
            texts.append(each.document.text)
            yield each

    monkeypatch.setattr(Tokenizer, "tokenize", watched)
    return texts


def write(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def all_ids(stream):
    return stream.read(np.arange(len(stream.layout.window_edges) - 1), "token_ids").tolist()


def omissions_of(stream):
    with left_out.collecting() as omissions:
        stream.report_omissions()
    return {(each.unit, each.cause.split()[0]): each.count for each in omissions}


def test_a_quarter_of_200_files_comes_from_all_of_them(draw, tmp_path):
    for file in range(200):
        write(tmp_path / "text" / f"{file}.jsonl", [{"text": f"{file:03} {i:02} ab", "file": file} for i in range(20)])
    quarter = draw(tmp_path / "text", draw(tmp_path / "text", 10**6).contents.tokens // 4)
    files = [document.fields["file"] for document in quarter.documents()]
    assert len(set(files)) >= 195  # a file is missed with a chance of 0.75^20, or 0.3%
    assert omissions_of(quarter) == {("document", "not"): 4000 - len(files)}


@pytest.mark.parametrize("distinct", [2400, 1])
def test_a_quarter_of_a_sorted_file_has_every_decade(draw, tmp_path, distinct):
    path = write(tmp_path / "a.jsonl", [{"text": f"{i % distinct:04} abc", "decade": i // 100} for i in range(2400)])
    quarter = draw(path, draw(path, 10**6).contents.tokens // 4)
    counts = collections.Counter(document.fields["decade"] for document in quarter.documents())
    assert len(counts) == 24
    assert 10 <= min(counts.values()) <= max(counts.values()) <= 42  # 25, with a standard deviation of 4.3


def test_a_vast_corpus_is_read_in_part_and_says_so(draw, tmp_path, monkeypatch):
    monkeypatch.setattr(sample, "_LEAST_SURVEYED_BYTES", 1)
    monkeypatch.setattr(text_files, "_FAR_BYTES", 1)
    for file, count in enumerate([3000, 9000]):
        records = [{"text": f"{file} {i:04} abc def gha", "file": file} for i in range(count)]
        with write(tmp_path / "text" / f"{file}.jsonl", records).open("a") as lines:
            lines.write("This line is no JSON, and is never reached.\n")
    part = draw(tmp_path / "text", 1500)
    assert part.contents.tokens == 1500
    assert omissions_of(part)["file ending", "the"] == 2
    assert np.mean([document.fields["file"] for document in part.documents()]) == pytest.approx(0.75, abs=0.12)


def test_later_commands_neither_read_nor_tokenize(draw, text_file, tokenized, monkeypatch):
    first = draw(text_file, 3000)
    assert len(tokenized) < 100  # of 150, of which it needs about 70
    tokenized.clear()
    monkeypatch.setattr(TextFiles, "read", None)
    again = draw(text_file, 3000)
    smaller = draw(text_file, 1000)
    assert not tokenized
    assert all_ids(again) == all_ids(first)
    assert omissions_of(again) == omissions_of(first)
    assert set(smaller.layout.document_hashes) < set(first.layout.document_hashes)


def test_a_changed_file_is_read_again(draw, stream, tmp_path):
    for text in ("abc def", "fed cba"):
        path = write(tmp_path / "a.jsonl", [{"text": text}])
        assert stream.model.repository.tokenizer.decode(all_ids(draw(path, 100))) == text


def test_the_cache_knows_a_file_by_all_that_decides_its_reading_and_no_more(draw, tmp_path, cache):
    path = write(tmp_path / "a.data", [{"text": "abc def"}])
    for name, text in (("a.txt", path.read_text().strip()), ("a.jsonl", "abc def")):
        (tmp_path / name).symlink_to(path)
        assert [document.text for document in draw(tmp_path / name, 100).documents()] == [text]

    path.chmod(0o600)
    (tmp_path / "moved").mkdir()
    moved = path.rename(tmp_path / "moved" / "a.jsonl")
    stamp = draw(moved, 100).stamp
    assert len(list(cache.glob("*/sample-*"))) == 2

    times = moved.stat()
    write(moved, [{"text": "fed cba"}])
    os.utime(moved, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert draw(moved, 100).stamp != stamp


def test_tokenizing_resumes_and_mends_the_cache(draw, stream, text_file, texts, cache, tokenized, monkeypatch):
    monkeypatch.setattr(token_shards, "_SHARD_TOKENS", 1000)
    write_shard, calls = token_shards._write_shard, itertools.count()

    def interrupted(*arguments):
        if next(calls) == 3:
            raise KeyboardInterrupt
        write_shard(*arguments)

    monkeypatch.setattr(token_shards, "_write_shard", interrupted)
    with pytest.raises(KeyboardInterrupt):
        draw(text_file, 10**6)
    assert 0 < len(tokenized) < len(texts)
    assert all_ids(draw(text_file, 10**6)) == all_ids(stream)
    assert tokenized == texts
    for prefix in ("ids", "shard", "sample", "survey"):
        path = next(cache.glob(f"*/{prefix}*"))
        path.write_bytes(path.read_bytes()[:-1])
        mended = draw(text_file, 10**6)
        assert all_ids(mended) == all_ids(stream)
        assert [document.text for document in mended.documents()] == texts


def test_two_jobs_at_once_get_their_own_samples(draw, text_file, cache):
    counts = [2000, 2000, 5000, 500]
    with concurrent.futures.ThreadPoolExecutor(4) as jobs:
        together = [all_ids(each) for each in jobs.map(lambda count: draw(text_file, count), counts)]
    shutil.rmtree(cache)
    assert together == [all_ids(draw(text_file, count)) for count in counts]


_HOST = """
import json, os, sys
from pathlib import Path
import numpy as np
os.environ["BSF_TOKEN_CACHE"] += os.environ["BSF_PROCESS_ID"]
from bsf_jax.devices import hosts
hosts.join()
from bsf_jax.corpus.sample import Sampler
from bsf_jax.corpus.text_files import TextFiles
from bsf_jax.corpus.tokenizer import Tokenizer
from bsf_jax.lm.repository import Repository
drawn = Sampler(TextFiles(list(Path(sys.argv[2]).iterdir()), "text", Tokenizer(Repository(sys.argv[1])))).draw(3000)
texts = len(list(drawn.packed_documents(drawn.layout(32, 1).document_ids)))
print(json.dumps(hosts.gather(lambda: [drawn.token_ids()[np.arange(3000)].tolist(), texts])))
hosts.leave(0, "")
"""


def test_hosts_that_share_no_folder_share_the_work(draw, tiny_gpt2, texts, tmp_path):

    for file in range(3):
        write(tmp_path / "text" / f"{file}.jsonl", [{"text": text} for text in texts[file::3]])
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = os.environ | {"BSF_COORDINATOR": f"127.0.0.1:{free.getsockname()[1]}", "BSF_PROCESSES": "2"}
    command = [sys.executable, "-c", _HOST, tiny_gpt2[0], tmp_path / "text"]
    hosts = [subprocess.Popen(command, env=job | {"BSF_PROCESS_ID": i}, stdout=subprocess.PIPE) for i in "01"]
    outputs = [host.communicate(timeout=200)[0] for host in hosts]
    alone = draw(tmp_path / "text", 3000)
    assert json.loads(outputs[0]) == 2 * [[all_ids(alone), len(alone.layout.document_ids)]]
    assert len(list(tmp_path.glob("cache1/*/shard.*"))) >= 2


def test_input_ids_give_the_rows_of_their_text(draw, stream, tmp_path):
    tokenizer, texts = stream.model.repository.tokenizer, ["abc def 三月 gha", "bad cafe"]
    ids = tokenizer(texts)["input_ids"]
    from_ids = draw(write(tmp_path / "a.jsonl", [{"input_ids": [0, *ids[0]]}, {"input_ids": ids[1]}]), 100)
    assert all_ids(from_ids) in (ids[0] + ids[1], ids[1] + ids[0])  # with no second BOS
    assert [document.text for document in from_ids.documents()] == texts
    with pytest.raises(BsfError, match=rf"b\.jsonl:2 has the token id {len(tokenizer)},"):
        draw(write(tmp_path / "b.jsonl", [{"input_ids": [5]}, {"input_ids": [5, len(tokenizer)]}]), 100)


@pytest.mark.parametrize("seed", range(4))
def test_one_long_document_is_not_held_out(draw, texts, tmp_path, seed):
    records = [{"text": text} for text in [*texts[:30], f"{seed} " + " ".join(texts * 4)]]
    source = draw(write(tmp_path / "a.jsonl", records), 10**6)
    training, evaluation = hold_out(source, 32768)
    assert training.tokens + evaluation.tokens == source.chunk_edges[-1]
    assert 0.03 < evaluation.tokens / source.chunk_edges[-1] < 0.11
    sides = [set(source.layout.documents_at(source.chunk_edges[each.chunks])) for each in (training, evaluation)]
    assert not sides[0] & sides[1]


def test_jobs_of_the_first_release_keep_their_sample(draw, stream, tiny_gpt2, texts, tmp_path):
    """That release took a document from each file in turn, of any split, and laid them out by their hashes."""
    by_file = {f"{name}.jsonl": texts[file::3] for file, name in enumerate(["train-0", "train-1", "test"])}
    for name, some in by_file.items():
        write(tmp_path / "text" / name, [{"text": text} for text in some])
    in_turn = itertools.chain(*zip(*map(by_file.get, sorted(by_file, key=lambda name: zlib.crc32(name.encode())))))  # noqa: B905
    taken = {}
    for text in in_turn:
        if room := 2000 - sum(map(len, taken.values())):
            key = int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little")
            taken[key] = stream.model.repository.tokenizer(text)["input_ids"][:room]
    expected = [token for key in sorted(taken) for token in taken[key]]
    now = draw(tmp_path / "text", 2000)
    edges = np.cumsum([0, *(len(taken[key]) for key in sorted(taken))])
    digest = hashlib.sha256(edges.tobytes() + np.array(expected, np.int32).tobytes()).hexdigest()[:16]
    released = now.resuming({"token_digest": digest})
    assert all_ids(released) == expected != all_ids(now)

    store = harvest(released, tmp_path / "store", shard_tokens=512)
    store.shard_path(1).unlink()
    assert all_ids(Store(harvest(now, store.folder).folder)) == expected
    settings = {"data__text": tmp_path / "text", "data__model": tiny_gpt2[0], "data__layer": 1, "eval__tokens": 0}
    config = small_config("", **settings, data__context_length=32, train__tokens=2000)
    assert all_ids(open_inputs(config, {"data": store.contents.flat()}).training.source) == expected


def test_jobs_of_the_second_release_keep_their_files(draw, tmp_path):
    """That release took `testing.md` for a split."""
    (tmp_path / "text").mkdir()
    for name in ("feeding.md", "testing.md", "training.md"):
        (tmp_path / "text" / name).write_text(name)
    now = draw(tmp_path / "text", 100)
    then = TextStream(now.model, 1, [tmp_path / "text" / "feeding.md", tmp_path / "text" / "training.md"], 100, 32)
    assert len(list(now.documents())) == 3
    assert all_ids(now.resuming({"token_digest": then.contents.token_digest})) == all_ids(then)

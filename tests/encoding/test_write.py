import dataclasses
import json
import shutil
import tracemalloc

import numpy as np
import pytest

from bsf_jax import left_out
from bsf_jax.analysis import load_codes, load_dictionary
from bsf_jax.data.harvest import harvest
from bsf_jax.data.sources import StoreSource, whole
from bsf_jax.data.stream import TextStream
from bsf_jax.encoding import write as encoding
from bsf_jax.encoding.encoder import MeshEncoder
from bsf_jax.errors import BsfError
from bsf_jax.formats.codes import CodesFolder
from bsf_jax.formats.store import Store
from bsf_jax.kinds import KINDS
from tests.commands import bsf, on
from tests.helpers import as_dense, random_dictionary


def load_all(folder):
    return folder.load(lambda rows, entries: True)


@pytest.mark.parametrize("num_blocks", [201, 202, 200])  # meshes of (4, 1), (2, 2) and (1, 4)
@pytest.mark.parametrize("kind", KINDS)
def test_the_mesh_gives_numpys_codes(kind, num_blocks):
    dictionary, x = random_dictionary(kind, num_blocks), 5 * np.random.default_rng(0).standard_normal((70, 12), "f")
    found, expected = MeshEncoder(dictionary, batch_size=30)(x), dictionary.encode(x)
    np.testing.assert_allclose(as_dense(found, num_blocks), as_dense(expected, num_blocks), atol=1e-5)
    np.testing.assert_array_equal(found.blocks[:, 0], expected.blocks[:, 0])


def test_codes_keep_their_tokens_and_resume(trained, store, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "_SHARD_TOKENS", 1000)
    dictionary, split = load_dictionary(trained), whole(StoreSource(store))
    windows = split.chunks
    x = store.read(windows).astype(np.float32)
    strict = dictionary.normalization._replace(max_norm=np.quantile(np.linalg.norm(x, axis=1), 0.9))
    dictionary = dataclasses.replace(dictionary, normalization=strict)
    folder = encoding.write_codes(dictionary, split, tmp_path)
    (tmp_path / "codes-000002.safetensors").unlink()
    with pytest.raises(BsfError, match=r"has 1 of \d+ shards missing"):
        load_all(folder)
    codes = load_all(encoding.write_codes(dictionary, split, tmp_path))
    kept = dictionary.keeps(x)
    np.testing.assert_array_equal(codes.counts, dictionary.k * kept)
    np.testing.assert_allclose(codes.coordinates, dictionary.encode(x[kept]).coordinates.reshape(-1, 2), atol=1e-4)
    for name in ("token_ids", "document_ids", "positions"):
        np.testing.assert_array_equal(getattr(codes, name), store.read(windows, name))
    assert list(folder.documents()) == list(store.documents())
    with pytest.raises(BsfError, match="holds other codes"):
        encoding.write_codes(dataclasses.replace(dictionary, k=1), split, tmp_path)


@pytest.fixture
def encode_some(trained, store, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "_SHARD_TOKENS", 500)

    def encode(windows=store, tokens=2000, run=None):
        split = whole(StoreSource(windows) if isinstance(windows, Store) else windows)
        return encoding.write_codes(load_dictionary(trained), split, tmp_path / "codes", tokens, run).folder

    return encode


def test_only_the_encoded_documents_are_copied(encode_some, store, texts):
    encoded = load_codes(encode_some())
    ids_in_store = store.layout.documents_at(np.arange(encoded.num_tokens))
    assert len(encoded.documents) == len(set(ids_in_store)) < len(texts) / 2
    assert [encoded.documents[i].text for i in encoded.codes.document_ids] == [texts[i] for i in ids_in_store]
    assert "".join(f"\n{texts[i]}" for i in dict.fromkeys(ids_in_store)).startswith(encoded.text[0])


def test_the_same_command_mends_what_is_truncated(encode_some):
    folder = encode_some()
    for name in ("codes-000001.safetensors", "documents.jsonl.gz"):
        content = (folder / name).read_bytes()
        (folder / name).write_bytes(content[:-20])
        with pytest.raises(BsfError, match="truncated"):
            load_codes(folder)
        assert (encode_some() / name).read_bytes() == content


def test_corrected_fields_reach_the_store_and_the_codes(encode_some, stream, texts, tmp_path):
    for domain in ("wrong", "right"):
        (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text, "domain": domain}) for text in texts[:9]))
        store = harvest(TextStream(stream.model, 1, [tmp_path / "a.jsonl"], 10**6, 32), tmp_path / "store")
        for documents in (store.documents(), load_codes(encode_some(store)).documents):
            assert [document.fields for document in documents] == 9 * [{"domain": domain}]


def test_codes_disown_a_new_run_in_their_workdir(encode_some, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    folder = encode_some(run=str(run))
    assert load_codes(folder).run == run
    header = json.loads((run / "export/dictionary.json").read_text())
    header["config"]["seed"] += 1
    (run / "export/dictionary.json").write_text(json.dumps(header))
    assert load_codes(folder).run is None


def test_codes_are_held_once_and_only_as_many_as_fit(encode_some, monkeypatch):
    folder = CodesFolder(encode_some(tokens=None))
    tracemalloc.start()
    codes = load_all(folder)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * sum(array.nbytes for array in vars(codes).values())
    monkeypatch.setenv("BSF_CODES_GIB", "0.0005")
    with left_out.collecting() as omissions:
        part = load_codes(folder.folder).codes
    assert [each.count for each in omissions] == [len(codes.kept) - len(part.kept)]
    assert 1000 < len(part.kept) < 3000
    np.testing.assert_array_equal(part.coordinates, codes.coordinates[: part.edges[-1]])


@pytest.mark.usefixtures("without_torch")
def test_two_hosts_encode_and_the_codes_stand_alone(trained, store, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    bsf(*on(2), "encode", run, "--out", tmp_path / "codes")
    shutil.rmtree(run)
    assert len(load_all(CodesFolder(tmp_path / "codes")).kept) == store.contents.tokens
    assert load_dictionary(tmp_path / "codes" / "dictionary").digest == load_dictionary(trained).digest

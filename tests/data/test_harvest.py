import shutil

import numpy as np
import pytest

from bsf_jax import lm
from bsf_jax.data.harvest import harvest
from bsf_jax.data.sources import open_source
from bsf_jax.data.stream import TextStream
from bsf_jax.errors import BsfError
from bsf_jax.formats.store import Store
from tests.helpers import hf_residual


def all_windows(store):
    return np.arange(len(store.layout.window_edges) - 1)


def test_rows_are_what_transformers_gives_for_each_window(store, tiny_gpt2):
    for window in all_windows(store)[:25, None]:
        token_ids = store.read(window, "token_ids")
        expected = hf_residual(tiny_gpt2[1], [[0, *token_ids]], layer=1)[0, 1:]
        np.testing.assert_allclose(store.read(window).astype(np.float32), expected, rtol=2**-8, atol=1e-5)
        assert store.read(window, "positions").tolist() == list(range(1, len(token_ids) + 1))


def test_ids_lead_back_to_the_documents(store, texts):
    token_ids, document_ids = (store.read(all_windows(store), name) for name in ("token_ids", "document_ids"))
    vocabulary, documents = store.vocabulary(), list(store.documents())
    assert store.num_shards > 2
    assert [document.text for document in documents] == texts
    for i, document in enumerate(documents):
        assert "".join(vocabulary[token] for token in token_ids[document_ids == i]) == document.text
        assert document.fields == {"domain": f"d{i % 3}"}


def test_the_token_count_is_exact(tiny_gpt2, text_file, tmp_path):
    store = harvest(TextStream(lm.load(tiny_gpt2[0]), 0, [text_file], 777, 32), tmp_path)
    assert store.read(all_windows(store)).shape == (777, 32)


def test_a_special_token_in_the_text_stays_text(tiny_gpt2, tmp_path):
    (tmp_path / "a.txt").write_text("abc <|endoftext|> def")
    assert 0 not in TextStream(lm.load(tiny_gpt2[0]), 0, [tmp_path], 100, 32).read(np.array([0]), "token_ids")


def test_large_activations_do_not_overflow(save_gpt2, text_file, tmp_path):
    folder, _ = save_gpt2(lambda model: model.transformer.h[0].mlp.c_proj.bias.fill_(3e6))
    store = harvest(TextStream(lm.load(folder), 0, [text_file], 100, 32), tmp_path)
    np.testing.assert_allclose(store.read(all_windows(store)).astype(np.float32), 3e6, rtol=2**-8)


def test_nan_from_the_model_is_not_stored(save_gpt2, text_file, tmp_path):
    folder, _ = save_gpt2(lambda model: model.transformer.h[0].mlp.c_proj.bias.fill_(np.nan))
    with pytest.raises(BsfError, match="NaN"):
        harvest(TextStream(lm.load(folder), 0, [text_file], 100, 32), tmp_path)
    assert not list(tmp_path.glob("shard*"))


def test_a_harvest_resumes_and_rewrites_only_what_is_broken(stream, store, tmp_path):
    copy = Store(shutil.copytree(store.folder, tmp_path / "copy"))
    copy.shard_path(1).unlink()
    copy.shard_path(2).write_bytes(copy.shard_path(2).read_bytes()[:-1])
    untouched = copy.shard_path(0).stat().st_ino
    with pytest.raises(BsfError, match=r"2 of \d+ shards missing or truncated"):
        open_source([copy.folder])
    harvest(stream, copy.folder)
    assert copy.shard_path(0).stat().st_ino == untouched
    assert all(copy.shard_path(i).read_bytes() == store.shard_path(i).read_bytes() for i in range(store.num_shards))


def test_a_flipped_bit_is_noticed(store, tmp_path):
    copy = Store(shutil.copytree(store.folder, tmp_path / "copy"))
    np.memmap(copy.shard_path(0), np.uint8)[-1000] ^= 1
    with pytest.raises(BsfError, match=r"shard-000000.*checksum"):
        copy.read(all_windows(copy))


def test_other_contents_are_never_overwritten(tiny_gpt2, text_file, store, tmp_path):
    other = TextStream(lm.load(tiny_gpt2[0]), 2, [text_file], 10**6, 32)
    with pytest.raises(BsfError, match="layer: was 1, now 2"):
        harvest(other, store.folder)
    (tmp_path / "vocabulary.json").write_text("mine")
    with pytest.raises(BsfError, match="would be overwritten"):
        harvest(other, tmp_path)


def test_empty_text_is_refused(tiny_gpt2, tmp_path):
    (tmp_path / "a.txt").write_text(" \n\n")
    with pytest.raises(BsfError, match="text is empty"):
        TextStream(lm.load(tiny_gpt2[0]), 0, [tmp_path], 100, 32)

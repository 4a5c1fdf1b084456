import dataclasses
import shutil

import numpy as np
import pytest

from bsf_jax.analysis import load_dictionary
from bsf_jax.data.sources import TextSource, whole
from bsf_jax.errors import BsfError
from bsf_jax.evaluation import encode as encoding
from bsf_jax.evaluation.encoder import MeshEncoder
from bsf_jax.formats.codes import CodesFolder, SparseCodes
from bsf_jax.kinds import KINDS
from tests.commands import bsf, on
from tests.helpers import as_dense, random_dictionary


@pytest.mark.parametrize("num_blocks", [201, 202, 200])  # meshes of (4, 1), (2, 2) and (1, 4)
@pytest.mark.parametrize("kind", KINDS)
def test_the_mesh_gives_numpys_codes(kind, num_blocks):
    dictionary, x = random_dictionary(kind, num_blocks), 5 * np.random.default_rng(0).standard_normal((70, 12), "f")
    found, expected = MeshEncoder(dictionary, batch_size=30)(x), dictionary.encode(x)
    np.testing.assert_allclose(as_dense(found, num_blocks), as_dense(expected, num_blocks), atol=1e-5)
    np.testing.assert_array_equal(found.blocks[:, 0], expected.blocks[:, 0])


def test_codes_keep_their_tokens_and_resume(trained, store, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "_SHARD_TOKENS", 1000)
    dictionary, split = load_dictionary(trained), whole(TextSource(store))
    windows = np.arange(split.stop)
    x = store.read(windows).astype(np.float32)
    strict = dictionary.normalization._replace(max_norm=np.quantile(np.linalg.norm(x, axis=1), 0.9))
    dictionary = dataclasses.replace(dictionary, normalization=strict)
    folder = encoding.encode(dictionary, split, tmp_path)
    (tmp_path / "codes-000002.safetensors").unlink()
    with pytest.raises(BsfError, match="lacks 1 of its shards"):
        folder.shards()
    codes, kept = SparseCodes.join(list(encoding.encode(dictionary, split, tmp_path).shards())), dictionary.keeps(x)
    np.testing.assert_array_equal(codes.counts, dictionary.k * kept)
    np.testing.assert_allclose(codes.coordinates, dictionary.encode(x[kept]).coordinates.reshape(-1, 2), atol=1e-4)
    for name in ("token_ids", "document_ids", "positions"):
        np.testing.assert_array_equal(getattr(codes, name), store.read(windows, name))
    assert folder.documents() == list(store.documents())
    with pytest.raises(BsfError, match="holds other codes"):
        encoding.encode(dataclasses.replace(dictionary, k=1), split, tmp_path)


def test_two_hosts_encode_and_the_codes_stand_alone(trained, store, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    bsf(*on(2), "encode", run, "--out", tmp_path / "codes")
    shutil.rmtree(run)
    assert sum(len(shard.kept) for shard in CodesFolder(tmp_path / "codes").shards()) == store.contents.tokens
    assert load_dictionary(tmp_path / "codes" / "dictionary").digest == load_dictionary(trained).digest

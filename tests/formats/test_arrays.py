import numpy as np
import pytest

from bsf_jax.data.sources import open_source
from bsf_jax.errors import BsfError
from bsf_jax.formats.arrays import Arrays

X = np.random.default_rng(0).standard_normal((300, 5)).astype(np.float16)


@pytest.mark.parametrize("saved", [X, X.astype(np.float64), X.astype(">f4"), np.asfortranarray(X)])
def test_files_read_as_one_array(tmp_path, saved):
    np.save(tmp_path / "a.npy", saved[:130])
    np.save(tmp_path / "b.npy", saved[130:])
    arrays = Arrays([tmp_path])
    assert arrays.chunk_edges.tolist() == [0, 128, 130, 258, 300]
    np.testing.assert_array_equal(arrays.read(np.array([3, 0, 1])), np.concatenate([X[258:], X[:130]]))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (X.reshape(3, 100, 5), r"shape \(3, 100, 5\)"),
        (X[:0], "shape"),
        (X[:, :4], "width 4"),
        (X.astype(int), "int64"),
        (X.astype(object), "not an array of numbers"),
        (np.where(np.arange(300)[:, None] == 207, np.nan, X), "NaN or inf in row 207"),
        (np.where(np.arange(300)[:, None] == 9, 1e300, X.astype(np.float64)), "NaN or inf in row 9"),
    ],
)
def test_bad_arrays_are_named(tmp_path, saved, message):
    np.save(tmp_path / "a.npy", X)
    np.save(tmp_path / "b.npy", saved)
    with pytest.raises(BsfError, match=f"b.npy.*{message}"):
        open_source([tmp_path])


@pytest.mark.parametrize("length", [0, 20, 1000])
def test_truncated_files_are_refused(tmp_path, length):
    path = tmp_path / "a.npy"
    np.save(path, X)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(BsfError, match="truncated"):
        Arrays([path])


def test_identity_sees_one_changed_value_even_with_known_checksums(tmp_path):
    np.save(tmp_path / "a.npy", X)
    before = open_source([tmp_path])
    assert open_source([tmp_path], before.checksums).identity == before.identity
    np.load(tmp_path / "a.npy", mmap_mode="r+")[150, 2] += 1
    assert open_source([tmp_path], before.checksums).identity != before.identity

import ml_dtypes
import numpy as np
import pyarrow.feather
import pytest
import safetensors.numpy

from bsf_jax import left_out
from bsf_jax.config import split_paths
from bsf_jax.data.sources import open_source
from bsf_jax.errors import BsfError
from bsf_jax.readers.arrays import Arrays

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
        (X.reshape(3, 2, 50, 5), r"shape \(3, 2, 50, 5\)"),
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


def save_torch(path, saved):
    import torch

    tensors = {name: torch.from_numpy(array) for name, array in saved.items()}
    torch.save(tensors if len(tensors) > 1 else tensors["resid"].requires_grad_(), path)


def save_feather(path, saved):
    def nested(array):
        if array.ndim == 1:
            return pyarrow.array(array)
        return pyarrow.FixedSizeListArray.from_arrays(nested(array.reshape(-1, *array.shape[2:])), array.shape[1])

    table = pyarrow.table({name: nested(array) for name, array in saved.items()})
    pyarrow.feather.write_feather(table, path, chunksize=2)


SAVERS = [
    ("a.npz", lambda path, saved: np.savez(path, **saved)),
    ("a.npz", lambda path, saved: np.savez_compressed(path, **{k: np.asfortranarray(v) for k, v in saved.items()})),
    ("a.safetensors", lambda path, saved: safetensors.numpy.save_file(saved, path)),
    ("a.safetensors", lambda path, saved: safetensors.numpy.save_file(saved, path, {"notes": "long " * 1000})),
    ("a.pt", save_torch),
    ("a.arrow", save_feather),
]


def rows_of(*patterns):
    arrays = Arrays(patterns)
    return arrays.read(np.arange(len(arrays.chunk_edges) - 1))


@pytest.mark.parametrize(("name", "save"), SAVERS)
def test_other_formats_beside_npy(tmp_path, name, save):
    np.save(tmp_path / "0.npy", X[:10])
    save(tmp_path / name, {"resid": X[10:]})
    np.testing.assert_array_equal(rows_of(tmp_path), X)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-40])
    with pytest.raises(BsfError, match=f"{name} is truncated"):
        Arrays([tmp_path])


@pytest.mark.parametrize(("name", "save"), SAVERS)
def test_padding_in_sequences_becomes_zeros(tmp_path, name, save):
    mask = np.arange(100) < np.array([[100], [30], [99]])
    save(tmp_path / name, {"resid": X.reshape(3, 100, 5), "attention_mask": mask.astype(int), "loss": np.ones(3)})
    mask[:, 0] = name != "a.arrow"  # which is taken for SAELens's cache
    with left_out.collecting() as omissions:
        np.testing.assert_array_equal(rows_of(tmp_path), X * mask.reshape(-1, 1))
    assert [(each.count, each.unit) for each in omissions] == [(1, "tensor")]


@pytest.mark.parametrize("order", "CF")
def test_sequences_are_laid_end_to_end(tmp_path, order):
    np.save(tmp_path / "a.npy", X.reshape(3, 100, 5).copy(order))
    np.testing.assert_array_equal(rows_of(tmp_path), X)


def test_arrow_tables_of_other_shapes(tmp_path):
    path = tmp_path / "a.feather"
    for columns in [{str(i): X[:, i] for i in range(5)}, {"x": pyarrow.FixedShapeTensorArray.from_numpy_ndarray(X)}]:
        pyarrow.feather.write_feather(pyarrow.table(columns), path)
        np.testing.assert_array_equal(rows_of(path), X)
    pyarrow.feather.write_feather(pyarrow.table({"x": [[1.0, 2.0], [3.0], [4.0, 5.0, 6.0]]}), path)
    with pytest.raises(BsfError, match="different lengths"):
        open_source([path])


def test_torch_files_keep_bfloat16_and_run_no_code(tmp_path):
    import torch

    torch.save(torch.from_numpy(X.T.copy()).T.bfloat16(), tmp_path / "a.pt")
    np.testing.assert_array_equal(rows_of(tmp_path), X.astype(np.float32).astype(ml_dtypes.bfloat16), strict=True)
    torch.save({"activations": torch.ones(4, 5), "made by": tmp_path}, tmp_path / "a.pt")
    with pytest.raises(BsfError, match="could run code"):
        Arrays([tmp_path])


def test_sixteen_long_names(tmp_path):
    paths = [tmp_path / f"activations-of-a-model-with-a-long-name-{i:05}.npy" for i in range(16)]
    for path, rows in zip(paths, np.array_split(X, 16), strict=True):
        np.save(path, rows)
    for names in (map(str, paths), (path.name for path in paths)):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path)
            source = open_source(split_paths(",".join(names)))
            np.testing.assert_array_equal(source.read(np.arange(16)), X)

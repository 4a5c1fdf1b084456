import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from bsf_jax.analysis import Codes, load_dictionary, top_tokens
from bsf_jax.errors import BsfError
from bsf_jax.formats.dictionary import write_dictionary
from bsf_jax.kinds import KINDS
from tests.helpers import as_dense, float64_forward, random_dictionary


@given(st.integers(1, 90), st.integers(1, 5), st.integers(0, 40), st.data())
def test_encode_and_decode_follow_the_equations(num_blocks, size, tokens, data):
    dictionary = random_dictionary("grassmannian", num_blocks, size, k=data.draw(st.integers(1, num_blocks)))
    mean, scale, _ = dictionary.normalization
    x = 4 * np.random.default_rng(1).standard_normal((tokens, 12))
    blocks, coordinates, reconstruction = float64_forward(
        dictionary.frames, dictionary.gain, scale * (x - mean), dictionary.k
    )
    codes = dictionary.encode(x)
    np.testing.assert_array_equal(codes.blocks, blocks)
    np.testing.assert_allclose(codes.coordinates, coordinates, atol=1e-5)
    np.testing.assert_allclose(dictionary.decode(codes), mean + reconstruction / scale, atol=1e-3)


def test_ties_go_to_the_lower_id():
    dictionary = random_dictionary()
    assert dictionary.encode(dictionary.normalization.mean[None]).blocks.tolist() == [[0, 1, 2, 3]]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_follows_its_rule_however_the_work_is_cut(kind, monkeypatch):
    monkeypatch.setattr("bsf_jax.analysis.dictionary._WORKING_FLOATS", 5000)
    dictionary = random_dictionary(kind, num_blocks=53)
    x = 3 * np.random.default_rng(0).standard_normal((200, 12))
    every = np.einsum("g,gbd,nd->ngb", dictionary.gain, dictionary.encoder_rows, dictionary.normalization.apply(x))
    every += 0 if kind in ("grassmannian", "anchored") else dictionary.bias
    scores = every[..., 0] if kind in ("anchored", "sae", "jumprelu_sae") else np.linalg.norm(every, axis=2)
    cuts = np.sort(scores)[:, -5:-4].clip(0) if dictionary.k else dictionary.threshold
    shares = (1 - cuts / scores).clip(0) if kind == "soft_group_lasso" else scores > cuts
    codes = dictionary.encode(x)
    np.testing.assert_allclose(as_dense(codes, 53), every * shares[..., None], atol=1e-5)
    assert (np.diff(codes.norms) <= 1e-6).all()
    assert len(dictionary.encode(x[:0]).blocks) == 0


def test_memory_is_bounded():
    dictionary, x = (
        random_dictionary("grassmannian", 2048, 4, 16, 2),
        np.random.default_rng(0).standard_normal((30000, 16), np.float32),
    )
    tracemalloc.start()
    dictionary.decode(dictionary.encode(x))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < len(x) * 2048 * 4 * 4 / 4  # a quarter of what all the projections would take


def test_the_export_has_the_documented_format(tmp_path):
    write_dictionary(tmp_path, original := random_dictionary())
    tensors = safetensors.numpy.load_file(tmp_path / "dictionary.safetensors")
    assert {name: value.shape for name, value in tensors.items()} == {
        "frames": (20, 3, 12),
        "gain": (20,),
        "mean": (12,),
        "scale": (),
    }
    assert all(value.dtype == np.float32 for value in tensors.values())
    np.testing.assert_array_equal(tensors["frames"], original.frames)
    assert json.loads((tmp_path / "dictionary.json").read_text()) == {
        **{"format_version": 1, "kind": "grassmannian", "k": 4, "max_norm": 50.0, "config": {"seed": 0}, "metrics": {}},
        **{"model": "some/model", "revision": "abc", "layer": 6, "site": "residual", "context_length": 128, "data": {}},
        **{"compute_dtype": "auto", "fingerprint": "", "delimiters": None},
        "rule": {"rows": None, "floor": None, "cut": "top_k", "shrinkage": 0.0},
    }
    loaded = load_dictionary(tmp_path)
    assert loaded.site == original.site
    assert loaded.keeps(np.array([[0], [1], [20]]) * np.ones(12)).tolist() == [False, True, False]


def test_anchored_blocks_are_chosen_by_their_first_coordinate():
    dictionary = random_dictionary("anchored", num_blocks=6)
    x = np.random.default_rng(0).standard_normal((50, 12))
    every = np.einsum("g,gbd,nd->ngb", dictionary.gain, dictionary.frames, dictionary.normalization.apply(x))
    is_active = every[..., 0] >= np.maximum(np.sort(every[..., 0])[:, -4:-3], 1e-30)
    codes = dictionary.encode(x)
    np.testing.assert_allclose(as_dense(codes, 6), every * is_active[..., None], atol=1e-5)
    assert (codes.blocks < 0).any() and (np.diff(codes.norms) <= 0).all()


def test_analysis_imports_no_framework(tmp_path):
    write_dictionary(tmp_path, random_dictionary())
    program = (
        "import sys; from bsf_jax.analysis import load_dictionary; d = load_dictionary(sys.argv[1]);"
        "d.decode(d.encode([[1.0] * 12])); print({'jax', 'torch', 'grain', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"kind": "relu"}, "kind 'relu'"),
        ({"format_version": 2}, "version 2"),
        ({"k": 21}, "k=21"),
        ({"rule": {"rows": 1}}, "not the rule of the kind grassmannian"),
    ],
)
def test_unknown_exports_are_refused(tmp_path, change, message):
    write_dictionary(tmp_path, random_dictionary())
    header = tmp_path / "dictionary.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | change))
    with pytest.raises(BsfError, match=message):
        load_dictionary(tmp_path)


def test_missing_and_truncated_exports_are_refused(tmp_path):
    with pytest.raises(BsfError, match=r"no dictionary\.json"):
        load_dictionary(tmp_path)
    write_dictionary(tmp_path, random_dictionary())
    (tmp_path / "dictionary.safetensors").write_bytes(b"\0" * 100)
    with pytest.raises(BsfError, match="truncated"):
        load_dictionary(tmp_path)


def test_nan_is_never_exported(tmp_path):
    dictionary = random_dictionary()
    dictionary.gain[3] = np.nan
    with pytest.raises(BsfError, match="NaN or inf in its gain"):
        write_dictionary(tmp_path, dictionary)
    assert not list(tmp_path.iterdir())


def test_bad_arguments_are_refused():
    dictionary = random_dictionary()
    with pytest.raises(BsfError, match=r"\[N, 12\], not \(3, 11\)"):
        dictionary.encode(np.ones((3, 11)))
    with pytest.raises(BsfError, match="Row 1 has NaN"):
        dictionary.encode(np.array([[1], [np.inf]]) * np.ones(12))
    with pytest.raises(BsfError, match="between 0 and 19"):
        dictionary.decode(Codes(np.array([[-2]]), np.ones((1, 1, 3))))


def test_top_tokens_are_distinct_and_strongest_first():
    blocks, norms = np.array([[7, 1], [2, 7], [7, 2], [1, 2]]), np.array([[1.0, 9], [9, 3], [2, 9], [9, 9]])
    found = top_tokens(blocks, norms, np.array([0, 1, 1, 2]), ["a", "b", "c"], block=7)
    assert (found.tokens, found.frequency) == (["b", "a"], 0.75)


def test_applying_our_own_export_imports_only_numpy_and_safetensors(trained):
    program = f"""
import sys
before = set(sys.modules)
import numpy as np
from bsf_jax.analysis import load_dictionary
dictionary = load_dictionary({str(trained)!r})
dictionary.decode(dictionary.encode(np.ones((2, 32))))
print(*{{name.partition(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names)
"""
    imported = subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True).stdout
    assert set(imported.split()) == {"bsf_jax", "lazy_loader", "numpy", "safetensors"}

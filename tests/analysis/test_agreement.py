import csv
import dataclasses
import json
import tracemalloc

import jax
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from bsf_jax.analysis import compare_dictionaries, geometry, toy_codes
from bsf_jax.analysis.device import NUMPY, Device
from bsf_jax.errors import BsfError
from bsf_jax.formats.codes import PackedCodes
from tests.helpers import as_dense, random_dictionary, random_frames


def with_frames(frames, kind="grassmannian"):
    num_blocks, size, width = frames.shape
    return dataclasses.replace(random_dictionary(kind, num_blocks, size, width, k=1), frames=frames.astype("f"))


def ragged_frames(rng, num_blocks, size, width=12):
    """Blocks of every size from 0, as adaptive training leaves them. The first two are not empty."""
    sizes = np.append(rng.integers(1, size + 1, 2), rng.integers(0, size + 1, num_blocks - 2))
    return random_frames(rng, num_blocks, size, width) * (np.arange(size) < sizes[:, None])[..., None]


@given(st.integers(2, 12), st.integers(2, 12), st.integers(1, 4), st.integers(1, 4), st.integers(0, 99))
def test_it_matches_scipys_principal_angles(our_blocks, their_blocks, our_size, their_size, seed):
    rng = np.random.default_rng(seed)
    ours = ragged_frames(rng, our_blocks, our_size)
    theirs = ragged_frames(rng, their_blocks, their_size)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(geometry, "_TILE_ROWS", 10)
        found = compare_dictionaries(with_frames(ours), with_frames(theirs))
    others = {i: frame[frame.any(1)].astype(float) for i, frame in enumerate(theirs) if frame.any()}
    for block, frame in enumerate(ours):
        rows = frame[frame.any(1)].astype(float)
        if not len(rows):
            assert (found.matches[block], found.overlaps[block]) == (-1, 0)
            continue
        squares = {i: np.cos(scipy.linalg.subspace_angles(rows.T, other.T))[::-1] ** 2 for i, other in others.items()}
        overlaps = {i: squares[i].sum() / max(len(rows), len(others[i])) for i in others}
        best, second = sorted(overlaps, key=overlaps.get, reverse=True)[:2]
        assert (found.matches[block], found.second_matches[block]) == (best, second)
        assert found.margins[block] == pytest.approx(overlaps[best] - overlaps[second], abs=1e-5)
        expected = np.pad(squares[best], (0, our_size - len(squares[best])))
        np.testing.assert_allclose(found.squared_cosines[block], expected, atol=1e-5)
        directions = found.directions[block] @ frame
        np.testing.assert_allclose(((directions @ others[best].T) ** 2).sum(1), expected, atol=1e-5)
        np.testing.assert_allclose((directions**2).sum(1), np.arange(our_size) < len(rows), atol=1e-5)


@pytest.mark.parametrize("device", [NUMPY, Device(jax.device_put, jax.numpy.matmul, jax.lax.top_k)])
def test_it_finds_the_one_direction_that_comes_back(device):
    rng = np.random.default_rng(0)
    ours = random_frames(rng, 30, 3, 400)
    mixes = random_frames(rng, 30, 1, 3)
    rows = np.concatenate([mixes @ ours, rng.standard_normal((30, 2, 400))], axis=1)
    order = rng.permutation(30)
    theirs = np.linalg.qr(rows.mT)[0].mT[order]
    found = compare_dictionaries(with_frames(ours), with_frames(theirs), device=device)
    np.testing.assert_array_equal(order[found.matches], np.arange(30))
    assert np.abs((found.directions[:, :1] * mixes).sum(2)).min() > 0.999
    summary = found.summary()
    assert summary["squared_cosines"] == pytest.approx([1, 0, 0], abs=0.02)
    assert summary["come_back"] == 1 and summary["second_overlap"] < 0.03
    assert compare_dictionaries(with_frames(ours), with_frames(random_frames(rng, 30, 3, 400))).margins.max() < 0.03


def test_opposite_latents_match_only_where_codes_are_signed():
    frames = np.eye(12)[:4, None]
    for kind, overlap in (("sae", 0), ("vanilla", 1)):
        assert compare_dictionaries(with_frames(frames, "sae"), with_frames(-frames, kind)).overlaps.max() == overlap


def test_shared_firing_is_the_jaccard_index_of_tokens_that_both_keep(tmp_path):
    rng = np.random.default_rng(1)
    pair = random_dictionary(), random_dictionary("jumprelu_sae", num_blocks=30)
    x = 3 * rng.standard_normal((200, 12))
    kept = rng.random((2, 200)) < 0.9
    ids = [np.arange(200)] * 3
    codes = [PackedCodes.pack(each.encode(x[mask]), mask, *ids) for each, mask in zip(pair, kept, strict=True)]
    found = compare_dictionaries(*pair, tuple(codes))
    ours, theirs = (as_dense(each.encode(x[kept.all(0)]), len(each.frames)).any(-1) for each in pair)
    for matches, shared in ((found.matches, found.shared_firing), (found.second_matches, found.second_shared_firing)):
        np.testing.assert_allclose(shared, (ours & theirs[:, matches]).sum(0) / (ours | theirs[:, matches]).sum(0))

    found.save_table(tmp_path / "new" / "blocks.csv")
    row = list(csv.DictReader((tmp_path / "new" / "blocks.csv").read_text().splitlines()))[7]
    assert int(row["match"]) == found.matches[7]
    assert float(row["shared_firing"]) == pytest.approx(found.shared_firing[7], abs=1e-4)
    assert json.loads(row["direction_1"]) == pytest.approx(found.directions[7, 0], abs=1e-4)


def test_codes_of_other_tokens_give_no_shared_firing():
    assert compare_dictionaries(toy_codes(0), toy_codes(1)).shared_firing is None


def test_memory_does_not_grow_with_the_number_of_pairs(monkeypatch):
    monkeypatch.setattr(geometry, "_TILE_ROWS", 256)
    dictionary = random_dictionary(num_blocks=2000, size=2, width=4)
    tracemalloc.start()
    compare_dictionaries(dictionary, dictionary)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 2000**2 / 4


def test_other_activations_are_refused():
    first = random_dictionary()
    other_layer = dataclasses.replace(first, site=dataclasses.replace(first.site, layer=2))
    for second, message in ((other_layer, "layer 2"), (random_dictionary(width=9), "12 and 9"), ("path", "`second`")):
        with pytest.raises(BsfError, match=message):
            compare_dictionaries(first, second)

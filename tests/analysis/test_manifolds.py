import dataclasses

import numpy as np
import pytest

from bsf_jax.analysis import FAMILIES, Curve, Family, discover_manifolds, find_manifold, load_family
from bsf_jax.analysis.families import find_family
from bsf_jax.errors import BsfError
from bsf_jax.formats.codes import Codes, SparseCodes
from tests.helpers import random_dictionary
from tests.planted_text import CLUSTERS, LINE, RING, planted_text

MONTHS = FAMILIES["months"]


@pytest.fixture(scope="module")
def planted():
    return planted_text()


def with_codes(encoded, dictionary, codes):
    ids = encoded.codes.token_ids, encoded.codes.document_ids, encoded.codes.positions
    return dataclasses.replace(encoded, dictionary=dictionary, codes=SparseCodes.pack(codes, encoded.codes.kept, *ids))


def as_sae(encoded):
    """Each of a block's rows becomes a latent."""
    frames, (blocks, coordinates) = encoded.dictionary.frames, (encoded.codes.blocks, encoded.codes.coordinates)
    sae = dataclasses.replace(encoded.dictionary, frames=frames.reshape(-1, 1, frames.shape[2]))
    return with_codes(encoded, sae, Codes(4 * blocks[:, None] + np.arange(4), coordinates[..., None]))


def test_a_planted_ring_and_line_are_found(planted):
    ring = find_manifold(planted, MONTHS)
    assert (ring.blocks, ring.firing) == ([RING], 1)
    assert ring.order > 0.98 and ring.p_value < 0.001 and abs(ring.chance_order) < 0.05
    assert ring.summary()["plane_ratio"] == pytest.approx(256 / 4, rel=1e-3)
    line = find_manifold(planted, Family("line", [[f"w{LINE}x{i}"] for i in range(24)]))
    assert line.blocks == [LINE] and line.order > 0.95 and line.p_value < 0.001
    assert find_manifold(planted, MONTHS, block=7).plane_share < 0.05


def test_an_saes_best_latents_are_taken_together(planted):
    found = find_manifold(as_sae(planted), MONTHS, latents=2)
    assert sorted(found.blocks) == [1, 2] and found.order > 0.98 and found.plane_share > 0.99


def test_the_null_allows_for_the_search(planted):
    """Every block fires on every token, at a place that depends only on the word. Some block always seems in order."""
    results = []
    for seed in range(20):
        places = np.random.default_rng(seed).standard_normal((len(planted.vocabulary), 200, 4), "f")
        rows = find_family(planted, MONTHS).rows
        blocks, coordinates = np.tile(np.arange(200), (len(rows), 1)), places[planted.codes.token_ids[rows]]
        ids = (each[rows] for each in (planted.codes.token_ids, planted.codes.document_ids, planted.codes.positions))
        codes = SparseCodes.pack(Codes(blocks, coordinates), np.ones(len(rows), bool), *ids)
        noise = dataclasses.replace(
            planted, dictionary=random_dictionary(num_blocks=200, size=4), codes=codes, residuals=None
        )
        results.append(find_manifold(noise, MONTHS, permutations=199))
    assert min(each.order for each in results) > 0.25
    assert 0.3 < np.mean([each.p_value for each in results]) < 0.7


def test_only_whole_words_count(planted):
    vocabulary = [" 1", "2", ".", "5", " May", "or", " may", ",", " 19", "87"]
    ids = np.array([0, 1, 0, 2, 3, 4, 5, 6, 4, 7, 8, 9, 0, 2, 8, 9])  # 12 1.5 Mayor may May, 1987 1. 1987
    positions = np.append(1 + np.arange(15), 1)  # the last word is cut by a window's end
    codes = SparseCodes.pack(
        Codes(np.zeros((16, 1), int), np.ones((16, 1, 4))), np.ones(16, bool), ids, 0 * ids, positions
    )
    encoded = dataclasses.replace(planted, codes=codes, vocabulary=vocabulary)
    found = {name: np.array(find_family(encoded, FAMILIES[name])).T.tolist() for name in ("numbers", "months", "years")}
    assert found == {"numbers": [[1, 11], [12, 0]], "months": [[8, 4]], "years": [[11, 8]]}
    with pytest.raises(BsfError, match="Only 0 of the weekdays"):
        find_manifold(planted, FAMILIES["weekdays"])


@pytest.mark.parametrize("content", ["a\nb,B\nc\nd\ne", '\ufeff\r\n"a";\r\nb; B\r\n\r\nc;\r\nd;\r\n e ;\r\n'])
def test_a_family_from_a_file(tmp_path, content):
    (tmp_path / "letters.txt").write_bytes(content.encode())
    assert load_family(str(tmp_path / "letters.txt")).members == [["a"], ["b", "B"], ["c"], ["d"], ["e"]]


def test_new_shapes_are_found_and_nothing_else(planted):
    found = {each.blocks[0]: each for each in discover_manifolds(planted)}
    assert {block: each.shape for block, each in found.items()} == {RING: "ring", LINE: "line", CLUSTERS: "clusters"}
    assert abs(np.corrcoef([int(label[3:]) for label in found[LINE].labels], range(24))[0, 1]) > 0.99


@pytest.mark.parametrize("seed", range(3))
def test_nothing_is_found_in_noise(seed):
    noise = planted_text(seed=seed, has_shapes=False)
    assert not discover_manifolds(noise)
    stretched = np.random.default_rng(seed).standard_normal((24000, 1, 4), "f") * [1, 3, 0.1, 0.1] + [2, 0, 0, 0]
    assert not discover_manifolds(with_codes(noise, noise.dictionary, Codes(noise.codes.blocks[:, None], stretched)))


def test_a_shape_from_one_document_is_penalised(planted):
    ids = np.where(planted.codes.blocks == LINE, 0, planted.codes.document_ids)
    found = discover_manifolds(dataclasses.replace(planted, codes=dataclasses.replace(planted.codes, document_ids=ids)))
    assert {each.blocks[0]: each.score > 0 for each in found} == {RING: True, LINE: False, CLUSTERS: True}


def test_a_curve_follows_the_ring_and_stays_in_its_block(planted):
    curve, frame = Curve(find_manifold(planted, MONTHS)), planted.dictionary.frames[RING]
    start, stop = np.array([0, 3, 11]), np.array([1.5, -2.5, 12.5])
    expected = np.exp(1j * np.pi * stop / 6) - np.exp(1j * np.pi * start / 6)
    np.testing.assert_allclose(curve.move(start, stop), np.c_[expected.real, expected.imag] @ frame[1:3], atol=0.01)

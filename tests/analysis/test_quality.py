import dataclasses
import math

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

from bsf_jax.analysis import Codes, geometry
from bsf_jax.analysis.device import top_k
from bsf_jax.analysis.measures.quality import Tally, duplicate_share
from bsf_jax.formats.normalization import UNCHANGED
from bsf_jax.kinds import KINDS
from tests.helpers import as_dense, random_dictionary

X = 3 * np.random.default_rng(0).standard_normal((40, 12))


@pytest.mark.parametrize("kind", [name for name, kind in KINDS.items() if not kind.is_tied])
def test_untied_kinds_follow_their_equations(kind):
    dictionary = random_dictionary(kind, k=14)
    codes = np.einsum("gbd,nd->ngb", dictionary.encoder, dictionary.normalization.apply(X)) + dictionary.bias
    codes = np.maximum(codes, 0) if "sae" in kind else codes
    norms = np.linalg.norm(codes, axis=-1)
    bound = np.sort(norms)[:, -15:-14] if dictionary.k else dictionary.threshold
    if kind == "soft_group_lasso":
        codes *= (1 - bound / norms)[..., None]
    found = dictionary.encode(X)
    assert (np.diff(found.norms) < 1e-6).all()
    np.testing.assert_allclose(as_dense(found, 20), codes * (norms > bound)[..., None], atol=1e-5)
    assert ((found.blocks >= 0) == (found.norms > 0)).all()


@pytest.mark.parametrize("kind", ["grassmannian", "jumprelu_sae"])
def test_refit_is_least_squares(kind):
    dictionary = random_dictionary(kind, k=3)
    codes = dictionary.encode(X)
    for x, blocks, found in zip(X, codes.blocks, dictionary.decode(dictionary.refit(X, codes)), strict=True):
        rows = dictionary.frames[blocks[blocks >= 0]].reshape(-1, 12)
        best = rows.T @ np.linalg.lstsq(rows.T, dictionary.normalization.apply(x))[0]
        np.testing.assert_allclose(found, dictionary.normalization.undo(best), atol=0.03)


def test_metrics_of_a_source_with_a_known_answer():
    """Half of the tokens use each of two blocks, with variances 4 and 1. Every dimension outside them has 1/4."""
    rng, frames = np.random.default_rng(0), np.eye(12, dtype=np.float32)[:6].reshape(3, 2, 12)
    dictionary = dataclasses.replace(
        random_dictionary(num_blocks=3, size=2, k=1), frames=frames, normalization=UNCHANGED
    )
    codes = Codes(rng.integers(0, 2, (40000, 1)), rng.standard_normal((40000, 1, 2)) * [2, 1])
    x = dictionary.decode(codes) + rng.standard_normal((40000, 12)) * np.repeat([0, 0.5], [4, 8])
    (tally := Tally(dictionary)).add(x, codes)
    metrics = tally.metrics(distortion=1 / 7)  # a level of 0.1, on each of ten axes
    expected = {"support": math.log2(3), "codes": math.log2(40 * 10) / 2, "residual": 4 * math.log2(2.5)}
    assert metrics["description_parts"] == pytest.approx(expected | {"dictionary": 60 * 16e-8}, rel=0.01)
    found = [metrics[name] for name in ("fvu", "dead", "dense", "effective_dimensions", "active_latents")]
    assert found == pytest.approx([2 / 7, 1 / 3, 2 / 3, 25 / 17, 2], rel=0.02)


@given(st.integers(2, 40), st.integers(1, 4), st.integers(1, 12))
def test_neighbours_match_principal_angles(num_blocks, size, count):
    dictionary, frames = (each := random_dictionary(num_blocks=num_blocks, size=size, k=1)), each.frames.astype(float)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(geometry, "_TILE_ROWS", 14)
        found = geometry.nearest_blocks(dictionary, count)
    for block in (0, num_blocks - 1):
        overlaps = np.array([(np.cos(scipy.linalg.subspace_angles(frames[block].T, f.T)) ** 2).mean() for f in frames])
        np.testing.assert_array_equal(found.blocks[block], np.argsort(-overlaps)[1 : count + 1])
        np.testing.assert_allclose(found.overlaps[block], overlaps[found.blocks[block]], atol=1e-6)


@given(st.integers(1, 9), st.integers(0, 99))
def test_top_k_agrees_with_a_stable_sort(k, seed):
    values = np.random.default_rng(seed).integers(-3, 3, (7, 9)).astype(np.float32)
    best, columns = top_k(values, k)
    np.testing.assert_array_equal(columns, np.argsort(-values, kind="stable")[:, :k])
    np.testing.assert_array_equal(best, -np.sort(-values)[:, :k])


def test_opposite_latents_are_duplicates_only_where_codes_are_signed():
    for kind, expected in (("sae", 0.1), ("vanilla", 0.2)):
        dictionary = random_dictionary(kind, size=1, width=40)
        dictionary.frames[1], dictionary.frames[3] = dictionary.frames[0], -dictionary.frames[2]
        assert duplicate_share(dictionary) == expected

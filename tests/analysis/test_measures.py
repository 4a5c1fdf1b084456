"""Members, splitting and interpretability, on made-up text whose codes have a known answer."""

import dataclasses

import numpy as np
import pytest

from bsf_jax.analysis import FAMILIES, Codes, label_domains, measure_members, measure_splitting, score_interpretability
from bsf_jax.analysis.descriptions.describing import describe_by_embedding, merge_descriptions
from bsf_jax.analysis.manifolds.families import Unmeasurable
from bsf_jax.analysis.toy import toy_codes, toy_embed
from bsf_jax.errors import BsfError
from bsf_jax.formats.codes import PackedCodes
from tests.helpers import random_dictionary

MONTHS = FAMILIES["months"]
TOY = toy_codes()
WORDS = TOY.codes.token_ids  # 0 to 11 are the months, and 12 to 17 the animals
IS_MONTH = WORDS < 12


def with_units(*activations):
    """The toy text, with a unit for each array [N] or [N, b]. A unit fires where its array is not zero."""
    dense = np.stack([np.reshape(each, (len(WORDS), -1)) for each in activations], axis=1).astype("f")
    kind = "sae" if dense.shape[2] == 1 else "grassmannian"
    dictionary = random_dictionary(kind, num_blocks=dense.shape[1], size=dense.shape[2], k=1)
    codes = Codes(np.where(dense.any(-1), np.arange(dense.shape[1]), -1), dense)
    packed = PackedCodes.pack(codes, TOY.codes.kept, WORDS, TOY.codes.document_ids, TOY.codes.positions)
    return dataclasses.replace(TOY, dictionary=dictionary, codes=packed)


def noise(count, size=1, rate=0.3):
    rng = np.random.default_rng(1)
    return list((0.5 + rng.random((count, len(WORDS), size))) * (rng.random((count, len(WORDS), 1)) < rate))


def test_one_block_with_a_ring_names_every_member():
    angles = np.pi / 6 * WORDS
    ring = np.c_[2 + 0 * angles, np.cos(angles), np.sin(angles)] * IS_MONTH[:, None]
    three_members = np.eye(30)[WORDS, :3]  # least squares prefers this one
    scores = measure_members(with_units(*noise(5, 3), three_members, ring), MONTHS, units=2)
    assert (scores.units[0], scores.with_units(1), scores.dimensions) == (6, 1, [3, 6])
    assert (scores.with_dimensions(2), scores.with_dimensions(5)) == (1 / 12, 1)
    assert scores.shuffled == pytest.approx(1 / 12, abs=0.05)


def test_latents_may_be_those_of_single_members():
    """Each such latent names one member, and silence names one more."""
    scores = measure_members(with_units(*noise(20), IS_MONTH, *np.eye(30)[WORDS, :12].T), MONTHS, units=4)
    assert scores.accuracies == pytest.approx(np.arange(2, 6) / 12)
    assert min(scores.units) > 20


def test_a_unit_that_only_knows_the_first_half_scores_chance():
    rng = np.random.default_rng(1)
    places = np.where(TOY.in_first_half(), WORDS, rng.integers(12, size=len(WORDS)))
    ring = np.c_[np.cos(np.pi / 6 * places), np.sin(np.pi / 6 * places)]
    assert measure_members(with_units(ring), MONTHS).with_units(4) == pytest.approx(1 / 12, abs=0.05)


def test_absorbed_members_are_counted():
    main = IS_MONTH & (WORDS >= 3)  # January and February have latents of their own, and March has none
    found = measure_splitting(with_units(*noise(3), 1 + 0 * WORDS, WORDS == 0, main, WORDS == 1), MONTHS)
    held_out = WORDS[IS_MONTH & ~TOY.in_first_half()]
    assert found.units[0] == 5 and sorted(found.units) == [4, 5, 6]
    assert (found.silent, found.absorbed) == pytest.approx([(held_out < 3).mean(), (held_out < 2).mean()])
    assert found.main_f1 == pytest.approx(2 * (1 - found.silent) / (2 - found.silent))


def test_a_latent_for_each_member_is_splitting_and_a_block_for_all_is_not():
    split = measure_splitting(with_units(*np.eye(30)[WORDS].T), MONTHS)
    assert (len(split.units), split.joint_f1, len(split.control.units)) == (12, 1, 12)
    whole = measure_splitting(TOY, MONTHS)
    assert (whole.units, whole.silent, whole.main_f1) == ([0], 0, 1)
    assert len(whole.control.units) > 1 and whole.control.silent > 0.3


@pytest.mark.parametrize("measure", [measure_members, measure_splitting])
def test_what_cannot_be_measured_is_refused(measure):
    with pytest.raises(Unmeasurable, match="Only 0 of the weekdays"):
        measure(TOY, FAMILIES["weekdays"])
    with pytest.raises(Unmeasurable, match="No block fires"):
        measure(with_units(~IS_MONTH), MONTHS)
    with pytest.raises(BsfError, match="`family` must be a Family"):
        measure(TOY, "months")


def test_detection_follows_the_deciles_in_which_a_unit_means_something():
    """The unit fires strongly on months, and half as often, weakly, on other words. They meet near decile 4."""
    stray = ~IS_MONTH & (np.random.default_rng(1).random(len(WORDS)) < 1 / 6)
    encoded = with_units(2 * IS_MONTH + stray, *noise(30))
    by_decile = score_interpretability(encoded, toy_embed, [0], per_decile=20)["score"]["by_decile"]
    assert by_decile[5:] == [1] * 5 and by_decile[:2] == [0.5] * 2
    meaningless = score_interpretability(encoded, toy_embed, range(1, 31))
    assert meaningless["score"]["accuracy"] == pytest.approx(0.5, abs=0.04)
    assert meaningless["shuffled"]["accuracy"] == pytest.approx(0.5, abs=0.04)


def test_a_description_does_not_see_the_held_out_documents():
    swaps_meaning = np.where(TOY.in_first_half(), IS_MONTH, (WORDS >= 12) & (WORDS < 18))
    assert score_interpretability(with_units(swaps_meaning), toy_embed, 1)["score"]["accuracy"] < 0.5


def test_domains_come_from_the_words_that_bring_most_energy():
    encoded = with_units((WORDS >= 24) + 0.1 * IS_MONTH, 2 * (WORDS == 18) + (WORDS == 19), IS_MONTH, 0 * WORDS)
    rows = label_domains(encoded, toy_embed, domains=["food", "law"])
    assert [(row["block"], row["domain"]) for row in rows] == [(0, "law"), (1, "food"), (2, None)]
    assert rows[1]["description"] == "bread, rice"
    with pytest.raises(BsfError, match="`embed` must return a vector for each text"):
        label_domains(encoded, lambda texts: np.ones(3))


def test_an_embedding_models_descriptions_merge_as_a_judges_do():
    first = describe_by_embedding(TOY, toy_embed, "toy", blocks=[0, 1])
    merged = merge_descriptions(first, describe_by_embedding(TOY, toy_embed, "toy", blocks=[2]))
    assert (len(merged["blocks"]), merged["scored_blocks"], merged["score"]["accuracy"]) == (4, 3, 1)

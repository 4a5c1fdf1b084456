import dataclasses
import json

import numpy as np
import pytest

from bsf_jax import Lens, lm
from bsf_jax.analysis import FAMILIES, Curve, find_manifold, load_codes
from bsf_jax.encoding.texts import encode_templates, with_residuals
from bsf_jax.errors import BsfError
from bsf_jax.formats.site import Site
from bsf_jax.lens.manifold_steering import default_strength, measure_steering, steer
from tests.helpers import random_dictionary, worst_token_error


@pytest.fixture(scope="module")
def months():
    """GPT-2, and one block that spans the differences between its months."""
    model, family = lm.load("openai-community/gpt2"), FAMILIES["months"]
    family = dataclasses.replace(family, prompts=["The party is in {}. The party is in"])
    dictionary = dataclasses.replace(random_dictionary(num_blocks=1, size=11, width=768, k=1), site=Site("", "", 1, 16))
    dictionary = dataclasses.replace(dictionary, normalization=dictionary.normalization._replace(max_norm=1e9))
    manifold = find_manifold(encode_templates(dictionary, model, family), family, permutations=9)
    return (
        Lens(dictionary, model=model),
        dataclasses.replace(manifold, basis=np.linalg.svd(manifold.means - manifold.means.mean(0))[2][:11]),
    )


def test_a_steered_month_is_the_one_generated(months):
    found = steer(*months, "The party is in November. The party is in", by=-5, strength=1, tokens=1)
    assert (found.plain, found.steered) == (" November", " June")
    assert np.array(found.tokens)[found.changed].tolist() == [" November"]
    with pytest.raises(BsfError, match="none of the months"):
        steer(*months, "It may be", by=1, strength=1, tokens=1)


@pytest.mark.long
def test_the_curve_beats_a_straight_line_and_a_random_subspace(months):
    ways = {name: way["as_intended"] for name, way in measure_steering(*months, 1)["ways"].items()}
    assert ways["curve"] > 0.9 and ways["straight line"] < 0.4 and ways["random subspace"] < 0.05


def test_steering_is_scored_by_the_answers(months, monkeypatch):
    """The later layers give way to a reader that answers with the month whose mean is nearest to the word."""
    lens, manifold = months
    tokenizer = lens.model.repository.tokenizer
    month_tokens = [tokenizer(f" {month}")["input_ids"][0] for month in manifold.labels]

    def read_the_month(tokens, activations):
        words = activations[np.isin(tokens.ids, month_tokens)]
        logits = np.zeros((len(words), len(tokenizer)))
        logits[:, month_tokens] = -np.linalg.norm(words[:, None] - manifold.means, axis=-1)
        return logits

    monkeypatch.setattr(lens, "predict", read_the_month)
    found = measure_steering(*months, strength=1)
    ways = {name: way["as_intended"] for name, way in found["ways"].items()}
    assert found["trials"] == 12 * 6
    assert ways["curve"] == ways["whole residual"] == 1
    assert ways["straight line"] < 0.4 and ways["random subspace"] < 0.05
    assert {way["kl_elsewhere"] for way in found["ways"].values()} == {0}

    # A block that holds a quarter of each difference needs a greater strength, and the whole residual does not.
    assert default_strength(manifold) == 1.25
    monkeypatch.setattr(Curve, "at", lambda curve, places, at=Curve.at: at(curve, places) / 4)
    assert default_strength(manifold) == 5
    assert measure_steering(*months, strength=1)["ways"]["curve"]["as_intended"] == 0
    by_default = measure_steering(*months)["ways"]
    assert by_default["curve"]["as_intended"] == by_default["whole residual"]["as_intended"] == 1


def test_the_model_gives_the_activations_that_the_store_does(codes, tiny_gpt2):
    encoded, rows = load_codes(codes), np.array([0, 700, 31, 30])
    again = with_residuals(dataclasses.replace(encoded, residuals=None), lambda: lm.load(tiny_gpt2[0]))
    assert worst_token_error(again.residuals(rows), encoded.residuals(rows)) < 5e-3


def test_the_commands_take_a_file_and_templates(run, trained, codes, tmp_path):
    (tmp_path / "letters.txt").write_text("a\nb\nc\nd\ne\nf\n")
    family = "--family", tmp_path / "letters.txt", "--templates", "--json"
    (found,) = json.loads(run("manifolds", trained, *family, "--figure", tmp_path / "a.png")[1])["manifolds"]
    assert (found["tokens"], found["labels"]) == (60, list("abcdef"))
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    steered = json.loads(run("steer", trained, *family, "--prompt=gg a hh", "--by=0")[1])
    assert steered["plain"] == steered["steered"] and steered["blocks"] == found["blocks"]
    assert 1 < steered["strength"] <= 6
    for by in (6, -0.5):
        code, _, errors = run("steer", trained, *family, "--prompt=gg a hh", f"--by={by}")
        assert code == 2 and "a line from 'a' to 'f'" in errors and "--ring" in errors
    for flags in (["--by=5"], ["--by=-1", "--ring"]):
        assert json.loads(run("steer", trained, *family, "--prompt=gg a hh", *flags)[1])["changed_tokens"]
    assert "Only 0 of the months" in run("manifolds", codes, "--family=months")[2]

import dataclasses
import itertools
import json

import numpy as np
import pytest
import scipy
import transformers
from sklearn.metrics import roc_auc_score

from bsf_jax import lm
from bsf_jax.analysis import Codes, Family, Probe, compare_probes, load_dictionary, load_probe, measure_tilt
from bsf_jax.analysis.probing.anatomy import dissect
from bsf_jax.analysis.probing.features import SparseUnits
from bsf_jax.analysis.probing.lasso import TOLERANCE, lasso_path
from bsf_jax.analysis.probing.logistic import fit
from bsf_jax.analysis.probing.scores import Bootstrap, auroc, interval
from bsf_jax.analysis.probing.two_classes import TwoClasses
from bsf_jax.encoding.texts import encode_templates
from bsf_jax.errors import BsfError
from bsf_jax.formats.codes import PackedCodes
from bsf_jax.formats.dictionary import write_dictionary
from bsf_jax.probing.examples import encode_examples
from bsf_jax.probing.from_text import fit_probes, score_answer
from bsf_jax.readers.labels import read_labels
from tests.helpers import as_dense, hf_residual, random_dictionary, worst_token_error
from tests.planted_latching import MODEL, check_latching


def test_planted_latching(comparison, latched):
    check_latching(comparison, latched[1])
    claims = comparison["tasks"]["claims_only"]
    assert claims["auroc"]["block_norms"] < 0.7 < 0.9 < claims["auroc"]["dense"]
    assert claims["auroc"]["group_lasso_one_number"] == pytest.approx(claims["auroc"]["group_lasso"], abs=1e-3)
    assert claims["latching"]["tilts"]["assembled_auroc"] > 0.9  # four tilts at right angles allow 0.92
    curve = [point["auroc"] for point in claims["curves"]["group_lasso"]]
    assert curve[0] < curve[1] < curve[2]


def test_the_tilts_are_the_planted_ones(comparison, latched):
    """The cosine with the classes' difference is short of 1, even for perfect tilts.

    A block's spare dimensions see other claims, and a chance excess of one kind of claim in a class is as large as a
    tilt. So the value to expect comes from the fitted tilts, once they are found to be the planted ones.
    """
    data, blocks = latched
    latching = comparison["tasks"]["claims_only"]["latching"]
    planted = dict(zip(blocks, MODEL.directions[MODEL.features :], strict=True))
    frames = data.dictionary.frames
    fitted = {row["block"]: row["direction"] @ frames[row["block"]] for row in latching["blocks"]}
    assert all(fitted[block] @ planted[block] > 0.99 for block in blocks)
    true, false = (data.residuals[data.in_test(0) & (data.labels == label)].mean(0) for label in (1, 2))
    cosines = [tilt @ (false - true) / np.linalg.norm(frames[block] @ (false - true)) for block, tilt in fitted.items()]
    assert latching["tilts"]["median_cosine_in_block"] == pytest.approx(np.median(cosines), abs=1e-3)


def test_tilts_make_up_the_difference_when_nothing_else_does(latched):
    """Each block is one feature and its tilt, with no dimension to spare."""
    data = latched[0]
    frames = np.stack([MODEL.directions[: MODEL.claims], MODEL.directions[MODEL.features :]], axis=1)
    centred = data.dictionary.normalization._replace(mean=np.zeros(MODEL.width, "f"))
    ideal = dataclasses.replace(data.dictionary, frames=frames, gain=np.ones(MODEL.claims, "f"), normalization=centred)
    rows = np.arange(len(data.labels))
    codes = PackedCodes.pack(ideal.encode(data.residuals), data.codes.kept, rows, rows, rows)
    task = TwoClasses(dataclasses.replace(data, dictionary=ideal, codes=codes), seed=0)
    probe = fit(task.train.blocks, task.train.labels == 2, np.arange(MODEL.claims))
    tilts = dissect(probe, task.train, task.test)["tilts"]
    assert tilts["median_cosine_in_block"] > 0.9 and tilts["assembled_auroc"] > 0.9


def test_the_lasso_converges_on_a_trained_dictionary(latched):
    train = TwoClasses(latched[0], seed=0, with_filler=True).train
    path = itertools.islice(lasso_path(train.blocks, train.labels == 2), 15)
    assert max(point.violation for point in path) <= TOLERANCE


def test_the_lasso_reaches_the_optimum_that_scipy_finds():
    rng, rows = np.random.default_rng(0), np.arange(3000)
    codes = Codes(
        rng.random((3000, 12)).argsort()[:, :3], (rng.standard_normal((3000, 3, 2)) * [5, 1] + [9, 0]).astype("f")
    )
    units = SparseUnits.of_codes(PackedCodes.pack(codes, rows >= 0, rows, rows, rows), 12, rows)
    x = np.einsum("ngb,gbc->ngc", as_dense(codes, 12), units.whitening)
    np.testing.assert_allclose(np.cov(x[:, 3].T, bias=True), np.eye(2), atol=1e-4)
    y = rng.random(3000) < scipy.special.expit(x[:, 3, 0] - 0.5 * x[:, 7, 1] + 0.3 * x[:, 1].sum(1) - 1)
    point = next(point for point in lasso_path(units, y) if len(point.units) >= 3)

    def objective(flat):
        weights = flat[1:].reshape(12, 2)
        margins = np.where(y, -1, 1) * (np.einsum("ngb,gb->n", x, weights) + flat[0])
        return np.logaddexp(0, margins).mean() + point.penalty * np.sqrt((weights**2).sum(1) + 1e-10).sum()

    best, found = scipy.optimize.minimize(objective, np.full(25, 0.1), tol=1e-8).x, np.zeros((12, 2))
    found[point.units] = point.weights
    assert sorted(point.units) == [1, 3, 7]
    np.testing.assert_allclose([point.intercept, *found.ravel()], best, atol=3e-3)


def test_auroc_and_its_interval_over_documents():
    rng, groups = np.random.default_rng(0), np.arange(4000) // 100
    y = (rng.random(40) < 0.5)[groups]
    scores = (y + rng.standard_normal(40)[groups] + 0.1 * rng.standard_normal(4000)).round(1)
    assert auroc(scores, y) == pytest.approx(roc_auc_score(y, scores))
    bootstrap = Bootstrap(groups)
    assert (bootstrap.times_drawn.sum(1) == 40).all()
    assert (bootstrap.times_drawn == 0).mean() == pytest.approx((39 / 40) ** 40, abs=0.02)
    expected = [roc_auc_score(y, scores, sample_weight=times[groups]) for times in bootstrap.times_drawn[:50]]
    np.testing.assert_allclose(bootstrap.aurocs(scores, y)[:50], expected, atol=2e-3)  # the scores are put in bins
    assert interval(np.arange(1001)) == pytest.approx([25, 975])


def test_noise_alone_has_no_tilt():
    rng = np.random.default_rng(0)
    halves = [[(rng.standard_normal((60, 4)) + 5 * np.eye(4)[0], np.arange(60) < 20) for _ in "ab"] for _ in range(200)]
    tilts = [measure_tilt(*pair) for pair in halves]
    assert abs(np.mean([tilt.epsilon for tilt in tilts])) < 0.01
    assert np.mean([tilt.standard_error for tilt in tilts]) == pytest.approx(np.sqrt(1 / 20 + 1 / 40) / 5, rel=0.1)
    assert np.mean([tilt.advantage is not None for tilt in tilts]) < 0.1


def test_nothing_on_the_test_side_changes_the_probe(latched, comparison):
    data = latched[0]
    scrambled = np.where(data.in_test(0), np.random.default_rng(0).permutation(data.labels), data.labels)
    other = compare_probes(dataclasses.replace(data, labels=scrambled, residuals=None))
    assert other["tasks"]["all_tokens"]["probe"] == comparison["tasks"]["all_tokens"]["probe"]
    assert abs(other["auroc"]["group_lasso"] - 0.5) < 0.03


def test_a_saved_probe_scores_raw_activations(latched, comparison, tmp_path):
    data, in_test = latched[0], latched[0].in_test(0)
    Probe(data.dictionary, comparison).save(tmp_path)
    scores = load_probe(tmp_path).score(np.vstack([data.residuals[in_test], 0 * data.residuals[0]]))
    assert roc_auc_score(data.labels[in_test] == 2, scores[:-1]) == pytest.approx(
        comparison["auroc"]["group_lasso"], abs=1e-4
    )
    assert np.isnan(scores[-1])
    with pytest.raises(BsfError, match="already holds"):
        Probe(data.dictionary, comparison).save(tmp_path)


def test_one_class_and_too_few_documents_are_named(latched):
    data = latched[0]
    for change, message in [
        ({"labels": data.labels.clip(max=1)}, "one class only"),
        ({"groups": data.groups % 9}, "9 documents"),
    ]:
        with pytest.raises(BsfError, match=message):
            compare_probes(dataclasses.replace(data, **change))


def test_the_command_finds_a_word_and_scores_new_text(run, trained, texts, tmp_path):
    with (tmp_path / "a.jsonl").open("w") as file:
        for text in texts[:60]:
            spans = [
                {"text": "zzz", "label": "false"},
                {"text": "qqq", "label": "true"},
                {"text": "absent", "label": 1},
            ]
            print(json.dumps({"answer": f"{text[:30]} qqq {text[30:50]} zzz", "spans": spans}), file=file)
    code, printed, _ = run("probe", trained, "--labels", tmp_path / "a.jsonl", "--out", tmp_path / "probe", "--json")
    result = json.loads(printed)
    assert code == 0 and [(each["count"], each["unit"]) for each in result["left_out"]] == [(60, "span")]
    assert result["auroc"]["dense"] > 0.95 and result["auroc"]["group_lasso"] > 0.8
    scored = json.loads(run("probe", tmp_path / "probe", "--score", "abc dead zzz", "--json")[1])
    assert "".join(scored["tokens"]) == "abc dead zzz" and len(scored["claims_only"]) == len(scored["tokens"])
    assert (scored["positive"], scored["negative"]) == ("false", "1 or true")


def test_labels_0_and_1_give_the_chance_of_1_beside_an_sae(run, trained, texts, tmp_path):
    rows = [f"{text[:20]} {'zzz' if i % 2 else 'qqq'},{i % 2}" for i, text in enumerate(texts[:80])]
    (tmp_path / "a.csv").write_text("\n".join(["statement,label", *rows]))
    dictionary = load_dictionary(trained)
    sae = random_dictionary("sae", num_blocks=64, width=32, k=8)
    write_dictionary(
        tmp_path / "sae", dataclasses.replace(sae, site=dictionary.site, normalization=dictionary.normalization)
    )
    fitting = "probe", trained, "--labels", tmp_path / "a.csv", "--sae"
    code, printed, _ = run(*fitting, tmp_path / "sae", "--out", tmp_path / "probe")
    assert code == 0 and "Predicting '1' against '0'" in printed and "sae_latents" in printed
    assert load_probe(tmp_path / "probe").comparison["tasks"]["all_tokens"]["tokens"]["test"] == 40  # one for each text
    assert load_probe(tmp_path / "probe").comparison["auroc"]["sae_latents"] > 0.8
    # A tiny model's blocks depend on the position as much as on the word, so one made-up text may go either way.
    chances = {"0": [], "1": []}
    for text, label in (row.split(",") for row in rows[:8]):
        heading, *_, last, _ = run("probe", tmp_path / "probe", "--score", text)[1].splitlines()
        assert "Chance of '1'" in heading
        chances[label].append(float(last.split()[-1]))
    assert np.mean(chances["0"]) < 0.5 < np.mean(chances["1"])
    assert "--sae must be an SAE" in run(*fitting, trained)[2]


def test_a_token_with_an_outlying_norm_is_read_like_any_other(save_gpt2, tiny_gpt2, trained, texts, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_gpt2[0])
    (full_stop,) = tokenizer.encode(".")
    folder, reference = save_gpt2(lambda model: model.transformer.wte.weight[full_stop].mul_(5000))
    rows = [f"{text[:20]} {'zzz' if i % 2 else 'qqq'}.,{i % 2}" for i, text in enumerate(texts[:80])]
    (tmp_path / "a.csv").write_text("\n".join(["statement,label", *rows]))
    dictionary, model, labelled = load_dictionary(trained), lm.load(folder), read_labels([tmp_path])

    data = encode_examples(dictionary, model, labelled, "last_token", []).data
    last = hf_residual(reference, [[0, *tokenizer.encode(labelled.answers[0].text)]], 1)[0, -1:]
    assert len(data.labels) == 80 and not dictionary.keeps(data.residuals).any()
    assert worst_token_error(data.residuals[:1], last) < 1e-2
    np.testing.assert_array_equal(data.codes.blocks, dictionary.encode(data.residuals).blocks.ravel())
    assert encode_templates(dictionary, model, Family("stops", [["."]], templates=["ab{}"])).codes.counts.all()

    probe = fit_probes(dictionary, model, labelled, reading="pooled")
    assert probe.comparison["auroc"]["dense"] > 0.95
    probe.save(tmp_path / "probe")
    assert np.isfinite(load_probe(tmp_path / "probe").score(last)).all()
    assert None not in score_answer(probe, model, labelled.answers[0])["all_tokens"]

    # A probe of version 3 was fitted without such tokens, and keeps to that even if it is saved again.
    (tmp_path / "probe/probe.json").write_text(json.dumps(probe.comparison | {"format_version": 3}))
    load_probe(tmp_path / "probe").save(tmp_path / "copy")
    released = load_probe(tmp_path / "copy")
    assert np.isnan(released.score(last)).all()
    assert score_answer(released, model, labelled.answers[0])["all_tokens"][-1] is None


def test_a_first_version_probe_still_gives_the_chance_of_not_supported(latched, comparison, tmp_path):
    data = latched[0]
    Probe(data.dictionary, comparison).save(tmp_path)
    (tmp_path / "probe.json").write_text(json.dumps(comparison | {"format_version": 1}))
    probe = load_probe(tmp_path)
    assert probe.positive.startswith("not supported")
    assert roc_auc_score(data.labels == 2, probe.score(data.residuals)) > 0.98

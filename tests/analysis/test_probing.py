import dataclasses
import json

import numpy as np
import pytest
import scipy
from sklearn.metrics import roc_auc_score

from bsf_jax.analysis import Codes, Probe, compare_probes, load_probe, measure_tilt
from bsf_jax.analysis.probing.auroc import Bootstrap, auroc
from bsf_jax.analysis.probing.features import Units
from bsf_jax.analysis.probing.lasso import lasso_path
from bsf_jax.errors import BsfError
from bsf_jax.formats.codes import SparseCodes
from tests.helpers import as_dense
from tests.planted_latching import check_latching


def test_planted_latching(comparison, latched):
    check_latching(comparison, latched[1])
    claims = comparison["tasks"]["claims_only"]
    assert claims["auroc"]["block_norms"] < 0.7 < 0.9 < claims["auroc"]["dense"]
    assert claims["auroc"]["group_lasso_one_number"] == pytest.approx(claims["auroc"]["group_lasso"], abs=1e-3)
    assert claims["latching"]["tilts"]["median_cosine_in_block"] > 0.7
    assert claims["latching"]["tilts"]["assembled_auroc"] > 0.75  # four tilts at right angles allow 0.92
    curve = [point["auroc"] for point in claims["curves"]["group_lasso"]]
    assert curve[0] < curve[1] < curve[2]


def test_the_lasso_reaches_the_optimum_that_scipy_finds():
    rng, rows = np.random.default_rng(0), np.arange(3000)
    codes = Codes(
        rng.random((3000, 12)).argsort()[:, :3], (rng.standard_normal((3000, 3, 2)) * [5, 1] + [9, 0]).astype("f")
    )
    units = Units.of_codes(SparseCodes.pack(codes, rows >= 0, rows, rows, rows), 12, rows)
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
    draws = [roc_auc_score(y, scores, sample_weight=rng.multinomial(40, [1 / 40] * 40)[groups]) for _ in range(300)]
    assert Bootstrap(y, groups).interval(scores) == pytest.approx(np.quantile(draws, [0.025, 0.975]), abs=0.03)


def test_noise_alone_has_no_tilt():
    rng = np.random.default_rng(0)
    halves = [[(rng.standard_normal((60, 4)) + 5 * np.eye(4)[0], np.arange(60) < 20) for _ in "ab"] for _ in range(200)]
    assert abs(np.mean([measure_tilt(*pair).epsilon for pair in halves])) < 0.01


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
    assert code == 0 and result["labels"]["unplaced"] == 60
    assert result["auroc"]["dense"] > 0.95 and result["auroc"]["group_lasso"] > 0.8
    scored = json.loads(run("probe", tmp_path / "probe", "--score", "abc dead zzz", "--json")[1])
    assert "".join(scored["tokens"]) == "abc dead zzz" and len(scored["claims_only"]) == len(scored["tokens"])
    assert "shuffled_labels" in run("probe", trained, "--labels", tmp_path / "a.jsonl", "--units=2")[1]

"""Probes for many classes and for a number, on activations in which the answer is planted."""

import dataclasses
import json

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score, roc_auc_score

from bsf_jax import left_out
from bsf_jax.analysis import Codes, LabelledTokens, Probe, compare_probes, load_dictionary, load_probe, toy_codes
from bsf_jax.analysis.probing.comparison import sparse_probe_scores
from bsf_jax.analysis.probing.features import SparseUnits
from bsf_jax.analysis.probing.pooling import pool
from bsf_jax.analysis.probing.regression import fit, fit_dense, look_up
from bsf_jax.analysis.probing.scores import Bootstrap
from bsf_jax.errors import BsfError
from bsf_jax.formats.codes import PackedCodes
from bsf_jax.formats.dictionary import write_dictionary
from bsf_jax.report.drawing import as_png
from bsf_jax.report.probe_figure import probe_figure
from tests.helpers import as_dense
from tests.planted_concepts import BLOCK, planted_classes, planted_number


@pytest.fixture(scope="module")
def number():
    data = planted_number()
    return data, compare_probes(data, units=2)


@pytest.fixture(scope="module")
def classes():
    data = planted_classes()
    return data, compare_probes(data, units=1)


def test_a_number_is_found_in_its_block_and_not_by_the_controls(number):
    _, result = number
    r2 = result["r2"]
    assert result["block"] == result["blocks"][0]["block"] == BLOCK and result["blocks"][0]["active_share"] == 1
    assert 0.85 < r2["best_block"] < r2["best_block_nonlinear"] and r2["best_block_nonlinear"] > 0.98  # it is an arc
    assert max(r2["greedy_norms"], r2["position"], r2["shuffled_labels"], result["blocks"][1]["r2"]) < 0.03
    assert result["intervals"]["best_block"][0] < r2["best_block"] < result["intervals"]["best_block"][1]
    points, labels = np.array(result["picture"]["points"]), result["picture"]["labels"]
    assert abs(np.corrcoef(points[:, 0], labels)[0, 1]) > 0.9
    assert np.linalg.norm(points, axis=1).std() < 0.05 * np.linalg.norm(points, axis=1).mean()


def test_classes_on_a_ring_share_one_block(classes):
    _, result = classes
    assert result["classes"] == ["north", "east", "south", "$west$"] and result["block"] == BLOCK
    assert [row["probe"]["units"] for row in result["by_class"]] == [[BLOCK]] * 4
    assert min(result["accuracy"][name] for name in ("group_lasso", "best_block", "dense")) > 0.97
    assert np.trace(result["confusion"]) / np.sum(result["confusion"]) == result["accuracy"]["group_lasso"]
    assert all(abs(result["auroc"][name] - 0.5) < 0.05 for name in ("lasso_on_norms", "position", "shuffled_labels"))


def test_saved_probes_give_the_reported_scores_from_raw_activations(number, classes, tmp_path):
    scores = {}
    for name, (data, result) in {"number": number, "classes": classes}.items():
        Probe(data.dictionary, result).save(tmp_path / name)
        x = np.vstack([data.residuals[data.in_test(0)], 0 * data.residuals[0]])
        probe = load_probe(tmp_path / name)
        scores[name] = probe.score(x)
        assert np.isnan(scores[name][-1]).all()
        np.testing.assert_allclose(probe.score_span(x[-2:]), scores[name][-2], rtol=1e-5)
        assert as_png(probe_figure(probe.comparison)).startswith(b"\x89PNG")
    data, result = number
    assert r2_score(data.labels[data.in_test(0)], scores["number"][:-1]) == pytest.approx(result["r2"]["greedy_blocks"])
    data, result = classes
    labels = data.labels[data.in_test(0)]
    assert np.mean(scores["classes"][:-1].argmax(1) == labels) == result["accuracy"]["group_lasso"]
    assert roc_auc_score(labels, scores["classes"][:-1], multi_class="ovr") > 0.99  # which checks that they sum to 1


@pytest.mark.parametrize(("score", "place", "marker"), [(-0.45, -0.45, "o"), (-30.0, -1, "<")])
def test_a_score_far_below_chance_is_drawn_where_it_is_or_as_an_arrow(number, score, place, marker):
    result = number[1] | {"r2": number[1]["r2"] | {"greedy_blocks": score}}
    panel = probe_figure(result).axes[2]
    dot = panel.lines[1]
    assert (dot.get_xdata()[0], dot.get_marker()) == (place, marker) and panel.get_xlim()[0] <= place


def test_nothing_in_the_test_split_changes_what_is_fitted(number, classes):
    for (data, result), key in ((number, "probe"), (classes, "shared_blocks")):
        scrambled = np.where(data.in_test(0), np.random.default_rng(0).permutation(data.labels), data.labels)
        other = compare_probes(dataclasses.replace(data, labels=scrambled, residuals=None), result["units"])
        assert other[key] == result[key]
        assert other["r2"]["best_block"] < 0 if "r2" in other else abs(other["auroc"]["group_lasso"] - 0.5) < 0.05


def test_the_quick_scores_are_the_comparisons(number, classes):
    assert sparse_probe_scores(number[0], [1, 2])["scores"][2] == number[1]["r2"]["greedy_blocks"]
    assert sparse_probe_scores(classes[0], [1])["scores"][1] == classes[1]["auroc"]["group_lasso"]
    data = dataclasses.replace(classes[0], labels=classes[0].labels % 3, kind="two_classes", classes=(), residuals=None)
    full = compare_probes(data, units=2)["tasks"]["claims_only"]["auroc"]
    quick = sparse_probe_scores(data, [1, 2])
    assert (quick["scores"][2], quick["shuffled"]) == (full["group_lasso"], full["shuffled_labels"])


def test_a_class_in_one_split_only_is_counted(classes):
    data = classes[0]
    labels = np.where(data.groups == 0, 0, data.labels + 1)
    with left_out.collecting() as omissions:
        result = compare_probes(dataclasses.replace(data, labels=labels, classes=["up", *data.classes]), units=1)
    assert result["classes"] == list(data.classes) and result["accuracy"]["group_lasso"] > 0.97
    assert [(each.count, each.first) for each in omissions] == [(20, "of the class 'up'")]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": np.zeros(3)}, r"labels must be a NumPy array of shape \(12000,\)"),
        ({"groups": [0] * 12000}, "groups must be a NumPy array"),
        ({"kind": "many_classes"}, "labels must be integers"),
        ({"kind": "regression"}, "kind must be one of"),
        ({"labels": np.full(12000, np.inf)}, "finite"),
        ({"labels": np.ones(12000)}, "do not vary"),
    ],
)
def test_bad_arguments_are_named(number, change, message):
    with pytest.raises(BsfError, match=message):
        compare_probes(dataclasses.replace(number[0], **change))


@hypothesis.given(strategies.integers(0, 1000))
def test_pooling_keeps_each_blocks_strongest_code(seed):
    rng, rows = np.random.default_rng(seed), np.arange(12)
    blocks = np.where(rng.random((12, 2)) < 0.3, -1, rng.random((12, 5)).argsort()[:, :2])
    codes = Codes(blocks, rng.standard_normal((12, 2, 3), "f") * (blocks >= 0)[..., None])
    spans = [np.sort(rng.permutation(12)[: rng.integers(1, 6)]) for _ in range(4)]
    pooled = pool(PackedCodes.pack(codes, rows >= 0, rows, rows, rows), spans)
    found = np.zeros((4, 5, 3))
    found[np.repeat(range(4), pooled.counts), pooled.blocks] = pooled.coordinates
    for span, span_codes in zip(spans, found, strict=True):
        dense = as_dense(codes, 5)[span]
        np.testing.assert_array_equal(span_codes, dense[np.linalg.norm(dense, axis=2).argmax(0), range(5)])


def test_the_dense_regression_and_the_bootstrap_match_scikit_learn():
    rng, groups = np.random.default_rng(0), np.arange(600) // 20
    x = rng.standard_normal((600, 8), "f")
    x -= x.mean(0)
    y = x @ rng.standard_normal(8) + 2000
    weights = fit_dense(x, y, groups % 4 == 0)
    np.testing.assert_allclose(weights, Ridge(1e-3 * 600).fit(x, y).coef_, atol=1e-4)  # no noise: the least penalty
    noisy = y + rng.standard_normal(30)[groups]
    bootstrap = Bootstrap(groups)
    expected = [r2_score(y, noisy, sample_weight=times[groups]) for times in bootstrap.times_drawn[:50]]
    np.testing.assert_allclose(bootstrap.r_squareds(noisy, y)[:50], expected, atol=1e-9)


def test_a_direction_that_hardly_varies_gets_no_large_weight():
    rng, rows = np.random.default_rng(0), np.arange(200)
    signal, faint = rng.standard_normal((2, 200))
    y = signal + 0.2 * faint
    codes = Codes(np.zeros((200, 1), int), np.column_stack([signal, 10 + 0.02 * faint])[:, None].astype("f"))
    units = SparseUnits.of_codes(PackedCodes.pack(codes, rows >= 0, rows, rows, rows), 1, rows)
    ((on_signal, on_faint),) = fit(units, y, np.array([0])).weights
    assert on_signal > 0.85 and abs(on_faint) < 0.1  # plain least squares gives it 10


def test_the_best_block_is_not_chosen_for_a_direction_that_its_fit_does_not_read():
    """Block 0 holds the number exactly, but as a faint change in a large code. Block 1 holds it plainly, with noise."""
    y, noise = np.random.default_rng(0).standard_normal((2, 2000))
    x = np.zeros((2000, 12))
    x[:, :2] = np.column_stack([10 + 0 * y, 0.02 * y])
    x[:, 3] = y + 0.3 * noise
    dictionary = dataclasses.replace(toy_codes().dictionary, k=2)
    result = compare_probes(LabelledTokens.from_activations(dictionary, x, y, np.arange(2000) // 10, "number"), units=1)
    assert result["block"] == 1 and result["r2"]["best_block"] > 0.85
    assert [row["block"] for row in result["blocks"]] == [1, 0]


def test_the_shuffled_control_is_at_chance_even_if_it_reads_the_planted_block(number, classes):
    for data, chance in ((number[0], 0), (classes[0], 0.5)):
        coordinates = data.codes.coordinates * (data.codes.blocks == BLOCK)[:, None]  # no other can be chosen
        alone = dataclasses.replace(data, codes=dataclasses.replace(data.codes, coordinates=coordinates))
        assert max(abs(sparse_probe_scores(alone, [1], seed)["shuffled"] - chance) for seed in range(5)) < 0.03


def test_looking_up_a_token_falls_back_on_the_mean():
    found = look_up(np.array([7, 7, 3, 3]), np.array([[0.0], [0], [10], [10]]), np.array([3, 9, 7]))
    assert found[:, 0].tolist() == [9, 5, 1]


def test_the_command_finds_a_number_and_classes_anywhere_in_a_text(run, trained, texts, tmp_path):
    words = {"zzz": 10, "qqq": 25, "xxx": 40}
    rows = [(f"{text[:12]} {word} {text[12:20]}", word) for text in texts[:40] for word in words]
    lines = [f"{text};{word.upper()};{words[word]}" for text, word in rows]
    (tmp_path / "a.csv").write_text("\n".join(["Passage;Word;Size", *lines]))
    fitting = "probe", trained, "--labels", tmp_path / "a.csv"
    assert "--text-field and --label-field" in run(*fitting)[2]
    fitting += ("--text-field=passage",)

    code, printed, _ = run(*fitting, "--label-field=size", "--out", tmp_path / "number")
    assert code == 0 and "Predicting 'Size', from 10 to 40, on 60 test texts" in printed
    probe = load_probe(tmp_path / "number")
    assert probe.comparison["r2"]["dense"] > 0.7 and (tmp_path / "number" / "probe.png").exists()
    assert all(repr(token) in printed for token in probe.comparison["top_tokens"][str(probe.comparison["block"])])
    assert "Whole text" in run("probe", tmp_path / "number", "--score", "abc zzz")[1]

    code, printed, _ = run(*fitting, "--label-field=word", "--units=1", "--out", tmp_path / "classes")
    assert code == 0 and "'QQQ'" in printed and load_probe(tmp_path / "classes").comparison["accuracy"]["dense"] > 0.9
    scored = json.loads(run("probe", tmp_path / "classes", "--score", "abc zzz", "--json")[1])
    assert scored["classes"] == ["QQQ", "XXX", "ZZZ"] and np.shape(scored["chances"]) == (len(scored["tokens"]), 3)
    assert sum(scored["whole_text"]["chances"]) == pytest.approx(1)


def test_eval_reads_ratings_as_probe_does(run, trained, texts, tmp_path):
    lines = [
        f"{text[:12]} {word} ab,{stars}" for text in texts[:30] for stars, word in enumerate(["zzz", "qqq", "xxx"])
    ]
    (tmp_path / "a.csv").write_text("\n".join(["review,stars", *lines]))
    flags = ["--labels", tmp_path / "a.csv", "--text-field=review", "--units=2"]
    other = tmp_path / "other"
    dictionary = load_dictionary(trained)
    write_dictionary(other, dataclasses.replace(dictionary, frames=dictionary.frames[::-1], gain=dictionary.gain[::-1]))
    evaluation = "eval", trained, other, "--tokens=512", "--splice-tokens=0"
    assert "--label-type number" in run(*evaluation, *flags)[2]
    assert "--label-type goes with --labels" in run(*evaluation, "--label-type=number")[2]
    flags += ["--label-type=number", "--json"]
    expected = json.loads(run("probe", trained, *flags)[1])["r2"]["greedy_blocks"]
    for row in json.loads(run(*evaluation, *flags)[1])["dictionaries"]:
        assert row["probing"]["a"]["by_units"]["2"] == pytest.approx(expected, abs=1e-3)
        assert row["probing"]["a"]["examples"] == "the pooled tokens of each text"


def test_from_activations_needs_one_label_a_row(number):
    data = number[0]
    with pytest.raises(BsfError, match="labels must be a NumPy array of shape"):
        LabelledTokens.from_activations(data.dictionary, data.residuals, [1, 2], data.groups)

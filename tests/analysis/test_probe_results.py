from pathlib import Path

import numpy as np
import pytest

from bsf_jax.analysis import LabelledTokens, compare_probes, load_probe, toy_codes
from bsf_jax.analysis.probing.results import tables_of, tasks_of


@pytest.mark.parametrize(("kind", "name"), [("two_classes", "group_lasso"), ("number", "greedy_blocks")])
def test_a_legend_counts_the_blocks_that_the_probe_reads(kind, name):
    x = np.zeros((400, 12))
    x[:, :3] = np.random.default_rng(0).standard_normal((400, 3))  # only block 0 ever fires
    labels = x[:, 1] if kind == "number" else 1 + (x[:, 1] > 0)
    data = LabelledTokens.from_activations(toy_codes().dictionary, x, labels, groups=np.arange(400) // 10, kind=kind)
    comparison = compare_probes(data, units=3)
    meaning = tables_of(comparison, *tasks_of(comparison))[0].legend[name]
    assert meaning.startswith("1 block, ")
    assert "It may read 3" in meaning


def test_the_probes_of_earlier_releases_have_tables():
    headers = list((Path(__file__).parents[1] / "released").glob("**/probe.json"))
    assert len(headers) >= 10
    for header in headers:
        probe = load_probe(header.parent)
        shown = set()
        for name, task in tasks_of(probe.comparison).items():
            scores, *_, blocks = tables_of(probe.comparison, name)
            assert {row[0]: float(row[1].split()[0]) for row in scores.rows} == pytest.approx(
                task.get("r2") or task["auroc"], abs=1e-3
            )
            shown.update(int(row[0]) for row in blocks.rows)
        assert shown >= set(probe.blocks)

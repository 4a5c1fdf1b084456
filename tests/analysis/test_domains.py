import json

import numpy as np
import pytest
import scipy

from bsf_jax.analysis import cluster, document_domains, load_codes
from bsf_jax.analysis.measures.domains import domain_enrichment
from bsf_jax.errors import BsfError
from tests.helpers import random_dictionary
from tests.planted_text import planted_text


def test_planted_domains_are_enriched_and_random_blocks_are_not():
    planted = planted_text()
    labels = document_domains(planted)
    assert labels[:2] == ["law", "art"] and labels == labels[:3] * 20
    found, null = (domain_enrichment(each, labels) for each in (planted.dictionary, random_dictionary(num_blocks=60)))
    assert found["enrichment"] == pytest.approx(59 / 19, rel=0.02) and found["p_value"] == 0.001
    assert null["shuffled"][0] < null["enrichment"] < null["shuffled"][1]
    assert scipy.stats.binomtest(round(null["agreement"] * 600), 600, null["chance"]).pvalue > 0.01
    with pytest.raises(BsfError, match="too few"):
        domain_enrichment(planted.dictionary, document_domains(planted, "topic"))


def test_the_command_takes_the_documents_domains_or_the_judges(run, monkeypatch, tmp_path):
    planted = planted_text()
    monkeypatch.setattr("bsf_jax.analysis.load_codes", lambda _: planted)
    found = json.loads(run("cluster", tmp_path, "--json")[1])["codes"][str(tmp_path)]
    assert found["labelled"] == 60 and found["enrichment"] == pytest.approx(59 / 19, rel=0.02)
    assert "has no descriptions" in run("cluster", tmp_path, "--labels=judge")[2]
    rows = [{"block": block, "domain": "abc"[block % 3]} for block in range(45)]
    (tmp_path / "descriptions.json").write_text(json.dumps({"blocks": rows}))
    _, row, *legend = run("cluster", tmp_path, "--labels=judge")[1].splitlines()
    assert (row.split()[1], row.split()[3]) == ("45", f"{14 / 44:.1%}")
    assert "model-labelled" in " ".join(legend)


def test_snapshots_get_the_final_labels(codes):
    history = cluster(load_codes(codes), list("ab" * 16))["over_training"]
    assert np.array(history)[:, 0].tolist() == [128 * steps for steps in (25, 50, 100, 200)]

import numpy as np
import pytest
import scipy

from bsf_jax.analysis import cluster, document_domains, domain_enrichment, load_codes
from bsf_jax.errors import BsfError
from tests.helpers import random_dictionary
from tests.planted_text import planted_text


def test_planted_domains_are_enriched_and_random_blocks_are_not():
    planted = planted_text()
    labels = document_domains(planted)
    assert labels[:2] == ["law", "art"] and labels == labels[:3] * 20
    found, null = (domain_enrichment(each, labels) for each in (planted.dictionary, random_dictionary(num_blocks=60)))
    assert found.enrichment == pytest.approx(59 / 19, rel=0.02) and found.p_value == 0.001
    assert null.shuffled[0] < null.enrichment < null.shuffled[1]
    assert scipy.stats.binomtest(round(null.agreement * 600), 600, null.chance).pvalue > 0.01
    with pytest.raises(BsfError, match="too few"):
        domain_enrichment(planted.dictionary, document_domains(planted, "topic"))


def test_snapshots_get_the_final_labels(codes):
    history = cluster(load_codes(codes), list("ab" * 16))["over_training"]
    assert np.array(history)[:, 0].tolist() == [128 * steps for steps in (25, 50, 100, 200)]

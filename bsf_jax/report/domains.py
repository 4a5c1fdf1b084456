"""The blocks' domains from each source that has them, and how they cluster."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from bsf_jax.analysis import EncodedCorpus
from bsf_jax.analysis.measures import domains
from bsf_jax.report.corpus import model_name

Descriptions = Mapping[str, Any]  # what `describe_blocks` returns


class Labelling(NamedTuple):
    """Domains from one source. A baseline is compared only on domains from the same source."""

    model: str | None  # the model that chose the domains, or None if they are the documents' own
    labels: domains.Labels  # each block's domain, or None
    clustering: dict[str, Any] | None  # the result of `cluster`, or None if too few blocks have a domain
    baseline_clustering: dict[str, Any] | None


def labellings(
    encoded: EncodedCorpus,
    descriptions: Descriptions | None,
    baseline: EncodedCorpus | None,
    baseline_descriptions: Descriptions | None,
) -> list[Labelling]:
    """Returns the domains from each source. The source that labels most blocks comes first."""
    labels = domains.document_domains(encoded)
    of_baseline = _cluster(baseline, domains.document_domains(baseline)) if baseline else None
    found = [Labelling(None, labels, _cluster(encoded, labels), of_baseline)]
    if descriptions:
        model = descriptions["explainer"]
        theirs = baseline_descriptions
        if theirs and theirs["explainer"] != model:
            theirs = theirs.get("other_judges", {}).get(model)
        labels = domains.judged_domains(encoded, descriptions)
        of_baseline = _cluster(baseline, domains.judged_domains(baseline, theirs)) if baseline and theirs else None
        found.append(Labelling(model_name(model), labels, _cluster(encoded, labels), of_baseline))
    return sorted(found, key=lambda labelling: -sum(map(bool, labelling.labels)))


def _cluster(encoded: EncodedCorpus, labels: domains.Labels) -> dict[str, Any] | None:
    return domains.cluster(encoded, labels) if domains.has_enough(labels) else None

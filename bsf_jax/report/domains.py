"""The blocks' domains from each source that has them, and how they cluster."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from bsf_jax.analysis import EncodedCorpus
from bsf_jax.analysis.measures import domains
from bsf_jax.report.corpus import model_name

Descriptions = Mapping[str, Any]  # what `describe_blocks` returns


@dataclasses.dataclass(frozen=True)
class Labelling:
    """Domains from one source. A baseline is compared only on domains from the same source.

    Attributes:
        model: The model that chose the domains, or None if they are the documents' own.
        encoded: The dictionary's codes.
        labels: Each block's domain, or None.
        baseline: The baseline's codes and its domains, if it has some from this source.
    """

    model: str | None
    encoded: EncodedCorpus
    labels: domains.Labels
    baseline: tuple[EncodedCorpus, domains.Labels] | None

    @property
    def title(self) -> str:
        """Says where the domains are from."""
        return f"domains model-labelled by {self.model}" if self.model else "the documents' own domains"

    @functools.cached_property
    def clustering(self) -> dict[str, Any] | None:
        """The result of `cluster` for the dictionary, or None if too few blocks have a domain."""
        return _cluster(self.encoded, self.labels)

    @functools.cached_property
    def baseline_clustering(self) -> dict[str, Any] | None:
        """The same for the baseline."""
        return self.baseline and _cluster(*self.baseline)


def labellings(
    encoded: EncodedCorpus,
    descriptions: Descriptions | None,
    baseline: EncodedCorpus | None,
    baseline_descriptions: Descriptions | None,
) -> list[Labelling]:
    """Returns the domains from each source. The source that labels most blocks comes first."""
    of_baseline = (baseline, domains.document_domains(baseline)) if baseline else None
    found = [Labelling(None, encoded, domains.document_domains(encoded), of_baseline)]
    if descriptions:
        model = descriptions["explainer"]
        theirs = _by_model(baseline_descriptions).get(model)
        of_baseline = (baseline, domains.judged_domains(baseline, theirs)) if baseline and theirs else None
        labels = domains.judged_domains(encoded, descriptions)
        found.append(Labelling(model_name(model), encoded, labels, of_baseline))
    return sorted(found, key=lambda labelling: -sum(map(bool, labelling.labels)))


def _by_model(descriptions: Descriptions | None) -> dict[str, Descriptions]:
    if not descriptions:
        return {}
    return {**descriptions.get("other_judges", {}), descriptions["explainer"]: descriptions}


def _cluster(encoded: EncodedCorpus, labels: domains.Labels) -> dict[str, Any] | None:
    return domains.cluster(encoded, labels) if domains.has_enough(labels) else None

"""Gives blocks a domain, such as law or code, and measures whether blocks of one domain lie near each other."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from bsf_jax import left_out
from bsf_jax.analysis.device import NUMPY, Device
from bsf_jax.analysis.dictionary import Dictionary, load_dictionary
from bsf_jax.analysis.encoded import EncodedCorpus
from bsf_jax.analysis.geometry import nearest_blocks
from bsf_jax.errors import BsfError
from bsf_jax.formats import paths
from bsf_jax.formats.documents import Document
from bsf_jax.readers import records

NEIGHBOURS = 10
Labels = Sequence[str | None]  # each block's domain, or None if it has none
_FEWEST_USES = 20
_LEAST_PREFERENCE = 2.0  # a block's strength in its domain, over its strength elsewhere
_SHUFFLES = 999


def document_domains(encoded: EncodedCorpus, field: str = "domain") -> list[str | None]:
    """Gives each block the domain of the documents in which it is strongest.

    Strength is the block's summed norm, over the domain's number of tokens. A block gets None unless it is twice as
    strong in that domain as in the rest of the text, and is active on at least 20 tokens.

    Args:
        encoded: The codes, with their documents.
        field: The documents' field that names their domain.
    """
    names, domain_of_document = np.unique([domain_of(each, field) for each in encoded.documents], return_inverse=True)
    if len(names) > 1 and names[0] == "":
        lacking = np.intersect1d(np.flatnonzero(domain_of_document == 0), encoded.codes.document_ids)
        left_out.report(len(lacking), "document", f"no {field!r} field to give a block its domain")
    domain_of_row = domain_of_document[encoded.codes.document_ids]
    tokens = np.bincount(domain_of_row, minlength=len(names))
    labels: list[str | None] = [None] * encoded.num_blocks
    if np.count_nonzero(tokens) < 2:
        return labels
    for block in np.flatnonzero(encoded.uses >= _FEWEST_USES).tolist():
        firing = encoded.firing(block)
        totals = np.bincount(domain_of_row[firing.rows], firing.norms, len(names))
        strengths = totals / np.maximum(tokens, 1)
        best = strengths.argmax()
        strength_elsewhere = (totals.sum() - totals[best]) / (encoded.num_tokens - tokens[best])
        if strengths[best] >= _LEAST_PREFERENCE * strength_elsewhere:
            labels[block] = str(names[best]) or None
    return labels


def judged_domains(encoded: EncodedCorpus, descriptions: Mapping[str, Any]) -> list[str | None]:
    """Returns each block's model-labelled domain, from the `descriptions` that `describe_blocks` returns."""
    domains = {row["block"]: row["domain"] for row in descriptions["blocks"]}
    return [domains.get(block) for block in range(encoded.num_blocks)]


def has_enough(labels: Labels) -> bool:
    """Returns whether enough blocks have a domain, and enough domains are shared, to measure enrichment."""
    given = [label for label in labels if label]
    return len(given) > 2 * NEIGHBOURS and 1 < len(set(given)) < len(given)


def domain_enrichment(dictionary: Dictionary, labels: Labels, seed: int = 0, device: Device = NUMPY) -> dict[str, Any]:
    """Measures how often a block's ten nearest labelled neighbours share its domain, against shuffled labels.

    Args:
        dictionary: The dictionary whose blocks are compared.
        labels: Each block's domain, or None.
        seed: Seeds the shuffles.
        device: Where the search for neighbours runs.

    Returns:
        The figures that `bsf_jax.report.columns.CLUSTERING` explains, and the enrichment's `p_value`.
    """
    blocks = np.flatnonzero([bool(label) for label in labels])
    _, domains, counts = np.unique([label for label in labels if label], return_inverse=True, return_counts=True)
    if not has_enough(labels):
        raise BsfError(
            f"{len(blocks)} blocks have a domain, among {len(counts)} domains. That is too few: give the documents "
            "a `domain` field, or describe more blocks with `bsf describe`."
        )
    nearest = np.searchsorted(blocks, nearest_blocks(dictionary, NEIGHBOURS, blocks, device).blocks)

    def agreement_of(domains: Int[np.ndarray, " labelled"]) -> float:
        return float((domains[nearest] == domains[:, None]).mean())

    rng = np.random.default_rng(seed)
    agreement = agreement_of(domains)
    shuffled = np.array([agreement_of(rng.permutation(domains)) for _ in range(_SHUFFLES)])
    chance = float((counts * (counts - 1)).sum() / (len(blocks) * (len(blocks) - 1)))
    return {
        "labelled": len(blocks),
        "agreement": agreement,
        "chance": chance,
        "enrichment": agreement / chance,
        "shuffled": (np.quantile(shuffled, [0.025, 0.975]) / chance).tolist(),
        "p_value": float(1 + (shuffled >= agreement).sum()) / (1 + _SHUFFLES),
    }


def cluster(encoded: EncodedCorpus, labels: Labels, device: Device = NUMPY) -> dict[str, Any]:
    """Measures domain enrichment for a dictionary, and for the snapshots that its run saved.

    Args:
        encoded: The dictionary's codes.
        labels: Each block's domain, or None. The snapshots get the same labels.
        device: Where the search for neighbours runs.

    Returns:
        The figures of `domain_enrichment`, and `over_training`: pairs of tokens trained on and the enrichment then.
    """
    dictionary = encoded.dictionary
    final = domain_enrichment(dictionary, labels, device=device)
    history = {dictionary.metrics["tokens"]: final["enrichment"]} if "tokens" in dictionary.metrics else {}
    steps = filter(str.isdigit, paths.names_in(encoded.run / "snapshots")) if encoded.run else ()
    for step in steps:
        snapshot = load_dictionary(f"{encoded.run}/snapshots/{step}")
        is_same_run = all(snapshot.config[part] == dictionary.config[part] for part in ("seed", "model", "train"))
        if is_same_run:  # the workdir may have been used again since
            history[snapshot.metrics["tokens"]] = domain_enrichment(snapshot, labels, device=device)["enrichment"]
    return final | {"over_training": sorted(history.items())}


def domain_of(document: Document, field: str = "domain") -> str:
    """Returns a document's domain in lower case, or "" if it has none."""
    name = document.fields.get(records.key_in(document.fields, field) or "")
    return "" if name is None else str(name).strip().lower()

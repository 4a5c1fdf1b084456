"""Whether blocks of one domain lie near each other, and the map that shows it."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from bsf_jax import left_out
from bsf_jax.analysis.dictionary import Dictionary, load_dictionary
from bsf_jax.analysis.encoded import EncodedCorpus
from bsf_jax.analysis.geometry import Nearest, Neighbours, nearest_blocks
from bsf_jax.analysis.manifolds import principal_axes
from bsf_jax.errors import BsfError
from bsf_jax.formats import paths, records

NEIGHBOURS = 10
Labels = Sequence[str | None]  # one for each block
_FEWEST_USES = 20
_LEAST_PREFERENCE = 2.0
_SHUFFLES = 999


@dataclasses.dataclass(frozen=True)
class Enrichment:
    labelled: int
    agreement: float  # the share of a block's nearest labelled neighbours that have its domain
    chance: float
    enrichment: float
    shuffled: tuple[float, float]  # the range of 95% of the enrichments with the labels shuffled
    p_value: float


def document_domains(encoded: EncodedCorpus, field: str = "domain") -> list[str | None]:
    """The domain in which a block is strongest for each token, if it is twice as strong there as elsewhere."""
    given = [each.fields.get(records.key_in(each.fields, field) or "") for each in encoded.documents]
    names, of_document = np.unique(
        ["" if name is None else str(name).strip().lower() for name in given], return_inverse=True
    )
    if len(names) > 1 and not names[0]:
        lacking = np.intersect1d(np.flatnonzero(of_document == 0), encoded.codes.document_ids)
        left_out.report(len(lacking), "document", f"no {field!r} field to give a block its domain")
    of_row = of_document[encoded.codes.document_ids]
    tokens = np.bincount(of_row, minlength=len(names))
    labels: list[str | None] = [None] * encoded.num_blocks
    for block in np.flatnonzero(encoded.uses >= _FEWEST_USES).tolist() if np.count_nonzero(tokens) > 1 else ():
        firing = encoded.firing(block)
        totals = np.bincount(of_row[firing.rows], firing.norms, len(names))
        best = (totals / np.maximum(tokens, 1)).argmax()
        if totals[best] / tokens[best] >= _LEAST_PREFERENCE * (totals.sum() - totals[best]) / (
            len(of_row) - tokens[best]
        ):
            labels[block] = str(names[best]) or None
    return labels


def judged_domains(encoded: EncodedCorpus, descriptions: Mapping[str, Any]) -> list[str | None]:
    """The model-labelled ones, from what `describe_blocks` returns."""
    return list(map({row["block"]: row["domain"] for row in descriptions["blocks"]}.get, range(encoded.num_blocks)))


def has_enough(labels: Labels) -> bool:
    given = list(filter(None, labels))
    return len(given) > 2 * NEIGHBOURS and 1 < len(set(given)) < len(given)


def domain_enrichment(
    dictionary: Dictionary, labels: Labels, seed: int = 0, find: Nearest = nearest_blocks
) -> Enrichment:
    blocks = np.flatnonzero(list(map(bool, labels)))
    _, of, counts = np.unique(np.array(list(filter(None, labels))), return_inverse=True, return_counts=True)
    if not has_enough(labels):
        raise BsfError(
            f"{len(blocks)} blocks have a domain, among {len(counts)} domains. That is too few: give the documents "
            "a `domain` field, or describe more blocks with `bsf describe`."
        )
    nearest = np.searchsorted(blocks, find(dictionary, NEIGHBOURS, blocks).blocks)
    rng = np.random.default_rng(seed)
    chance = float((counts * (counts - 1)).sum() / (len(blocks) * (len(blocks) - 1)))
    orders = (rng.permutation(of) if shuffle else of for shuffle in range(1 + _SHUFFLES))
    found, *nulls = (float((each[nearest] == each[:, None]).mean()) for each in orders)
    low, high = np.quantile(nulls, [0.025, 0.975]).tolist()
    p_value = (1 + sum(null >= found for null in nulls)) / (1 + _SHUFFLES)
    return Enrichment(len(blocks), found, chance, found / chance, (low / chance, high / chance), p_value)


def cluster(encoded: EncodedCorpus, labels: Labels, find: Nearest = nearest_blocks) -> dict[str, Any]:
    """The enrichment, and under `over_training` that of the run's snapshots with these labels, by tokens trained on."""
    dictionary, final = encoded.dictionary, domain_enrichment(encoded.dictionary, labels, find=find)
    history = {dictionary.metrics["tokens"]: final.enrichment} if "tokens" in dictionary.metrics else {}
    for step in filter(str.isdigit, paths.names_in(encoded.run / "snapshots")) if encoded.run else ():
        snapshot = load_dictionary(f"{encoded.run}/snapshots/{step}")
        # The workdir may since have been given to another run.
        if all(snapshot.config[part] == dictionary.config[part] for part in ("seed", "model", "train")):
            history[snapshot.metrics["tokens"]] = domain_enrichment(snapshot, labels, find=find).enrichment
    return vars(final) | {"over_training": sorted(history.items())}


def map_blocks(dictionary: Dictionary, neighbours: Neighbours | None = None, seed: int = 0) -> Float[np.ndarray, "G 2"]:
    """UMAP of the graph of nearest subspaces. Empty blocks get NaN, and are not among `neighbours`."""
    blocks, places = np.flatnonzero(dictionary.sizes), np.full((len(dictionary.frames), 2), np.nan)
    rows = dictionary.subspaces[blocks, 0]
    if len(blocks) <= 2 * NEIGHBOURS:
        places[blocks] = np.pad(rows @ principal_axes(rows).T, ((0, 0), (0, 1)))[:, :2]
        return places
    neighbours = neighbours or nearest_blocks(dictionary, NEIGHBOURS, blocks)
    with warnings.catch_warnings(action="ignore"):  # that it cannot place new points, and that a seed means one thread
        import umap

        nearest = np.searchsorted(blocks, np.column_stack([blocks, neighbours.blocks]))
        graph = nearest, np.pad(neighbours.distances, ((0, 0), (1, 0))).astype(np.float32)
        places[blocks] = umap.UMAP(
            nearest.shape[1], precomputed_knn=graph, min_dist=0.05, random_state=seed
        ).fit_transform(rows)
    return places

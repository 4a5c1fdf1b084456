"""The optional measures of `bsf eval`, which say what a dictionary's units are good for."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from bsf_jax import left_out
from bsf_jax.analysis import Dictionary, EncodedCorpus, Family, label_domains, score_interpretability
from bsf_jax.analysis.descriptions.interpretability import Embed
from bsf_jax.analysis.manifolds.families import Unmeasurable
from bsf_jax.analysis.measures.domains import domain_enrichment, has_enough, judged_domains
from bsf_jax.analysis.measures.members import MemberScores, measure_members
from bsf_jax.analysis.measures.splitting import Splitting, measure_splitting
from bsf_jax.analysis.probing.comparison import MOST_UNITS, sparse_probe_scores
from bsf_jax.encoding.device import fastest_device
from bsf_jax.encoding.request import Request, model_of
from bsf_jax.errors import BsfError
from bsf_jax.evaluation.agreement import compare_pairs
from bsf_jax.evaluation.sample import EncodedTexts
from bsf_jax.evaluation.table import evaluate
from bsf_jax.probing.examples import Reading, default_reading, encode_examples, what_is_read
from bsf_jax.readers.labels import Labelled

_log = logging.getLogger(__name__)
_MOST_UNITS_GIVEN_A_DOMAIN = 2048


@dataclasses.dataclass(frozen=True)
class Measures:
    """The measures to add to the table.

    Attributes:
        agreement: Whether to compare each dictionary with the next one.
        families: The word families for which members and splitting are measured.
        labels: The tasks for sparse probing, by name.
        embed: A sentence-embedding model, for interpretability and for the enrichment of domains.
        units: How many units may be read together, for members and sparse probing.
        scored_units: How many units are drawn for interpretability.
        encode_tokens: How many tokens to encode, for a dictionary that is not given as saved codes.
        seed: Splits the documents, and draws every sample.
        reading: What a labelled span or text gives as examples, if not the default of `bsf probe`.
    """

    agreement: bool
    families: Sequence[Family]
    labels: Mapping[str, Labelled]
    embed: Embed | None
    units: int
    scored_units: int
    encode_tokens: int
    seed: int
    reading: Reading | None


def evaluate_with_measures(
    dictionaries: Mapping[str, Dictionary], request: Request, measures: Measures, tokens: int, **options: Any
) -> dict[str, Any]:
    """Returns the result of `evaluate`, which gets `options`, with the measures added to each dictionary's row."""
    names = list(dictionaries)
    if measures.agreement and len(names) < 2:
        raise BsfError("--agreement needs two dictionaries or more, of the same activations.")
    sizes = [dictionary.frames.shape[1] for dictionary in dictionaries.values()]
    block_size = max(sizes)
    if (measures.families or measures.labels) and measures.units * block_size > MOST_UNITS * min(sizes):
        raise BsfError(
            f"To match {measures.units} blocks of {block_size} dimensions takes more than {MOST_UNITS} units of "
            f"{min(sizes)}, which is the limit. Lower --units."
        )
    reads_text = measures.families or measures.embed
    texts = EncodedTexts(dictionaries, request, measures.encode_tokens) if reads_text else None
    model = model_of(dictionaries[names[0]].site, request.for_run_of(names[0])) if measures.labels else None
    result = evaluate(dictionaries, request, tokens, **options)
    rows = {row["name"]: row for row in result["dictionaries"] if not row["refitted"]}

    if measures.agreement:
        pairs = list(zip(names, names[1:] + names[:1], strict=True))
        for (name, other), agreement in zip(pairs, compare_pairs(dictionaries, pairs, request, tokens), strict=True):
            rows[name]["agreement"] = {"with": other} | agreement.summary()

    for task, labelled in measures.labels.items():
        try:
            for name, scores in _probe(dictionaries, model, labelled, measures, block_size):
                rows[name].setdefault("probing", {})[task] = scores
        except BsfError as error:
            raise BsfError(f"In the labels of {task}: {error}") from None

    # Every dictionary labels as many units, since neighbours are nearer where more units have a domain.
    to_label = min(_MOST_UNITS_GIVEN_A_DOMAIN, *(int(np.count_nonzero(each.sizes)) for each in dictionaries.values()))
    by_family = {}
    for name, encoded in texts or ():
        if measures.families:
            by_family[name] = _measure_families(name, encoded, measures, block_size)
        if measures.embed:
            rows[name] |= _measure_meaning(encoded, measures.embed, measures, to_label)

    shared = [family.name for family in measures.families if all(family.name in each for each in by_family.values())]
    if measures.families and not shared:
        raise BsfError("No word family occurs often enough. Encode more text, or give your own with --family.")
    for name, found in by_family.items():
        rows[name]["members"] = _members_summary([found[family][0] for family in shared], measures.units, block_size)
        rows[name]["splitting"] = _splitting_summary([found[family][1] for family in shared])
    return result


def _probe(
    dictionaries: Mapping[str, Dictionary], model: Any, labelled: Labelled, measures: Measures, block_size: int
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each dictionary's name and its held-out scores on one task, which the language model reads once."""
    first, *others = dictionaries.values()
    reading = measures.reading or default_reading(labelled)
    examples = encode_examples(first, model, labelled, reading, others)
    counts = sorted({1, measures.units})
    for name, codes in zip(dictionaries, [examples.data.codes, *examples.other_codes], strict=True):
        data = dataclasses.replace(examples.data, dictionary=dictionaries[name], codes=codes)
        units_within = {n * block_size: n * block_size // data.dictionary.frames.shape[1] for n in counts}
        found = sparse_probe_scores(data, sorted({*counts, *units_within.values()}), measures.seed)
        scores = {
            "metric": found["metric"],
            "by_units": {str(n): found["scores"].get(n) for n in counts},
            "by_dimensions": {str(dimensions): found["scores"].get(n) for dimensions, n in units_within.items()},
            "units": found["units"].get(measures.units),
            "shuffled": found["shuffled"],
            "examples": what_is_read(labelled, reading),
        }
        yield name, scores


def _measure_families(
    name: str, encoded: EncodedCorpus, measures: Measures, block_size: int
) -> dict[str, tuple[MemberScores, Splitting]]:
    """Measures each family that the text has enough of, with units enough to match the largest blocks' dimensions."""
    sizes = encoded.dictionary.sizes
    most_units = min(MOST_UNITS, measures.units * block_size // int(sizes[sizes > 0].min()))
    found = {}
    for family in tqdm(measures.families, desc=f"Members of {name}", unit="family", delay=2, leave=False):
        try:
            members = measure_members(encoded, family, most_units, measures.seed)
            found[family.name] = (members, measure_splitting(encoded, family, measures.seed))
        except Unmeasurable:
            left_out.report(1, "family", "it is too rare in the encoded text, or no unit fires on it", family.name)
    return found


def _members_summary(families: Sequence[MemberScores], units: int, block_size: int) -> dict[str, Any]:
    """Returns the accuracies at equal units and at equal dimensions: their means, and each family's."""
    counts = sorted({1, units})
    by_family = {
        each.family: {
            "by_units": {str(n): each.with_units(n) for n in counts},
            "by_dimensions": {str(n * block_size): each.with_dimensions(n * block_size) for n in counts},
            "shuffled": each.shuffled,
        }
        for each in families
    }
    means = jax.tree.map(lambda *values: float(np.mean(values)), *by_family.values())
    return means | {"families": {each.family: by_family[each.family] | vars(each) for each in families}}


def _splitting_summary(families: Sequence[Splitting]) -> dict[str, Any]:
    """Returns the means over families, the same for their controls, and each family's figures."""

    def means(splittings: Sequence[Splitting]) -> dict[str, Any]:
        keys = ("main_f1", "joint_f1", "silent", "absorbed")
        figures = {key: float(np.mean([getattr(each, key) for each in splittings])) for key in keys}
        return figures | {"units_per_family": float(np.mean([len(each.units) for each in splittings]))}

    controls = [each.control for each in families if each.control]
    by_family = {each.family: dataclasses.asdict(each) for each in families}
    return means(families) | {"control": means(controls) if controls else None, "families": by_family}


def _measure_meaning(encoded: EncodedCorpus, embed: Embed, measures: Measures, to_label: int) -> dict[str, Any]:
    """Returns the interpretability of a sample of units, and the enrichment of their model-labelled domains."""
    interpretability = score_interpretability(encoded, embed, measures.scored_units, seed=measures.seed)
    for row in interpretability["blocks"]:
        del row["counts"]
    domains = judged_domains(encoded, {"blocks": label_domains(encoded, embed, to_label, seed=measures.seed)})
    if not has_enough(domains):
        _log.warning("Domain enrichment is left out: too few units have a domain.")
        return {"interpretability": interpretability, "domains": None}
    enrichment = domain_enrichment(encoded.dictionary, domains, measures.seed, fastest_device())
    return {"interpretability": interpretability, "domains": {"labels": "model-labelled"} | enrichment}

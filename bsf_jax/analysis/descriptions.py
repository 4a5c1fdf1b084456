"""Has a language model describe blocks, and tests whether each description predicts where its block fires.

A description is written from passages of half of the documents, and tested on passages of the other half. The control
gives each block another block's description. All descriptions and domains here are model-labelled.
"""

import collections
import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from bsf_jax import left_out
from bsf_jax.analysis.deciles import DECILES, bootstrap_weights, interval, number_or_none
from bsf_jax.analysis.encoded import EncodedCorpus
from bsf_jax.analysis.judge import Judge, yes_or_no
from bsf_jax.analysis.passages import Passages
from bsf_jax.errors import BsfError

_log = logging.getLogger(__name__)
DOMAINS = (
    "science",
    "medicine",
    "mathematics",
    "computing",
    "law",
    "politics",
    "business",
    "history",
    "geography",
    "arts",
    "sport",
    "daily life",
    "grammar",
)
# Test passages fall into groups: one for each decile of the block's peak activation, and a last where it is silent.
_SILENT = DECILES
_GROUPS = DECILES + 1
_STRONGEST_EXAMPLES = 5
_DESCRIBE = """A feature of a language model fires on the tokens between << and >> in these passages, strongest first.

{examples}

In one short sentence, say what the feature fires on."""
_CLASSIFY = """A feature of a language model is described as: {description}

Which domain fits it best? Answer with one of: {domains}."""
_PREDICT = """A feature of a language model is described as: {description}

Passage: {passage}

Does the feature fire anywhere in the passage? Answer yes or no."""


@dataclasses.dataclass(frozen=True)
class _Trial:
    """The passages with which one block is described and tested."""

    block: int
    examples: list[str]  # from the first half of the documents, with the block's tokens marked
    tests: list[str]  # from the second half, unmarked
    groups: list[int]  # of each test: its decile, from 0 for the weakest, or _SILENT


def describe_blocks(
    encoded: EncodedCorpus,
    explainer: Judge,
    scorer: Judge | None = None,
    blocks: int | Sequence[int] = 100,
    per_decile: int = 2,
    domains: Sequence[str] = DOMAINS,
    dry_run: bool = False,
    seed: int = 0,
) -> dict[str, Any]:
    """Describes blocks with a language model, and scores the descriptions. The model is sent passages of the text.

    Args:
        encoded: Encoded text, from `load_codes`.
        explainer: The model that writes each description, and picks its domain.
        scorer: The model that predicts, from a description, where the block fires. By default, the explainer.
        blocks: How many blocks to draw at random, or their ids.
        per_decile: How many test passages to take from each decile of activation. With 0, nothing is scored.
        domains: The domains to choose among.
        dry_run: Only counts the calls that it would make.
        seed: Splits the documents, and draws the blocks and passages.

    Returns:
        What `bsf describe --json` prints: a row for each block under `blocks`, their balanced accuracy under `score`,
        and the control's under `shuffled`.

    >>> from bsf_jax.analysis import toy_codes
    >>> judge = Judge("http://127.0.0.1:8000/v1", "my-model", "answers.jsonl")
    >>> describe_blocks(toy_codes(), judge, blocks=[0, 1], dry_run=True)
    {'calls': 164, 'blocks': []}
    """
    trials = _make_trials(encoded, blocks, per_decile, seed)
    scorer = scorer or explainer
    calls = sum(2 + 2 * len(trial.tests) for trial in trials)
    _log.info(
        f"Describing {len(trials):,} blocks takes at most {calls:,} calls. Each sends the judge some of your text."
    )
    if dry_run:
        return {"calls": calls, "blocks": []}

    questions = [_DESCRIBE.format(examples="\n".join(trial.examples)) for trial in trials]
    answers = explainer.ask(questions, 48, "Describing")
    described = [trial for trial, answer in zip(trials, answers, strict=True) if answer]
    descriptions = [" ".join(answer.split()) for answer in answers if answer]
    if not described:
        raise BsfError(f"Every description from {explainer.model} was empty or cut off. Try another judge.")
    chosen = _choose_domains(descriptions, domains, explainer)
    rows: list[dict[str, Any]] = [
        {"block": trial.block, "description": description, "domain": domain}
        for trial, description, domain in zip(described, descriptions, chosen, strict=True)
    ]
    unusable = {"descriptions": len(trials) - len(described), "domains": chosen.count(None)}
    left_out.report(unusable["descriptions"], "block", "the judge's description was empty or cut off")
    left_out.report(unusable["domains"], "domain", "the judge named none, or several")
    result: dict[str, Any] = {
        "labels": "model-labelled",
        "explainer": explainer.model,
        "scorer": scorer.model,
        "calls": calls,
        "unusable": unusable,
    }
    if per_decile:
        _add_scores(rows, described, scorer)
        result |= _pooled(rows, unusable, seed)
        unanswered = result["unusable"]["score"] + result["unusable"]["shuffled"]
        left_out.report(unanswered, "prediction", "the scorer said neither yes nor no")
    return result | {"blocks": rows}


def merge_descriptions(earlier: Mapping[str, Any] | None, later: Mapping[str, Any], seed: int = 0) -> dict[str, Any]:
    """Adds a result of `describe_blocks` to those before it, and scores all of one judge's blocks together.

    The latest judge's descriptions are at the top level, and every other judge's are under `other_judges`.
    """
    by_judge = {}
    if earlier:
        by_judge = dict(earlier.get("other_judges", {}))
        by_judge[earlier["explainer"]] = _without(earlier, "other_judges")
    before = by_judge.pop(later["explainer"], {"blocks": []})
    by_block = {row["block"]: row for row in before["blocks"]}
    for row in later["blocks"]:
        by_block[row["block"]] = _updated(by_block.get(row["block"], {}), row)
    rows = list(by_block.values())
    merged = {**before, **later, "blocks": rows, "other_judges": by_judge}

    # The overall score is that of the scorer with most blocks. Of two that tie, it is the later one's.
    blocks_by_scorer = collections.Counter(row.get("scorer") for row in reversed(rows) if "score" in row)
    if not blocks_by_scorer:
        return _without(merged, "score", "shuffled", "scored_blocks")
    scorer, _ = blocks_by_scorer.most_common(1)[0]
    if scorer is None:  # version 0.1 saved no counts to pool, so its overall score stands
        kept = {key: before[key] for key in ("score", "shuffled", "scorer", "unusable") if key in before}
        return merged | {"scored_blocks": None} | kept
    unusable = {"descriptions": later["unusable"]["descriptions"], "domains": sum(not row["domain"] for row in rows)}
    return merged | {"scorer": scorer} | _pooled([row for row in rows if row.get("scorer") == scorer], unusable, seed)


def _without(mapping: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if key not in keys}


def _updated(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a block's new row, with those of its old scores that still hold and were not taken again."""
    if old.get("description") != new["description"]:
        return dict(new)
    if "counts" not in new:
        return {**old, **new}
    if old.get("scorer") != new["scorer"]:
        return dict(new)
    return {**old, **new, "counts": old["counts"] | new["counts"]}


def _make_trials(encoded: EncodedCorpus, blocks: int | Sequence[int], per_decile: int, seed: int) -> list[_Trial]:
    """Returns the trials in a random order. Of blocks drawn at random, it skips those with too few passages."""
    passages = Passages(encoded)
    in_first = encoded.in_first_half(seed)[passages.edges[:-1]]
    is_drawn = isinstance(blocks, int)
    candidates = np.arange(encoded.num_blocks) if is_drawn else np.unique(blocks)
    trials = []
    skipped = 0
    for block in np.random.default_rng(seed).permutation(candidates).tolist():
        if trial := _make_trial(encoded, passages, in_first, block, per_decile, seed):
            trials.append(trial)
        elif is_drawn:
            skipped += 1
        else:
            raise BsfError(f"Block {block} needs {DECILES} passages in each half of the documents, and as many silent.")
        if is_drawn and len(trials) == blocks:
            break
    if not trials:
        raise BsfError(f"No block is active in {DECILES} passages of each half of the documents. Encode more text.")
    left_out.report(skipped, "block", f"active or silent in under {DECILES} passages of half of the documents")
    return trials


def _make_trial(
    encoded: EncodedCorpus, passages: Passages, in_first: np.ndarray, block: int, per_decile: int, seed: int
) -> _Trial | None:
    """Picks a block's passages. Returns None if it has too few."""
    firing = encoded.firing(block)
    active, _ = passages.peaks(firing)  # strongest first
    shown = active[in_first[active]]
    tested = active[~in_first[active]]
    silent = np.setdiff1d(np.flatnonzero(~in_first), active)
    if len(shown) < DECILES or len(tested) < DECILES or (per_decile and len(silent) < DECILES):
        return None
    tops_of_deciles = np.linspace(0, len(shown) - 1, DECILES + 1).astype(int)[:-1]
    ranks = np.union1d(np.arange(_STRONGEST_EXAMPLES), tops_of_deciles)
    rng = np.random.default_rng([seed, block])
    groups = [rng.permutation(decile)[:per_decile] for decile in np.array_split(tested[::-1], DECILES)]
    groups.append(rng.permutation(silent)[: DECILES * per_decile])
    return _Trial(
        block,
        examples=[passages.text(passage, firing) for passage in shown[ranks]],
        tests=[passages.text(passage) for passage in np.concatenate(groups)],
        groups=[number for number, group in enumerate(groups) for _ in group],
    )


def _choose_domains(descriptions: Sequence[str], domains: Sequence[str], judge: Judge) -> list[str | None]:
    """Returns each description's domain, or None where the judge names none or several."""
    questions = [_CLASSIFY.format(description=text, domains=", ".join(domains)) for text in descriptions]
    chosen = []
    for answer in judge.ask(questions, 16, "Choosing domains"):
        named = [domain for domain in domains if re.search(rf"\b{re.escape(domain)}\b", answer, re.IGNORECASE)]
        chosen.append(named[0] if len(named) == 1 else None)
    return chosen


def _add_scores(rows: Sequence[dict[str, Any]], trials: Sequence[_Trial], scorer: Judge) -> None:
    """Adds to each row its score, its control's score, and the counts behind both."""
    own = [row["description"] for row in rows]
    descriptions = {"score": own}
    if len(rows) > 1:
        descriptions["shuffled"] = own[-1:] + own[:-1]  # the rows are in a random order, so a neighbour is random too
    for row in rows:
        row["scorer"] = scorer.model
        row["counts"] = {}
    for name, given in descriptions.items():
        right, usable = _count_predictions(trials, given, scorer)
        for i, row in enumerate(rows):
            row[name] = number_or_none(_balanced_accuracy(right[i], usable[i])[-1])
            row["counts"][name] = {
                "asked": len(trials[i].tests),
                "right": right[i].tolist(),
                "usable": usable[i].tolist(),
            }


def _count_predictions(
    trials: Sequence[_Trial], descriptions: Sequence[str], scorer: Judge
) -> tuple[Int[np.ndarray, "n groups"], Int[np.ndarray, "n groups"]]:
    """Asks about every test passage. Returns the counts of right answers and of usable ones, by block and group."""
    questions = []
    places = []
    for i, (trial, description) in enumerate(zip(trials, descriptions, strict=True)):
        questions += [_PREDICT.format(description=description, passage=test) for test in trial.tests]
        places += [(i, group) for group in trial.groups]
    right = np.zeros((len(trials), _GROUPS), int)
    usable = np.zeros((len(trials), _GROUPS), int)
    for (i, group), answer in zip(places, scorer.ask(questions, 4, "Scoring"), strict=True):
        says_it_fires = yes_or_no(answer)
        usable[i, group] += says_it_fires is not None
        right[i, group] += says_it_fires == (group != _SILENT)
    return right, usable


def _pooled(rows: Sequence[Mapping[str, Any]], unusable: Mapping[str, int], seed: int) -> dict[str, Any]:
    """Returns the score of these blocks together, and its control. It adds their unusable answers to `unusable`."""
    pooled: dict[str, Any] = {"scored_blocks": len(rows), "unusable": dict(unusable)}
    not_asked = {"asked": 0, "right": [0] * _GROUPS, "usable": [0] * _GROUPS}
    for name in ("score", "shuffled"):
        counts = [row["counts"].get(name, not_asked) for row in rows]
        right = np.array([each["right"] for each in counts])
        usable = np.array([each["usable"] for each in counts])
        pooled[name] = _accuracy_with_intervals(right, usable, seed)
        pooled["unusable"][name] = sum(each["asked"] for each in counts) - int(usable.sum())
    return pooled


def _accuracy_with_intervals(
    right: Int[np.ndarray, "n groups"], usable: Int[np.ndarray, "n groups"], seed: int
) -> dict[str, Any]:
    weights = bootstrap_weights(len(right), seed)
    intervals = [interval(draws) for draws in _balanced_accuracy(weights @ right, weights @ usable).T]
    scores = [number_or_none(score) for score in _balanced_accuracy(right.sum(0), usable.sum(0))]
    return {
        "accuracy": scores[-1],
        "interval": intervals[-1],
        "by_decile": scores[:-1],
        "decile_intervals": intervals[:-1],
    }


def _balanced_accuracy(
    right: Int[np.ndarray, "... groups"], usable: Int[np.ndarray, "... groups"]
) -> Float[np.ndarray, "... deciles+1"]:
    """Returns the balanced accuracy of each decile against the silent passages, and last the mean of those."""
    with np.errstate(invalid="ignore"):  # a group with no usable answer gets NaN
        accuracies = right / usable
        by_decile = (accuracies[..., :_SILENT] + accuracies[..., _SILENT:]) / 2
        mean = np.nansum(by_decile, -1, keepdims=True) / np.isfinite(by_decile).sum(-1, keepdims=True)
    return np.concatenate([by_decile, mean], axis=-1)

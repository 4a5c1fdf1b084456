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

from bsf_jax import left_out
from bsf_jax.analysis.descriptions.deciles import DECILES, GROUPS, SILENT, block_scores, draw_trials, pool_scores
from bsf_jax.analysis.descriptions.interpretability import Embed, score_interpretability
from bsf_jax.analysis.descriptions.judge import Judge, yes_or_no
from bsf_jax.analysis.descriptions.passages import Passages
from bsf_jax.analysis.descriptions.word_domains import DOMAINS, label_domains
from bsf_jax.analysis.encoded import EncodedCorpus
from bsf_jax.errors import BsfError

_log = logging.getLogger(__name__)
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
    groups: list[int]  # of each test: its decile, from 0 for the weakest, or SILENT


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
        raise BsfError(f"Every description from {explainer.model} was refused, empty or cut off. Try another judge.")
    chosen = _choose_domains(descriptions, domains, explainer)
    rows: list[dict[str, Any]] = [
        {"block": trial.block, "description": description, "domain": domain}
        for trial, description, domain in zip(described, descriptions, chosen, strict=True)
    ]
    unusable = {"descriptions": len(trials) - len(described), "domains": chosen.count(None)}
    left_out.report(unusable["descriptions"], "block", "the judge's description was refused, empty or cut off")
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


def describe_by_embedding(
    encoded: EncodedCorpus,
    embed: Embed,
    model: str,
    blocks: int | Sequence[int] = 100,
    per_decile: int = 2,
    domains: Sequence[str] = DOMAINS,
) -> dict[str, Any]:
    """Gives a result like that of `describe_blocks` with no judge, from the embedding model that is named `model`.

    Every block is described by its main words, and gets a domain from them. Only `blocks` are scored.
    """
    scored = score_interpretability(encoded, embed, blocks, per_decile) if per_decile else {"blocks": []}
    scores = {row["block"]: row | {"scorer": model} for row in scored["blocks"]}
    rows = [row | scores.get(row["block"], {}) for row in label_domains(encoded, embed, domains=domains)]
    rows.sort(key=lambda row: row["block"] not in scores)
    unusable = {"descriptions": 0, "domains": sum(not row["domain"] for row in rows), **scored.get("unusable", {})}
    about = {"labels": "model-labelled", "explainer": model, "scorer": model, "calls": 0, "are_word_lists": True}
    return about | scored | {"unusable": unusable, "blocks": rows}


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
    passages = Passages(encoded)
    in_first = encoded.in_first_half(seed)[passages.edges[:-1]]

    def make_trial(block: int) -> _Trial | None:
        return _make_trial(encoded, passages, in_first, block, per_decile, seed)

    return draw_trials(make_trial, encoded.num_blocks, blocks, "passages", seed)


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
    counts = {"score": _count_predictions(trials, own, scorer)}
    if len(rows) > 1:  # the rows are in a random order, so the one before is a random other block
        counts["shuffled"] = _count_predictions(trials, own[-1:] + own[:-1], scorer)
    for i, row in enumerate(rows):
        row["scorer"] = scorer.model
        row |= block_scores({name: by_block[i] for name, by_block in counts.items()})


def _count_predictions(trials: Sequence[_Trial], descriptions: Sequence[str], scorer: Judge) -> list[dict[str, Any]]:
    """Asks about every test passage. Returns each block's counts of right answers and of usable ones."""
    questions = []
    for trial, description in zip(trials, descriptions, strict=True):
        questions += [_PREDICT.format(description=description, passage=test) for test in trial.tests]
    answers = iter(scorer.ask(questions, 4, "Scoring"))
    counts = []
    for trial in trials:
        right = [0] * GROUPS
        usable = [0] * GROUPS
        for group in trial.groups:
            says_it_fires = yes_or_no(next(answers))
            usable[group] += says_it_fires is not None
            right[group] += says_it_fires == (group != SILENT)
        counts.append({"asked": len(trial.tests), "right": right, "usable": usable})
    return counts


def _pooled(rows: Sequence[Mapping[str, Any]], unusable: Mapping[str, int], seed: int) -> dict[str, Any]:
    """Returns the score of these blocks together, and its control. It adds their unusable answers to `unusable`."""
    pooled = pool_scores(rows, seed)
    return pooled | {"unusable": {**unusable, **pooled["unusable"]}}

"""Has a language model describe blocks, and tests whether each description predicts where its block fires.

`trials.py` says how descriptions are scored. All descriptions and domains here are model-labelled.
"""

import collections
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bsf_jax import left_out
from bsf_jax.analysis.descriptions import earlier_releases
from bsf_jax.analysis.descriptions.interpretability import Embed, score_interpretability
from bsf_jax.analysis.descriptions.judge import Judge, yes_or_no
from bsf_jax.analysis.descriptions.passages import Passages
from bsf_jax.analysis.descriptions.trials import DECILES, Items, Trial, draw_trials, pool_scores, score_trials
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
    passages = Passages(encoded)

    def find_passages(block: int) -> tuple[Items, Items]:
        active = passages.strongest(encoded.firing(block))[::-1]
        return active, np.setdiff1d(np.arange(len(passages.edges) - 1), active, assume_unique=True)

    in_first = encoded.in_first_half(seed)[passages.edges[:-1]]
    silent = DECILES * per_decile
    trials = draw_trials(find_passages, in_first, "passages", encoded.num_blocks, blocks, per_decile, silent, seed)
    scorer = scorer or explainer
    calls = sum(2 + 2 * len(trial.tests) for trial in trials)
    _log.info(
        f"Describing {len(trials):,} blocks takes at most {calls:,} calls. Each sends the judge some of your text."
    )
    if dry_run:
        return {"calls": calls, "blocks": []}

    questions = [_DESCRIBE.format(examples=_examples(encoded, passages, trial)) for trial in trials]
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

        def predict(pairs: list[tuple[str, int]]) -> list[bool | None]:
            questions = [_PREDICT.format(description=text, passage=passages.text(test)) for text, test in pairs]
            return [yes_or_no(answer) for answer in scorer.ask(questions, 4, "Scoring")]

        for row, scores in zip(rows, score_trials(described, descriptions, predict), strict=True):
            row |= scores | {"scorer": scorer.model}
        result |= pool_scores(rows, seed, unusable)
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
    if scorer is None:
        return merged | earlier_releases.overall_scores(before)
    unusable = {"descriptions": later["unusable"]["descriptions"], "domains": sum(not row["domain"] for row in rows)}
    return (
        merged | {"scorer": scorer} | pool_scores([row for row in rows if row.get("scorer") == scorer], seed, unusable)
    )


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


def _examples(encoded: EncodedCorpus, passages: Passages, trial: Trial) -> str:
    """Returns a block's strongest passages and the strongest of each decile, one on a line, with its tokens marked."""
    firing = encoded.firing(trial.block)
    tops_of_deciles = np.linspace(0, len(trial.active) - 1, DECILES + 1).astype(int)[:-1]
    ranks = np.union1d(np.arange(_STRONGEST_EXAMPLES), tops_of_deciles)
    return "\n".join(passages.text(passage, firing) for passage in trial.active[::-1][ranks])


def _choose_domains(descriptions: Sequence[str], domains: Sequence[str], judge: Judge) -> list[str | None]:
    """Returns each description's domain, or None where the judge names none or several."""
    questions = [_CLASSIFY.format(description=text, domains=", ".join(domains)) for text in descriptions]
    chosen = []
    for answer in judge.ask(questions, 16, "Choosing domains"):
        named = [domain for domain in domains if re.search(rf"\b{re.escape(domain)}\b", answer, re.IGNORECASE)]
        chosen.append(named[0] if len(named) == 1 else None)
    return chosen

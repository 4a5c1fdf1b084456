"""Model-labelled descriptions of blocks, and how well they predict activation on other documents."""

import collections
import dataclasses
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from bsf_jax import left_out
from bsf_jax.analysis.encoded import EncodedCorpus
from bsf_jax.analysis.judge import Judge, yes_or_no
from bsf_jax.analysis.passages import Passages
from bsf_jax.errors import BsfError

_log = logging.getLogger(__name__)
DOMAINS = (
    *("science", "medicine", "mathematics", "computing", "law", "politics", "business", "history", "geography"),
    *("arts", "sport", "daily life", "grammar"),
)
_DECILES, _DRAWS = 10, 2000
_HEADLINE = ("score", "shuffled", "scorer", "unusable")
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
    block: int
    examples: list[str]  # from the first half of the documents
    tests: list[str]  # from the second
    deciles: list[int]  # of each test's peak, from 0 for the weakest; _DECILES where the block is silent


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
    """Has `explainer` describe blocks, and `scorer` predict from each description where its block fires.

    `blocks` is how many to draw at random, or their ids. With `per_decile` 0, nothing is scored.
    """
    trials = _trials(encoded, blocks, per_decile, seed)
    scorer = scorer or explainer
    calls = sum(2 + 2 * len(trial.tests) for trial in trials)
    _log.info(
        f"Describing {len(trials):,} blocks takes at most {calls:,} calls. Each sends the judge some of your text."
    )
    if dry_run:
        return {"calls": calls, "blocks": []}
    answers = explainer.ask([_DESCRIBE.format(examples="\n".join(each.examples)) for each in trials], 48, "Describing")
    described = [(trial, " ".join(answer.split())) for trial, answer in zip(trials, answers, strict=True) if answer]
    if not described:
        raise BsfError(f"Every description from {explainer.model} was empty or cut off. Try another judge.")
    questions = [_CLASSIFY.format(description=text, domains=", ".join(domains)) for _, text in described]
    chosen = [_only_one(answer, domains) for answer in explainer.ask(questions, 16, "Choosing domains")]
    rows: list[dict[str, Any]] = [
        {"block": trial.block, "description": text, "domain": domain}
        for (trial, text), domain in zip(described, chosen, strict=True)
    ]
    result: dict[str, Any] = {
        "labels": "model-labelled",
        "explainer": explainer.model,
        "scorer": scorer.model,
        "calls": calls,
    }
    result["unusable"] = {"descriptions": len(trials) - len(described), "domains": chosen.count(None)}
    left_out.report(len(trials) - len(described), "block", "the judge's description was empty or cut off")
    left_out.report(chosen.count(None), "domain", "the judge named none, or several")
    if per_decile:
        for row in rows:
            row |= {"scorer": scorer.model, "counts": {}}
        for name, shift in (("score", 0), ("shuffled", 1))[: len(described)]:  # a lone block has no other to swap with
            # The trials are in a random order, so the one before is a random other block.
            pairs = [(trial, described[i - shift][1]) for i, (trial, _) in enumerate(described)]
            for row, (trial, _), right, usable in zip(rows, pairs, *_predictions(pairs, scorer), strict=True):
                row[name] = _plain(_balanced(right, usable)[-1])
                row["counts"][name] = {"asked": len(trial.tests), "right": right.tolist(), "usable": usable.tolist()}
        result |= _pooled(rows, result["unusable"], seed)
        unusable = result["unusable"]["score"] + result["unusable"]["shuffled"]
        left_out.report(unusable, "prediction", "the scorer said neither yes nor no")
    return result | {"blocks": rows}


def merge_descriptions(earlier: Mapping[str, Any] | None, later: Mapping[str, Any], seed: int = 0) -> dict[str, Any]:
    """Adds a result of `describe_blocks` to those before it, and scores all of one judge's blocks together.

    The latest judge's descriptions are at the top level, and every other judge's are under `other_judges`.
    """
    by_judge = dict(earlier.get("other_judges", {})) if earlier else {}
    if earlier:
        by_judge[earlier["explainer"]] = {key: value for key, value in earlier.items() if key != "other_judges"}
    before = by_judge.pop(later["explainer"], {"blocks": []})
    by_block = {row["block"]: row for row in before["blocks"]}
    for row in later["blocks"]:
        by_block[row["block"]] = _updated(by_block.get(row["block"], {}), row)
    rows = list(by_block.values())
    merged = {**before, **later, "blocks": rows, "other_judges": by_judge}

    # The first release saved no counts to pool. Its headline stands for as long as it covers the most blocks.
    scored = [row for row in reversed(rows) if "score" in row]
    scorers = collections.Counter(row.get("scorer") for row in scored)
    if not scorers:
        return {key: value for key, value in merged.items() if key not in ("score", "shuffled", "scored_blocks")}
    scorer = scorers.most_common(1)[0][0]
    if scorer is None:
        return merged | {"scored_blocks": None} | {key: before[key] for key in _HEADLINE if key in before}
    unusable = {"descriptions": later["unusable"]["descriptions"], "domains": sum(not row["domain"] for row in rows)}
    return merged | {"scorer": scorer} | _pooled([row for row in rows if row.get("scorer") == scorer], unusable, seed)


def _updated(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a block's new row, with those of its old scores that still hold and were not taken again."""
    if old.get("description") != new["description"]:
        return dict(new)
    if "counts" not in new:
        return {**old, **new}
    if old.get("scorer") != new["scorer"]:
        return dict(new)
    return {**old, **new, "counts": old["counts"] | new["counts"]}


def _pooled(rows: Sequence[Mapping[str, Any]], unusable: Mapping[str, int], seed: int) -> dict[str, Any]:
    """Returns the score of these blocks together, and its control. Their unusable answers join `unusable`."""
    pooled: dict[str, Any] = {"scored_blocks": len(rows), "unusable": dict(unusable)}
    for name in ("score", "shuffled"):
        none = {"asked": 0, "right": [0] * (_DECILES + 1), "usable": [0] * (_DECILES + 1)}
        counts = [row["counts"].get(name, none) for row in rows]
        right = np.array([each["right"] for each in counts])
        usable = np.array([each["usable"] for each in counts])
        pooled[name] = _accuracy(right, usable, seed)
        pooled["unusable"][name] = sum(each["asked"] for each in counts) - int(usable.sum())
    return pooled


def _trials(encoded: EncodedCorpus, blocks: int | Sequence[int], per_decile: int, seed: int) -> list[_Trial]:
    passages, trials = Passages(encoded), list[_Trial]()
    in_first = encoded.in_first_half(seed)[passages.edges[:-1]]
    is_drawn = isinstance(blocks, int)
    passed_over = 0
    for block in (
        np.random.default_rng(seed).permutation(encoded.num_blocks if is_drawn else np.unique(blocks)).tolist()
    ):
        rng, firing = np.random.default_rng([seed, block]), encoded.firing(block)
        active = passages.peaks(firing)[0]
        shown, tested = active[in_first[active]], active[~in_first[active]]
        silent = np.setdiff1d(np.flatnonzero(~in_first), active)
        if min(len(shown), len(tested), len(silent) if per_decile else _DECILES) < _DECILES:
            if is_drawn:
                passed_over += 1
                continue
            raise BsfError(
                f"Block {block} needs {_DECILES} passages in each half of the documents, and as many silent."
            )
        ranks = np.unique([*range(_DECILES // 2), *np.linspace(0, len(shown) - 1, _DECILES + 1).astype(int)[:-1]])
        groups = [rng.permutation(decile)[:per_decile] for decile in np.array_split(tested[::-1], _DECILES)]
        groups.append(rng.permutation(silent)[: _DECILES * per_decile])
        examples = [passages.text(each, firing) for each in shown[ranks]]
        tests = map(passages.text, np.concatenate(groups))
        trials.append(_Trial(block, examples, list(tests), [i for i, group in enumerate(groups) for _ in group]))
        if len(trials) == blocks:
            break
    if not trials:
        raise BsfError(f"No block is active in {_DECILES} passages of each half of the documents. Encode more text.")
    left_out.report(passed_over, "block", f"active or silent in under {_DECILES} passages of half of the documents")
    return trials


def _predictions(pairs: Sequence[tuple[_Trial, str]], scorer: Judge) -> tuple[np.ndarray, np.ndarray]:
    """For each block, and each decile and then silence: the right answers, and the usable ones."""
    questions = [_PREDICT.format(description=text, passage=test) for trial, text in pairs for test in trial.tests]
    places = [(i, decile) for i, (trial, _) in enumerate(pairs) for decile in trial.deciles]
    right, usable = np.zeros((2, len(pairs), _DECILES + 1), int)
    for place, answer in zip(places, map(yes_or_no, scorer.ask(questions, 4, "Scoring")), strict=True):
        usable[place] += answer is not None
        right[place] += answer == (place[1] < _DECILES)
    return right, usable


def _accuracy(right: Float[np.ndarray, "n 11"], usable: Float[np.ndarray, "n 11"], seed: int) -> dict[str, Any]:
    """With 95% intervals, from a bootstrap over blocks."""
    weights = np.random.default_rng(seed).multinomial(len(right), np.full(len(right), 1 / len(right)), _DRAWS)
    draws = np.ma.masked_invalid(_balanced(weights @ right, weights @ usable))
    bounds = [
        np.quantile(column.compressed(), [0.025, 0.975]).tolist() if column.count() else None for column in draws.T
    ]
    *deciles, mean = map(_plain, _balanced(right.sum(0), usable.sum(0)))
    return {"accuracy": mean, "interval": bounds[-1], "by_decile": deciles, "decile_intervals": bounds[:-1]}


def _balanced(right: Float[np.ndarray, "... 11"], usable: Float[np.ndarray, "... 11"]) -> Float[np.ndarray, "... 11"]:
    """Balanced accuracy in each decile, and then over those that have answers."""
    with np.errstate(invalid="ignore"):
        by_decile = (right[..., :-1] / usable[..., :-1] + right[..., -1:] / usable[..., -1:]) / 2
        mean = np.nansum(by_decile, -1, keepdims=True) / np.isfinite(by_decile).sum(-1, keepdims=True)
    return np.concatenate([by_decile, mean], axis=-1)


def _only_one(answer: str, domains: Sequence[str]) -> str | None:
    named = [domain for domain in domains if re.search(rf"\b{re.escape(domain)}\b", answer, re.IGNORECASE)]
    return named[0] if len(named) == 1 else None


def _plain(value: float) -> float | None:
    return None if np.isnan(value) else float(value)

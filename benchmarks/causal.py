"""How much of what a model uses do a dictionary's units carry, and what does the dictionary cost the model?

A word's activation is patched towards that of another member of its family, through some units only. The effect is the
rise of the logit of the member after that other one, over the logit of the member after the word itself. A share is
that effect over the effect of patching the whole activation. Units are ranked by how much of the differences between
the members they rebuild, and never by their effect.
"""

import argparse
import calendar
import gzip
import itertools
import json

import numpy as np

from bsf_jax import lm
from bsf_jax.analysis import load_dictionary
from bsf_jax.cli.allocator import keep_freed_memory
from bsf_jax.evaluation.splice import spliced_losses

# Each family's members in order, and prompts after which a model tends to name the next member.
FAMILIES = {
    "months": (
        [*calendar.month_name[1:], "January"],
        [
            "The meeting was moved from {} to",
            "The show runs from {} through",
            "It was planned for {} but delayed until",
        ],
    ),
    "weekdays": (
        [*calendar.day_name, "Monday"],
        ["The meeting was moved from {} to", "It rained on {} and again on", "It was planned for {} but delayed until"],
    ),
    "numbers": (
        ["two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"],
        ["There were about {} or", "The number rose from {} to", "It takes between {} and"],
    ),
    "years": (
        [str(year) for year in range(1990, 2003)],
        ["It was built in {} and opened in", "The survey was run in {} and", "It was planned for {} but delayed until"],
    ),
}
WINDOWS = 64
POSITIONS = 64


class Patching:
    """A family's prompts, with the pairs of members that are patched into each other."""

    def __init__(self, model, place, family):
        self._model, self._place = model, place
        words, prompts = FAMILIES[family]
        ids = [model.repository.tokenizer.encode(f" {word}", add_special_tokens=False) for word in words]
        if any(len(each) > 1 for each in ids):
            raise ValueError(f"Each of the {family} must be one token.")
        members, self._next = np.ravel(ids)[:-1], np.ravel(ids)[1:]
        count = len(members)
        self._own = np.tile(np.arange(count), 2)
        self._other = (self._own + np.repeat([count // 4, count // 2 + 1], count)) % count

        self._prompts = []
        for prompt in prompts:
            texts = [prompt.format(word) for word in words[:-1]]
            rows = [
                [model.repository.tokenizer.bos_token_id, *each]
                for each in model.repository.tokenizer(texts)["input_ids"]
            ]
            self._prompts.append((np.array(rows), np.array(model.activations(rows, place.layer, site=place.site))))
        self._columns = [rows[0].tolist().index(members[0]) for rows, _ in self._prompts]
        self.activations = np.stack([x[:, at] for (_, x), at in zip(self._prompts, self._columns, strict=True)])
        self._unpatched = self._gap(0 * self.activations)
        self.whole_effect = self._gap(self.activations) - self._unpatched

    def share(self, parts):
        """The share of the effect that goes through these parts of the activations, [prompts, members, d]."""
        return float((self._gap(parts) - self._unpatched) / self.whole_effect)

    def differences(self, parts):
        return parts[:, self._other] - parts[:, self._own]

    def _gap(self, parts):
        gaps = []
        pairs = np.arange(len(self._own))
        for (rows, x), at, move in zip(self._prompts, self._columns, self.differences(parts), strict=True):
            patched = x[self._own]
            patched[:, at] += move
            logits = self._model.next_logits(
                rows[self._own], replace=(self._place.layer, patched), site=self._place.site
            )
            gaps.append(logits[pairs, self._next[self._other]] - logits[pairs, self._next[self._own]])
        return np.mean(gaps)


def shares(patching, dictionary, counts=(1, 4)):
    """The share that goes through the dictionary's best few units, for each count."""
    x = patching.activations
    codes = dictionary.encode(x.reshape(-1, x.shape[-1]))

    def rebuilt(units):
        coordinates = codes.coordinates * np.isin(codes.blocks, units)[..., None]
        return dictionary.decode(type(codes)(codes.blocks, coordinates)).reshape(x.shape)

    units = np.unique(codes.blocks[codes.blocks >= 0])
    parts = [(patching.differences(rebuilt([unit])) * patching.differences(x)).sum() for unit in units]
    best = units[np.argsort(parts)[::-1]]
    return [patching.share(rebuilt(best[:count])) for count in counts]


def loss_rises(model, dictionaries, path):
    """What each dictionary adds to the model's loss, on windows from inside the documents of a .jsonl.gz file."""
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        documents = (model.repository.tokenizer.encode(json.loads(line)["text"][:3000]) for line in lines)
        windows = (ids[100 : 99 + POSITIONS] for ids in documents if len(ids) > 100 + POSITIONS)
        ids = np.array(list(itertools.islice(windows, WINDOWS)))

    def predict(x, _):
        return (each.decode(each.encode(x)) for each in dictionaries)

    first = dictionaries[0]
    lengths = np.full(len(ids), ids.shape[1])
    losses = spliced_losses(model, first.site, ids.ravel(), lengths, first.normalization, [predict])
    return [each["loss_rise"] for each in losses]


def measure(paths, text, families=tuple(FAMILIES)):
    """Returns a row of figures for each dictionary. All must be of one site."""
    dictionaries = [load_dictionary(path) for path in paths]
    site = dictionaries[0].site
    model = lm.load(site.model, site.revision or None)
    rows = [{"rise in loss": rise} for rise in loss_rises(model, dictionaries, text)]
    for family in families:
        patching = Patching(model, site.place, family)
        for row, dictionary in zip(rows, dictionaries, strict=True):
            row[f"{family}, 1 unit"], row[f"{family}, 4 units"] = shares(patching, dictionary)
    return rows


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.causal", description=__doc__)
    parser.add_argument("dictionaries", nargs="+")
    parser.add_argument("--text", required=True, help="a .jsonl.gz file of unseen documents")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    arguments = parser.parse_args()
    keep_freed_memory()
    rows = measure(arguments.dictionaries, arguments.text, arguments.families)
    for name, row in zip(arguments.dictionaries, rows, strict=True):
        print(f"{name}: " + "; ".join(f"{key} {value:.3f}" for key, value in row.items()))


if __name__ == "__main__":
    main()

"""Compares `Lens.attribute` with ablating every (token, block) pair of a prompt, and times it.

    python -m benchmarks.attribution runs/demo --text corpus/test.jsonl.gz

The prompts are the openings of documents, and each target is the token that really comes next.
"""

import argparse
import gzip
import json
import time

import numpy as np

from bsf_jax import Lens

TOP = 20


def largest(effects):
    return np.argsort(-np.abs(effects), axis=None)[:TOP]


def correlation(found, true, places):
    return np.corrcoef(found.flat[places], true.flat[places])[0, 1]


def compare(lens, prompt, target):
    """Returns one prompt's figures."""
    true = lens.attribute(prompt, target, measure=10**6).effects  # this also compiles
    start = time.perf_counter()
    cpu_start = time.process_time()
    found = lens.attribute(prompt, target)
    return {
        "seconds": time.perf_counter() - start,
        "CPU seconds": time.process_time() - cpu_start,
        "gradient alone: correlation on its 20 largest": correlation(found.estimates, true, largest(found.estimates)),
        "effects: correlation on their 20 largest": correlation(found.effects, true, largest(found.effects)),
        "effects: correlation on the true 20 largest": correlation(found.effects, true, largest(true)),
        "effects: how many of the true 20 largest are found": len(
            np.intersect1d(largest(found.effects), largest(true))
        ),
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attribution", description=__doc__)
    parser.add_argument("dictionary")
    parser.add_argument("--text", required=True, help="a .jsonl.gz file with a `text` field")
    parser.add_argument("--prompts", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=15, help="the length of each prompt")
    arguments = parser.parse_args()

    lens = Lens(arguments.dictionary)
    with gzip.open(arguments.text, "rt") as file:
        texts = [json.loads(line)["text"] for line in file]
    sequences = lens.model.repository.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    sequences = [token_ids for token_ids in sequences if len(token_ids) > arguments.tokens]
    chosen = np.random.default_rng(0).choice(len(sequences), arguments.prompts, replace=False)
    rows = [compare(lens, sequences[index][: arguments.tokens], sequences[index][arguments.tokens]) for index in chosen]
    for name in rows[0]:
        values = [row[name] for row in rows]
        print(f"{name}: median {np.median(values):.2f}, from {min(values):.2f} to {max(values):.2f}")


if __name__ == "__main__":
    main()

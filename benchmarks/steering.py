"""Measures how much `Lens.steer` changes the next token, at a strength of 1 and at its default.

    python -m benchmarks.steering runs/demo

The blocks are drawn at random from those that fire at least 200 times in the encoded text.
"""

import argparse

import numpy as np

from bsf_jax import Lens

PROMPTS = ["I think that the", "Yesterday we went to the", "She opened the door and saw", "It is a story about"]


def cases(block, prompt):
    """Returns, for each way to steer a block, the prompt and the options."""
    example, *others = block.examples(30)
    furthest = max(others, key=lambda other: np.linalg.norm(other.code - example.code))
    passage = "".join(example.tokens[: example.position + 2][-8:])
    return {
        "every token, to the strongest example": (prompt, {}),
        "every token, to the mean code": (prompt, {"towards": block.mean_code()}),
        "where it fires, to a distant example": (passage, {"towards": furthest, "at": "active"}),
    }


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steering", description=__doc__)
    parser.add_argument("dictionary")
    parser.add_argument("--blocks", type=int, default=36)
    arguments = parser.parse_args()
    lens = Lens(arguments.dictionary)
    blocks = np.random.default_rng(2).choice(np.flatnonzero(lens.corpus.uses >= 200), arguments.blocks, replace=False)
    results = {}
    for number, block in enumerate(blocks):
        for way, (prompt, options) in cases(lens.block(block), PROMPTS[number % len(PROMPTS)]).items():
            for strength in (1, None):
                plain, steered = lens.steer(prompt, block, strength=strength, tokens=0, **options).log_probabilities
                divergence = np.exp(plain) @ (plain - steered)
                results.setdefault((way, strength), []).append((divergence, plain.argmax() != steered.argmax()))
    for (way, strength), rows in results.items():
        divergences, changes = np.transpose(rows)
        print(f"{way}, strength {strength or 'default'}: KL {np.median(divergences):.2f}, changed {changes.mean():.0%}")


if __name__ == "__main__":
    main()

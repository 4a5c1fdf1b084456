"""Gives each block a model-labelled domain, such as law or sport, from the words on which it fires.

A sentence-embedding model reads the block's main words, and the block gets the domain that is most like them. The
block's weights play no part, so `domain_enrichment` can then ask whether blocks of one domain lie together.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from bsf_jax import left_out
from bsf_jax.analysis.descriptions.interpretability import Embed, embed_distinct
from bsf_jax.analysis.encoded import EncodedCorpus, Firing
from bsf_jax.errors import BsfError

# The usual domains, each with words that show the embedding model what is meant.
DOMAIN_WORDS = {
    "science": "physics, chemistry, biology, species, energy, molecule, planet, experiment",
    "medicine": "disease, patient, doctor, hospital, treatment, drug, blood, health",
    "mathematics": "equation, number, function, theorem, sum, matrix, 7, 25, 300",
    "computing": "software, code, computer, file, data, server, import, def, string",
    "law": "court, judge, legal, crime, trial, statute, rights, police",
    "politics": "government, president, election, party, congress, nation, policy, minister",
    "business": "company, market, money, price, trade, tax, industry, bank",
    "history": "war, army, king, empire, century, ancient, battle, 1850, 1945",
    "geography": "city, river, country, north, island, region, Europe, America",
    "arts": "music, film, novel, painting, song, poet, theatre, album",
    "sport": "football, team, game, player, league, match, coach, championship",
    "daily life": "home, food, family, friend, mother, clothes, sleep, morning",
    "grammar": "the, of, and, to, a, in, that, is, it, was, not, ., ,",
}
DOMAINS = tuple(DOMAIN_WORDS)
_WORDS = 8
_FEWEST_USES = 20
_LEAST_WORD_ENERGY = 0.05  # of the first word's. A block that fires on one word is described by that word alone.
_LEAST_SIMILARITY = 0.3


def label_domains(
    encoded: EncodedCorpus, embed: Embed, count: int | None = None, domains: Sequence[str] = DOMAINS, seed: int = 0
) -> list[dict[str, Any]]:
    """Lists each block's main words, and chooses the domain that they fit best.

    Args:
        encoded: Encoded text, from `load_codes`.
        embed: Turns texts into vectors of length 1. `bsf_jax.evaluation.embedder.load_embedder` gives one.
        count: How many blocks to draw at random. By default, it takes all that fire often enough.
        domains: The domains to choose among.
        seed: Draws the blocks.

    Returns:
        A row for each block, with its id under `block`, its words under `description`, and its `domain`. That is None
        if the words fit no domain.

    >>> from bsf_jax.analysis.toy import toy_codes, toy_embed
    >>> [row["domain"] for row in label_domains(toy_codes(), toy_embed, domains=["law", "food"])]
    [None, None, 'food', 'law']
    """
    if isinstance(domains, str) or len(domains) < 2:
        raise BsfError(f"`domains` must be a list of two names or more, and it is {domains!r:.60}.")
    frequent = np.flatnonzero(encoded.uses >= _FEWEST_USES)
    if not len(frequent):
        raise BsfError(f"No block fires on {_FEWEST_USES} tokens. Encode more text.")
    rare = int(np.count_nonzero(encoded.dictionary.sizes)) - len(frequent)
    left_out.report(rare, "block", f"active on under {_FEWEST_USES} tokens, which is too few to give it a domain")
    blocks = np.sort(np.random.default_rng(seed).permutation(frequent)[:count]).tolist()

    words, word_ids = np.unique([piece.strip() for piece in encoded.labels.pieces], return_inverse=True)
    word_of_row = word_ids[encoded.labels.ids]
    descriptions = [", ".join(words[_main_words(encoded.firing(block), word_of_row)]) for block in blocks]
    meanings = [f"{domain}: {DOMAIN_WORDS[domain]}" if domain in DOMAIN_WORDS else domain for domain in domains]
    similarities = embed_distinct(embed, descriptions) @ embed_distinct(embed, meanings).T
    chosen = [domains[row.argmax()] if row.max() >= _LEAST_SIMILARITY else None for row in similarities]
    left_out.report(chosen.count(None), "block", "its words match no domain, so it has none")
    return [
        {"block": block, "description": description, "domain": domain}
        for block, description, domain in zip(blocks, descriptions, chosen, strict=True)
    ]


def _main_words(firing: Firing, word_of_row: Int[np.ndarray, " N"]) -> Int[np.ndarray, " n"]:
    """Returns the words that bring a block most energy, most first."""
    words, places = np.unique(word_of_row[firing.rows], return_inverse=True)
    energies = np.bincount(places, firing.norms**2)
    best = np.argsort(-energies, kind="stable")[:_WORDS]
    return words[best[energies[best] >= _LEAST_WORD_ENERGY * energies[best[0]]]]

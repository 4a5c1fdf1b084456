"""Encoded text whose blocks hold known shapes."""

import dataclasses

import numpy as np

from bsf_jax.analysis import FAMILIES, EncodedCorpus
from bsf_jax.codes import Codes
from bsf_jax.formats.codes import PackedCodes
from bsf_jax.formats.documents import Document
from bsf_jax.formats.normalization import UNCHANGED
from tests.helpers import random_dictionary

RING, LINE, CLUSTERS, BLOCKS = 0, 1, 2, 60
HOSTILE = '</script><img src=x onerror="window.ran=1">'


def planted_text(tokens=24000, num_blocks=BLOCKS, size=4, width=256, seed=0, has_shapes=True):
    """Each block fires on 12 or 24 words of its own. Words lie at random in it, but for those of the first three.

    The first holds the months. Blocks of one residue modulo 3 share a direction, and fire in one domain.
    """
    rng, words = np.random.default_rng(seed), 24
    dictionary = random_dictionary(num_blocks=num_blocks, size=size, width=width, k=1)
    rows = rng.standard_normal((num_blocks, width, size))
    rows[:, :, 0] += rng.standard_normal((3, width))[np.arange(num_blocks) % 3]
    frames = np.ascontiguousarray(np.linalg.qr(rows)[0].mT, "f")
    dictionary = dataclasses.replace(
        dictionary,
        frames=frames,
        gain=np.ones(num_blocks, "f"),
        normalization=UNCHANGED._replace(mean=np.zeros(width, "f")),
    )
    places, turns = 0.5 * rng.standard_normal((num_blocks, words, size)), np.arange(words) * np.pi / 6
    if has_shapes:
        places[RING] = np.c_[0 * turns, np.cos(turns), np.sin(turns), 0 * turns]
        places[LINE] = np.linspace(-1, 1, words)[:, None] * [0, 0, 0.6, 0.8]
        places[CLUSTERS] = np.eye(4)[1 + np.arange(words) % 3] + 0.02 * rng.standard_normal((words, 4))
    documents = np.arange(tokens) // 100
    blocks = 3 * rng.integers(0, num_blocks // 3, tokens) + documents % 3
    members = rng.integers(0, np.where(blocks == RING, 12, words))
    coordinates = (places[blocks, members] + 2 * np.eye(size)[0] + 0.05 * rng.standard_normal((tokens, size))).astype(
        "f"
    )
    vocabulary = [f" w{block}x{word}" for block in range(num_blocks) for word in range(words)]
    vocabulary[:12], vocabulary[5 * words] = [f" {month}" for month in FAMILIES["months"].labels], HOSTILE
    ids = blocks * words + members, documents, 1 + np.arange(tokens) % 100
    codes = PackedCodes.pack(Codes(blocks[:, None], coordinates[:, None]), np.ones(tokens, bool), *ids)
    texts = [
        Document(f"text {i}", f"{HOSTILE}:{i}", {"Domain": ["law", "art", HOSTILE][i % 3]})
        for i in range(documents[-1] + 1)
    ]
    return EncodedCorpus(
        dictionary,
        codes,
        texts,
        vocabulary,
        lambda rows: np.einsum("nb,nbd->nd", coordinates[rows], frames[blocks[rows]]),
    )

import dataclasses

import numpy as np
import pytest

from bsf_jax.analysis import toy_codes
from bsf_jax.analysis.word_index import WordIndex
from bsf_jax.formats.codes import PackedCodes
from tests.helpers import as_dense, random_dictionary

TOKENS = ["War", " war", " toward", " 19", "28", ",", " enter", "prise", " caf", "", "é", " 19"]


@pytest.mark.parametrize("kind", ["grassmannian", "vanilla"])
def test_tokens_and_whole_words_get_their_blocks_mean_norms(kind):
    dictionary = random_dictionary(kind, num_blocks=20)
    ids = np.arange(240) % len(TOKENS)
    codes = dictionary.encode(np.random.default_rng(0).standard_normal((len(ids), 12)))
    packed = PackedCodes.pack(codes, ids >= 0, ids, np.arange(240) // len(TOKENS), ids + 1)
    index = WordIndex(dataclasses.replace(toy_codes(), dictionary=dictionary, codes=packed, vocabulary=TOKENS))
    norms = np.linalg.norm(np.einsum("ngb,gbd->ngd", as_dense(codes, 20), dictionary.frames), axis=-1)
    for word, tokens in {" WAR": [0, 1], "1928": [4], "19": [3, 11], "enterprise": [7], "café": [10]}.items():
        hits, on_word = index.search(word), norms[np.isin(ids, tokens)]
        np.testing.assert_allclose(hits.strengths, np.sort(on_word.mean(0))[::-1][: on_word.any(0).sum()], rtol=1e-4)
        np.testing.assert_allclose(hits.strengths, on_word.mean(0)[hits.blocks], rtol=1e-4)
        np.testing.assert_allclose(hits.shares, (on_word > 0).mean(0)[hits.blocks])
    assert not len(index.search("19war").blocks) and not len(index.search("zzz").blocks)

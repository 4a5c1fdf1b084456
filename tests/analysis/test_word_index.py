import dataclasses

import numpy as np
import pytest

from bsf_jax.analysis import Codes, toy_codes
from bsf_jax.analysis.blocks.word_index import WordIndex
from bsf_jax.formats.codes import PackedCodes
from tests.helpers import as_dense, random_dictionary

TOKENS = ["War", " war", " toward", " 19", "28", ",", " enter", "prise", " caf", "", "é", " 19"]


def search(index, word):
    number = index.words.index(word.strip().lower())
    return next(index.hits(number, number + 1))


@pytest.mark.parametrize("kind", ["grassmannian", "vanilla"])
def test_tokens_and_whole_words_rank_their_blocks_by_recall_times_precision(kind):
    dictionary = random_dictionary(kind, num_blocks=20)
    ids = np.arange(240) % len(TOKENS)
    codes = dictionary.encode(np.random.default_rng(0).standard_normal((len(ids), 12)))
    packed = PackedCodes.pack(codes, ids >= 0, ids, np.arange(240) // len(TOKENS), ids + 1)
    index = WordIndex(dataclasses.replace(toy_codes(), dictionary=dictionary, codes=packed, vocabulary=TOKENS))
    norms = np.linalg.norm(np.einsum("ngb,gbd->ngd", as_dense(codes, 20), dictionary.frames), axis=-1)
    for word, tokens in {" WAR": [0, 1], "1928": [4], "19": [3, 11], "enterprise": [7], "café": [10]}.items():
        hits, on_word = search(index, word), norms[np.isin(ids, tokens)]
        np.testing.assert_allclose(hits.shares, (on_word > 0).mean(0)[hits.blocks])
        precisions = (on_word**2).sum(0) / (norms**2).sum(0).clip(1e-30)
        np.testing.assert_allclose(hits.precisions, precisions[hits.blocks], rtol=1e-4)
        assert len(hits.blocks) == on_word.any(0).sum() and (np.diff(hits.shares * hits.precisions) <= 0).all()
    assert "19war" not in index.words
    for word, hits in zip(index.words, index.hits(0, 1000), strict=True):
        np.testing.assert_array_equal(hits.blocks, search(index, word).blocks)


def indexed(documents, **options):
    """Indexes lists of tokens. Block 1 fires on the last token of each, and block 0 on the others."""
    vocabulary, ids = np.unique(np.array([token for each in documents for token in each], object), return_inverse=True)
    document_ids = np.repeat(np.arange(len(documents)), list(map(len, documents)))
    is_last = np.diff(document_ids, append=-1) != 0
    codes = Codes(1 * is_last[:, None], np.ones((len(ids), 1, 3), "f"))
    packed = PackedCodes.pack(codes, ids >= 0, ids, document_ids, ids * 0 + 1)
    return WordIndex(dataclasses.replace(toy_codes(), codes=packed, vocabulary=vocabulary.tolist()), **options)


def test_common_phrases_count_at_their_last_token_and_rare_ones_are_not_kept():
    states = [[" the", " United", " St", "ates"], ["United", " States"]]
    documents = 3 * states + 5 * [[" in", " the", " U", ".", "S", "."]] + 4 * [[" a", " secret", " plan"]]
    index = indexed(documents)
    for phrase, uses in (("United States", 6), ("U.S.", 5)):
        assert search(index, phrase).blocks.tolist() == [1] and index.counts[index.words.index(phrase.lower())] == uses
    assert not {"secret plan", "states united", "in the u"} & set(index.words)
    assert "united states" not in indexed(documents, with_phrases=False).words


def test_a_clause_in_a_script_with_no_spaces_is_not_a_word():
    index = indexed(5 * [["", "", "中", "国"]] + [["他", "在", "北", "京"]])
    assert {word for word in index.words if len(word) > 1} == {"中国"} and index.counts[index.words.index("中")] == 5

"""Tokens are spelled as in their text, with real tokenizers of each kind."""

import dataclasses
import functools
import types

import numpy as np
import pytest
import transformers

from bsf_jax.analysis import Codes, EncodedCorpus, Family
from bsf_jax.analysis.descriptions.passages import Passages
from bsf_jax.analysis.manifolds.families import find_family
from bsf_jax.corpus.tokenizer import Tokenizer
from bsf_jax.formats.codes import PackedCodes
from bsf_jax.formats.documents import Document, StoredDocument, pack, unpack
from bsf_jax.formats.spelling import Spelling
from tests.helpers import random_dictionary

POLISH = "styczeń luty marzec kwiecień maj czerwiec lipiec sierpień wrzesień październik listopad grudzień"
CHINESE = "一月 二月 三月 四月 五月 六月 七月 八月 九月 十月 十一月 十二月"
TEXTS = [
    "We met in December and  spent the winter\nthere, at a café.",
    "Był " + ", potem ".join(POLISH.split()) + ". 😀 To już koniec.",
    "\N{FULLWIDTH COMMA}".join(CHINESE.split()),
]
NAMES = ["google-t5/t5-small", "google-bert/bert-base-uncased", "openai-community/gpt2", "llama"]


@functools.cache
def load(name):
    """The tokenizer, and the vocabulary that the first release saved. Llama's is made here; it falls back to bytes."""
    if name == "llama":
        merges = [("▁", "m"), ("e", "t"), ("▁m", "et"), ("i", "n"), ("▁", "in"), ("e", "c"), ("▁", "▁")]
        tokens = [
            "<unk>",
            "<s>",
            "</s>",
            *(f"<0x{byte:02X}>" for byte in range(256)),
            *"▁月DWabcdefghijklmnopqrstuvwxyz",
        ]
        tokens += ["".join(pair) for pair in merges]
        tokenizer = transformers.LlamaTokenizer({token: i for i, token in enumerate(tokens)}, merges)
    else:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    alone = tokenizer.batch_decode([[i] for i in range(len(tokenizer))], clean_up_tokenization_spaces=False)
    return Tokenizer(types.SimpleNamespace(tokenizer=tokenizer)), alone


def encode(name, is_released):
    """One block, which is active on every token."""
    tokenizer, vocabulary = load(name)
    tokenized = list(tokenizer.tokenize(Document(text, "", {}) for text in TEXTS))
    stored = [unpack(pack(each.document, None if is_released else each.token_lengths)) for each in tokenized]
    ids = [each.token_ids for each in tokenized]
    count = sum(map(len, ids))
    owners = np.repeat(range(len(ids)), list(map(len, ids)))
    positions = np.concatenate([1 + np.arange(len(each)) for each in ids])
    codes = Codes(np.zeros((count, 1), int), np.ones((count, 1, 3), "f"))
    codes = PackedCodes.pack(codes, np.ones(count, bool), np.concatenate(ids), owners, positions)
    spelling = Spelling.of(zip(stored, ids, strict=True), vocabulary)
    return EncodedCorpus(random_dictionary(), codes, [each.document for each in stored], vocabulary, spelling=spelling)


@pytest.mark.parametrize("is_released", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_tokens_join_to_their_text_and_every_month_is_found(name, is_released):
    encoded = encode(name, is_released)
    assert encoded.text[0] == "".join(f"\n{text}" for text in TEXTS)
    assert all(encoded.labels.at(slice(None)))
    assert Passages(encoded).text(0).startswith("We met in December and spent")
    for months in (POLISH.split(), CHINESE.split()):
        found = find_family(encoded, Family("months", [[month] for month in months]))
        assert found.members.tolist() == list(range(12))
        for month, last in zip(months, encoded.tokens(found.rows), strict=True):
            assert last.strip() and month.endswith(last.strip())


@pytest.mark.parametrize("name", NAMES)
def test_old_files_are_mended_to_what_the_offsets_say(name):
    mended, exact = ([token.strip() for token in encode(name, old).tokens(slice(None))] for old in (True, False))
    assert mended == exact


@pytest.mark.parametrize("name", NAMES)
def test_the_start_of_a_document_is_mended_alone(name):
    tokenizer, vocabulary = load(name)
    (whole,) = tokenizer.tokenize([Document(TEXTS[1], "", {})])
    start = Spelling.of([(StoredDocument(whole.document, None), whole.token_ids[:20])], vocabulary)
    assert "".join(start.at(slice(None))).strip() == TEXTS[1][: whole.token_lengths[:20].sum()].strip()


@pytest.mark.parametrize(
    ("name", "text"),
    [("openai-community/gpt2", TEXTS[1] + TEXTS[2]), ("llama", TEXTS[1] + TEXTS[2]), (NAMES[0], "We met in December.")],
)
def test_ids_are_spelled_as_the_tokenizer_decodes_them(name, text):
    tokenizer, _ = load(name)
    (from_text,) = tokenizer.tokenize([Document(text, "", {})])
    (from_ids,) = tokenizer.tokenize([Document("", "", {}, token_ids=from_text.token_ids)])
    assert from_ids.document.text.strip() == text
    assert from_ids.token_lengths[1:].tolist() == from_text.token_lengths[1:].tolist()


def test_a_mark_on_part_of_a_character_covers_the_character():
    encoded = encode("llama", False)
    first_byte = np.flatnonzero(encoded.codes.document_ids == 2)[1]  # after the space that opens a text
    assert encoded.tokens(first_byte + np.arange(3)) == ["", "", "一"]
    counts = (np.arange(encoded.num_tokens) == first_byte).astype(np.int32)
    codes = dataclasses.replace(encoded.codes, counts=counts, blocks=np.zeros(1, int), coordinates=np.ones((1, 3), "f"))
    encoded = dataclasses.replace(encoded, codes=codes)
    passages, firing = Passages(encoded), encoded.firing(0)
    assert passages.text(passages.strongest(firing)[0], firing).startswith("<<一>>月")

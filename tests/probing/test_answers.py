"""Labels must fall on the tokens that they were given for, and those that do not count must be counted."""

import copy
import dataclasses

import numpy as np
import pytest
import transformers

from bsf_jax import left_out, lm
from bsf_jax.analysis import load_dictionary
from bsf_jax.errors import BsfError
from bsf_jax.formats.codes import PackedCodes
from bsf_jax.probing import answers
from bsf_jax.probing.answers import align, encode_answers, has_long_prompts
from bsf_jax.probing.examples import align_all, label_tokens
from bsf_jax.readers.labels import Answer, Span
from tests.helpers import hf_residual, worst_token_error

ASKED = [{"role": "user", "content": "Ann? d"}]
TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'user' %}{{ m.content }}{% else %}ANSWER{% endif %}<|im_end|>\n{% endfor %}"  # noqa: E501
FINAL = "{{ m.content.split('</think>')[-1].lstrip() }}"
REASONING = "{{ m.content.split('</think>')[0].split('<think>')[-1].strip() if '</think>' in m.content }}"


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@dataclasses.dataclass(eq=False)
class FakeRepository:
    name: str
    tokenizer: transformers.PreTrainedTokenizerBase


def repository_with(tokenizer, answer_template):
    """The tokenizer, with a chat template that writes an answer as given, or with none."""
    tokenizer = copy.copy(tokenizer)
    tokenizer.chat_template = answer_template and TURNS.replace("ANSWER", answer_template)
    return FakeRepository("a model", tokenizer)


def answer_with(text, *quotes):
    spans = [Span(text.index(quote), text.index(quote) + len(quote), label) for quote, label in quotes]
    return Answer(ASKED, text, spans, "", "a.jsonl:1")


def said(repository, aligned, last_only=False):
    """The text of the filler, the negative and the positive tokens."""
    labels = label_tokens(aligned, last_only, left_out.Counts())
    ids = repository.tokenizer(aligned.document.text, add_special_tokens=False, return_tensors="np")["input_ids"][0]
    return [repository.tokenizer.decode(ids[-len(labels) :][labels == label]).strip() for label in (0, 1, 2)]


@pytest.mark.parametrize("template", [None, "{{ m.content }}"])
def test_spans_fall_on_their_tokens(tokenizer, template):
    repository = repository_with(tokenizer, template)
    aligned = align(repository, answer_with("\n Ann ran a café 😀 in town.", ("café 😀", 2), ("Ann", 1)))
    assert said(repository, aligned) == ["ran a in town.", "Ann", "café 😀"]
    assert said(repository, aligned, last_only=True) == ["ran a in town.", "Ann", "\ufffd"]
    assert ("<|im_start|>assistant" in aligned.document.text) == bool(template)


@pytest.mark.parametrize("text", ["d", "end", "assistant", "Ann? d"])
def test_an_answer_that_the_template_also_spells(tokenizer, text):
    repository = repository_with(tokenizer, "{{ m.content }}")
    aligned = align(repository, answer_with(text, (text, 2)))
    assert aligned.document.text.endswith(f"user\nAnn? d<|im_end|>\n<|im_start|>assistant\n{text}")
    assert said(repository, aligned) == ["", "", text]


@pytest.mark.parametrize(
    ("template", "ending", "negative"),
    [
        ("{{ m.content }}", "<think>Maybe Rome.</think> In Paris.", "Rome"),
        (f"<think>\n{REASONING}\n</think>\n\n{FINAL}", "<think>\nMaybe Rome.\n</think>\n\nIn Paris.", "Rome"),
        (FINAL, "In Paris.", ""),
    ],
)
def test_a_template_may_move_or_drop_the_thinking(tokenizer, template, ending, negative):
    repository = repository_with(tokenizer, template)
    aligned = align(repository, answer_with("<think>Maybe Rome.</think> In Paris.", ("Rome", 1), ("Paris", 2)))
    assert aligned.document.text.endswith(f"assistant\n{ending}")
    assert said(repository, aligned)[1:] == [negative, "Paris"]
    with left_out.collecting() as omissions, left_out.Counts() as omitted:
        label_tokens(aligned, False, omitted)
    assert [each.unit for each in omissions] == ([] if negative else ["span"])


def test_a_template_that_rewrites_the_answer_is_refused(tokenizer):
    with pytest.raises(BsfError, match="changes the answer"):
        align(repository_with(tokenizer, "{{ m.content.replace('Paris', 'it') }}"), answer_with("In Paris."))


def test_a_record_that_the_template_refuses_is_left_out_unless_most_are(tokenizer):
    strict = "{{ raise_exception('Say no names.') if 'Ann' in m.content else m.content }}"
    repository = repository_with(tokenizer, strict)
    fine, refused = answer_with("Fine."), answer_with("Ann did.")
    with left_out.collecting() as omissions:
        assert [each.answer for each in align_all(repository, [fine, refused, fine])] == [fine, fine]
    assert [(each.count, each.unit, "Say no names." in each.first) for each in omissions] == [(1, "row", True)]
    with pytest.raises(BsfError, match=r"2 of the 3 labelled texts.*a.jsonl:1.*Say no names"):
        align_all(repository, [fine, refused, refused])


def test_each_span_and_token_that_is_left_out_is_counted(tokenizer):
    quotes = ("one two three", 1), ("four", 2), ("five six", 2), ("six", 1)
    aligned = align(repository_with(tokenizer, None), answer_with("one two three four five six seven", *quotes))
    with left_out.collecting() as omissions, left_out.Counts() as omitted:
        labels = label_tokens(aligned, True, omitted)
    assert labels.tolist() == [-1, -1, 1, 2, -1, 2, 0]
    counted = [(each.count, each.unit, each.cause.split()[0]) for each in omissions]
    assert counted == [(1, "span", "covered"), (3, "token", "only")]


def test_an_answer_is_read_with_all_of_a_long_prompt(tiny_gpt2, trained, monkeypatch):
    monkeypatch.setattr(answers, "_TOKENS_AT_ONCE", 50)
    model = lm.load(tiny_gpt2[0])
    dictionary = load_dictionary(trained)
    prompts = "x" * 40, "y" * 3, "z" * 35
    aligned = [
        align(model.repository, Answer([{"role": "user", "content": each}], "a b", [], "", "")) for each in prompts
    ]
    assert has_long_prompts(dictionary, aligned) and not has_long_prompts(dictionary, aligned[1:2])
    batches = list(encode_answers(dictionary, model, aligned, whole=True))
    residuals = np.concatenate([batch.residuals for batch in batches])
    codes = PackedCodes.join([batch.codes for batch in batches])
    assert len(batches) > 1 and np.unique(codes.document_ids).tolist() == [0, 1, 2]
    expected = []
    for each in aligned:
        ids = [0, *model.repository.tokenizer.encode(each.document.text)]
        expected.append(hf_residual(tiny_gpt2[1], [ids], 1)[0, -each.answer_tokens :])
    assert worst_token_error(residuals, np.concatenate(expected)) < 1e-2
    assert "".join(token for batch in batches for token in batch.tokens) == "a b" * 3
    np.testing.assert_array_equal(codes.blocks, dictionary.encode(residuals).blocks.ravel())
    with left_out.collecting() as omissions:
        list(encode_answers(dictionary, model, aligned, whole=False))
    assert [(each.count, each.unit) for each in omissions] == [(2, "prompt")]

"""Conversations, against `apply_chat_template` on the record as transformers documents it."""

import csv
import functools
import json
import types

import pyarrow.parquet
import pytest
import tokenizers
import transformers

from bsf_jax import left_out
from bsf_jax.corpus.chat import render_chat
from bsf_jax.errors import BsfError
from bsf_jax.readers import text

EVERYTHING = """{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }} {{ m.name }}>{{ m.reasoning_content }}
{{ m.content }}{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"""
STRINGS = "{% for m in messages %}{{ m.role + ': ' + m.content }};{% endfor %}"
TOOLS = [{"type": "function", "function": {"name": "rain", "parameters": {"town": "string"}}}]
CALLS = [{"name": "rain", "arguments": {"town": "Oslo"}}, {"name": "rain", "arguments": {"day": 3}}]
MESSAGES = [
    {"role": "user", "content": "Rain?", "name": "Ada"},
    {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": call} for call in CALLS]},
    {"role": "tool", "content": "a"},
    {"role": "assistant", "content": "Yes", "reasoning_content": "It says so."},
]
RECORD = {"messages": MESSAGES, "tools": TOOLS}


def tokenizer_with(template):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)


def render(template, path, record=None):
    """Returns the first document's text, and how many things of each unit were left out."""
    if record:
        path = path / "a.jsonl"
        path.write_text(json.dumps(record))
    chat = functools.partial(render_chat, types.SimpleNamespace(tokenizer=tokenizer_with(template), name="a model"))
    with left_out.collecting() as omissions, left_out.Counts() as counts:
        [document] = text.read_file(path, "text", chat, counts)
    assert document.is_chat
    return document.text, {each.unit: each.count for each in omissions}


def test_the_whole_record_reaches_the_template_from_any_file(tmp_path):
    import datasets

    expected = tokenizer_with(EVERYTHING).apply_chat_template(MESSAGES, tools=TOOLS, tokenize=False)
    assert all(word in expected for word in ("parameters", "Ada", "Oslo", "It says so."))
    (tmp_path / "a.json").write_text(json.dumps([RECORD], indent=1))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"text": None, **RECORD}]), tmp_path / "structs.parquet")
    datasets.Dataset.from_list([RECORD], on_mixed_types="use_json").to_parquet(tmp_path / "json.parquet")
    for name, encode in [("json.csv", json.dumps), ("pandas.csv", repr)]:
        with (tmp_path / name).open("w", newline="") as file:
            csv.writer(file).writerows([RECORD, map(encode, RECORD.values())])
    for path in tmp_path.iterdir():
        assert render(EVERYTHING, path) == (expected, {}), path


def test_sharegpt_roles(tmp_path):
    turns = [("human", "Rain?"), ("function_call", json.dumps(CALLS)), ("observation", "a"), ("gpt", "Yes")]
    record = {"conversations": [{"from": a, "value": b} for a, b in turns], "tools": json.dumps(TOOLS), "system": "Hi"}
    messages = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "Rain?"}, *MESSAGES[1:3]]
    messages.append({"role": "assistant", "content": "Yes"})
    expected = tokenizer_with(EVERYTHING).apply_chat_template(messages, tools=TOOLS, tokenize=False)
    assert render(EVERYTHING, tmp_path, record) == (expected, {})


def test_what_a_template_skips_is_counted(tmp_path):
    skipped = {"turn": 1, "reasoning trace": 1, "tool definition": 1}
    assert render(STRINGS, tmp_path, RECORD) == ("user: Rain?;assistant: ;tool: a;assistant: Yes;", skipped)
    no_tool_turns = EVERYTHING.replace("in messages", "in messages if m.role != 'tool'")
    assert render(no_tool_turns, tmp_path, RECORD)[1] == {"turn": 1}  # although its "a" stands elsewhere in the text


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ messages[0].content + '' }}", "One two"),
        ("{{ messages[0].content }}", "One two"),
        ("{{ messages[0].content if messages[0].content is string }}", "One two"),
        ("{% for part in messages[0].content %}[{{ part.text }}]{% endfor %}", "[One ][][two]"),
    ],
)
def test_content_parts(tmp_path, template, expected):
    parts = [{"type": "text", "text": "One "}, {"type": "image"}, {"type": "text", "text": "two"}]
    record = {"messages": [{"role": "user", "content": parts}]}
    assert render(template, tmp_path, record) == (expected, {"content part": 1})


def test_arguments_are_decoded_for_a_template_that_needs_a_dict(tmp_path):
    call = {"function": {"name": "rain", "arguments": '{"day": 3}'}}
    record = {"messages": [{"role": "assistant", "tool_calls": [call]}]}
    start = "{% set call = messages[0].tool_calls[0].function %}{{ call.name }} "
    assert render(start + "{{ call.arguments | items | list }}", tmp_path, record) == ("rain [('day', 3)]", {})
    assert render(start + "{{ call.arguments + '' }}", tmp_path, record) == ('rain {"day": 3}', {})


@pytest.mark.parametrize("start", ["", "\n", "  "])
def test_the_date_is_fixed(tmp_path, start):
    template = (
        start
        + """{% if strftime_now is defined %}{% set date_string = strftime_now("%d %b %Y") %}{% endif %}
    {% macro later() %}{{ strftime_now(format="%A, %B %-d, %Y-%m-%d %H:%M") }}{% endmacro %}
    {{ date_string + ";" + later() }}"""
    )
    unfixed = tokenizer_with(template).apply_chat_template(MESSAGES, tokenize=False)
    space = unfixed.removesuffix(unfixed.lstrip())
    assert render(template, tmp_path, RECORD)[0] == space + "26 Jul 2024;Friday, July 26, 2024-07-26 00:00"


def test_a_record_sets_only_variables(tmp_path):
    record = {"messages": MESSAGES[:1], "chat_template_kwargs": {"mode": "brief", "chat_template": "another"}}
    assert render("{{ mode }} {{ messages[0].content }}", tmp_path, record) == ("brief Rain?", {})


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (STRINGS, [{"role": "user", "words": "Rain?"}], "must have a `role` and a `content`"),
        (STRINGS, '[{"role": "user", "content": "Rai', "not a JSON list of messages"),
    ],
)
def test_bad_conversations_are_named(tmp_path, template, messages, message):
    with pytest.raises(BsfError, match=f"record 1.*{message}"):
        render(template, tmp_path, {"messages": messages})


def test_a_file_of_refused_conversations_is_not_read_to_its_end(tmp_path):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(RECORD)}\n" * 1000 + "This line is no JSON, and is never reached.")
    with pytest.raises(BsfError, match=r"refuses 1,000 of the 1,000 records.*refuses it: Roles must alternate"):
        render("{{ raise_exception('Roles must alternate') }}", tmp_path / "a.jsonl")

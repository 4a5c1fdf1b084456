import json

import pytest

from bsf_jax import lm
from bsf_jax.errors import BsfError
from bsf_jax.evaluation.probing import align
from bsf_jax.formats.labels import read_labels

TEXT = " Ann was born in 1901[1]. She flew  kites. Ann was born in 1901."
ASKED = [{"role": "user", "content": "Who is Ann?"}]
FIRST, SECOND = (1, 21, 1), (26, 42, 2)


def fact(text, *labels):
    return {"text": text, "human-atomic-facts": [{"label": label} for label in labels] or None}


def read(tmp_path, *records, **options):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return read_labels([tmp_path], **options)


@pytest.mark.parametrize(
    ("record", "spans", "unplaced"),
    [
        (
            {"prompt": "Who is Ann?", "Answer": TEXT}
            | {
                "spans": [
                    {"start": 1, "end": 21, "label": True},
                    {"text": "She flew  kites.", "label": "not_supported"},
                ]
            },
            [FIRST, SECOND],
            0,
        ),
        (
            {
                "conversation": [*ASKED, {"role": "assistant", "content": TEXT}],
                "annotations": [
                    {"span": "Ann was born in 1901", "label": "Supported", "index": 3},
                    {"span": "She flew  kites.", "label": "Not Supported", "index": None},
                    {"span": "1901", "label": "Insufficient Information", "index": 55},
                    {"span": "Ann", "label": "Supported", "index": None},
                    {"span": "Bob", "label": "Supported", "index": 1},
                ],
            },
            [FIRST, SECOND, (59, 63, -1)],
            2,
        ),
        ({"prompt": "Who is Ann?", "response": TEXT, "labels": [{"start": 26, "end": 42}]}, [SECOND], 0),
        (
            {
                "input": "Who is Ann?",
                "output": TEXT,
                "annotations": [
                    *(fact("Ann was born in 1901.", "S", "IR"), fact("She flew kites.", "S", "NS")),
                    *(fact("Ann was born in 1901.", "NS"), fact("Hello."), fact("Not there.", "S")),
                ],
            },
            [(1, 25, 1), SECOND, (43, 64, 2)],
            1,
        ),
    ],
)
def test_each_format(tmp_path, record, spans, unplaced):
    labelled = read(tmp_path, record, {"output": "No idea.", "annotations": None})
    (answer,) = labelled.answers
    assert (answer.before, answer.text, answer.spans) == (ASKED, TEXT, spans)
    assert (labelled.unplaced, labelled.unannotated) == (["a.jsonl:1"] * unplaced, 1)


def test_statements_as_people_save_them(tmp_path):
    (tmp_path / "a.csv").write_bytes(
        b'Cities\r\n\r\nStatement;Label;City\r\n"Oslo; a city.";TRUE;Oslo\r\n;;\r\nNo.;0;oslo \r\n'
    )
    found = [(each.text, each.spans, each.group) for each in read_labels([tmp_path], group_by="city").answers]
    assert found == [("Oslo; a city.", [(0, 13, 1)], "oslo"), ("No.", [(0, 3, 2)], "oslo")]
    with pytest.raises(BsfError, match="no field 'town'"):
        read_labels([tmp_path], group_by="town")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"statement": "x", "label": "maybe"}, "line 2: the label 'maybe'"),
        ({"answer": "short", "spans": [{"start": 2, "end": 9, "label": 1}]}, "line 2: a span runs from 2 to 9"),
        ({"answer": "short", "spans": ["short"]}, "line 2: 'short' should be an object"),
        ({"body": "x"}, r"line 2 is in no format.*\['body'\]"),
    ],
)
def test_bad_records_are_named(tmp_path, record, message):
    with pytest.raises(BsfError, match=message):
        read(tmp_path, {"statement": "fine", "label": 1}, record)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_spans_fall_on_their_tokens(tmp_path, name):
    spans = [{"text": "caf\u00e9 \U0001f600", "label": "no"}, {"text": "Ann", "label": "yes"}]
    (answer,) = read(
        tmp_path, {"prompt": "Ann?", "answer": "\n Ann ran a caf\u00e9 \U0001f600 in town.", "spans": spans}
    ).answers
    repository = lm.load(name).repository
    for last_only, claimed in ((False, "caf\u00e9 \U0001f600"), (True, "\ufffd")):
        document, labels, first, _ = align(repository, answer, last_only)
        ids = repository.tokenizer(document.text, add_special_tokens=False, return_tensors="np")["input_ids"][0]
        said = [repository.tokenizer.decode(ids[labels == label]).strip() for label in (0, 1, 2)]
        assert said == ["ran a in town.", "Ann", claimed]
        assert (labels[:first] == -1).all() and ("<|im_start|>assistant" in document.text) == ("Instruct" in name)

import json

import pytest

from bsf_jax import left_out
from bsf_jax.errors import BsfError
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
            [FIRST, SECOND, (59, 63, 2)],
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
        (
            {
                "prompt": "Who is Ann?",
                "response": TEXT,
                "sentences": {
                    "sentence1": {"text": "Ann was born in 1901.", "sentence_factuality_label": "NA"},
                    "sentence2": {"text": "She flew kites.", "sentence_factuality_label": False},
                    "sentence3": {"text": "Ann was born in 1901.", "sentence_factuality_label": True},
                },
            },
            [SECOND, (43, 64, 1)],
            0,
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
    assert found == [("Oslo; a city.", [(0, 13, 2)], "oslo"), ("No.", [(0, 3, 1)], "oslo")]
    with pytest.raises(BsfError, match="no field 'town'"):
        read_labels([tmp_path], group_by="town")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"statement": "x", "label": "maybe"}, "line 2: the label 'maybe'.*--positive"),
        ({"statement": "x", "truth": 1}, "line 2 has no field 'label'"),
        ({"answer": "short", "spans": [{"start": 0.5, "end": 2, "label": 1}]}, "'start' must be a whole number"),
        ({"answer": "short", "spans": [{"start": 2, "end": 9, "label": 1}]}, "line 2: a span runs from 2 to 9"),
        ({"answer": "short", "spans": ["short"]}, "line 2: 'short' should be an object"),
        ({"body": "x"}, r"line 2 is in no format.*\['body'\]"),
    ],
)
def test_bad_records_are_named(tmp_path, record, message):
    with pytest.raises(BsfError, match=message):
        read(tmp_path, {"statement": "fine", "label": 1}, record)


def test_labels_that_are_missing_are_counted(tmp_path):
    annotations = [
        {"span": "born", "label": None, "index": 9},
        {"span": "flew", "label": "N/A", "index": 30},
        None,
        {"span": None, "label": None, "index": None},
        {"span": "kites", "label": "Supported", "index": -1},
    ]
    conversation = [*ASKED, {"role": "assistant", "content": TEXT}]
    rows = [{"statement": "Fine.", "label": label} for label in (None, "", float("nan"))]
    with left_out.collecting() as omissions:
        (answer,) = read(
            tmp_path, {"conversation": conversation, "annotations": annotations}, *rows, {"statement": " ", "label": 1}
        ).answers
    assert answer.spans == [(9, 13, -1), (30, 34, -1), (36, 41, 1)]
    counted = {(each.unit, each.cause): (each.count, each.first) for each in omissions}
    assert counted == {
        ("span", "no label"): (4, "a.jsonl:1"),
        ("row", "no label"): (3, "a.jsonl:2"),
        ("row", "no text"): (1, "a.jsonl:5"),
    }


@pytest.mark.parametrize(
    ("span", "place"),
    [
        ({"start": 2.0, "end": "7"}, (2, 7)),
        ({"start": 2, "end": 7, "text": "Party"}, (2, 7)),
        ({"start": 2, "end": 7, "text": "1911"}, (18, 22)),
        ({"start": 29, "end": 40, "text": 1911}, (27, 31)),
        ({"start": 3, "end": 6, "text": "art"}, (3, 6)),
        ({"start": 4, "end": 7, "text": "art"}, (11, 14)),
        ({"start": float("nan"), "end": None, "text": "of  art"}, (8, 14)),
        ({"index": 27.0, "text": "1911"}, (27, 31)),
        ({"start": 2, "end": 7, "text": "1920"}, None),
        ({"start": 2, "end": 2}, None),
    ],
)
def test_a_quote_is_trusted_above_its_offsets(tmp_path, span, place):
    labelled = read(tmp_path, {"answer": "A party of art in 1911 and 1911.", "spans": [span | {"label": "NS"}]})
    assert labelled.answers[0].spans == ([(*place, 2)] if place else [])
    assert len(labelled.unplaced) == (place is None)


@pytest.mark.parametrize(
    ("labels", "positive", "classes", "name"),
    [
        ([0, 1, "1.0", "0.000e+00"], None, [1, 2, 2, 1], "1"),
        ([False, True], None, [1, 2], "true"),
        (["No", "YES"], None, [1, 2], "yes"),
        (["Supported", "NS", 1, 0], None, [1, 2, 1, 2], "0 or not supported"),
        ([0, 1], "0", [2, 1], "0"),
        ([-1, 1], "1", [1, 2], "1"),
        (["past", "present", "Future"], "future", [1, 1, 2], "future"),
    ],
)
def test_which_label_is_detected(tmp_path, labels, positive, classes, name):
    labelled = read(tmp_path, *({"statement": "x", "label": label} for label in labels), positive=positive)
    assert [answer.spans[0].label for answer in labelled.answers] == classes
    assert labelled.classes.names["positive"] == name
    with pytest.raises(BsfError, match="No label is 'plural'"):
        read_labels([tmp_path], positive="plural")


def test_ragtruths_responses_get_their_sources(tmp_path):
    response = {"source_id": "7", "labels": [{"start": 3, "end": 7, "text": "rain"}], "response": "It rains."}
    (tmp_path / "response.jsonl").write_text(json.dumps(response))
    with pytest.raises(BsfError, match="source 7, whose prompt is missing"):
        read_labels([tmp_path])
    sources = [{"source_id": 6, "prompt": "Sum up: fog."}, {"source_id": 7, "prompt": "Sum up: snow."}]
    (tmp_path / "source_info.jsonl").write_text("\n".join(map(json.dumps, sources)))
    for pattern in (tmp_path, tmp_path / "response.jsonl", tmp_path / "*.jsonl"):
        (answer,) = read_labels([pattern]).answers
        assert (answer.before, answer.spans) == ([{"role": "user", "content": "Sum up: snow."}], [(3, 7, 2)])

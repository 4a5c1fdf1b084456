import json
import logging

import hypothesis
import pytest
from hypothesis import strategies

from bsf_jax import left_out
from bsf_jax.errors import BsfError
from bsf_jax.readers.label_words import as_number, as_word
from bsf_jax.readers.labels import read_labels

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
    never_annotated = {key: value for key, value in record.items() if isinstance(value, str) or key == "conversation"}
    with left_out.collecting() as omissions:
        (answer,) = read(tmp_path, record, never_annotated).answers
    assert (answer.before, answer.text, answer.spans) == (ASKED, TEXT, spans)
    counted = [(each.count, each.unit, each.first) for each in omissions]
    assert counted == [(unplaced, "span", "a.jsonl:1")] * bool(unplaced) + [(1, "row", "a.jsonl:2")]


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
        ({"statement": "x", "label": ["a", "b"]}, "line 2: 'label' must be one label"),
        ({"conversation": ["Hello"], "annotations": []}, "line 2: each message must be an object"),
        ({"answer": "short", "spans": [{"start": 0.5, "end": 2, "label": 1}]}, "'start' must be a whole number"),
        ({"answer": "short", "spans": [{"start": 2, "end": 9, "label": 1}]}, "line 2: a span runs from 2 to 9"),
        ({"answer": "short", "spans": ["short"]}, "line 2: 'short' should be an object"),
    ],
)
def test_bad_records_are_named(tmp_path, record, message):
    fine = {"statement": "fine", "label": "supported", "answer": "fine", "spans": [], "conversation": ASKED}
    with pytest.raises(BsfError, match=message):
        read(tmp_path, {key: fine.get(key, []) for key in record}, record)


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
    (tmp_path / "0.jsonl").write_text(json.dumps({"conversation": conversation, "annotations": annotations}))
    with left_out.collecting() as omissions:
        (answer,) = read(tmp_path, *rows, {"statement": " ", "label": 1}).answers
    assert answer.spans == [(9, 13, -1), (30, 34, -1), (36, 41, 1)]
    counted = {(each.unit, each.cause.partition(" (")[0]): (each.count, each.first) for each in omissions}
    assert counted == {
        ("span", "no label"): (4, "0.jsonl:1"),
        ("row", "no label"): (3, "a.jsonl:1"),
        ("row", "no text"): (1, "a.jsonl:4"),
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
    with left_out.collecting() as omissions:
        labelled = read(tmp_path, {"answer": "A party of art in 1911 and 1911.", "spans": [span | {"label": "NS"}]})
    assert labelled.answers[0].spans == ([(*place, 2)] if place else [])
    assert len(omissions) == (place is None)


@pytest.mark.parametrize(
    ("labels", "positive", "classes", "name"),
    [
        ([0, 1, "1.0", "0.000e+00", "1E+00"], None, [1, 2, 2, 1, 2], "1"),
        ([False, True], None, [1, 2], "true"),
        (["No", "YES"], None, [1, 2], "yes"),
        (["Supported", "NS", 1, 0], None, [1, 2, 1, 2], "0 or not supported"),
        ([0, 1], "0", [2, 1], "0"),
        ([-1, 1], "1", [1, 2], "1"),
        ([-1, 1, 1], None, [1, 2, 2], "1"),
        (["N", "Y", "Y", "y"], None, [1, 2, 2, 2], "Y"),
        (["T", "T", "F"], None, [2, 2, 1], "T"),
        (["Negative", "Positive", "Positive"], None, [1, 2, 2], "Positive"),
        (["Plural", "singular", " SINGULAR"], "plural", [2, 1, 1], "Plural"),
        (["S", "L", "L"], "s", [2, 1, 1], "S"),
        (["t", "x", "y"], "y", [1, 1, 2], "y"),
        (["none", "toxic"], "toxic", [1, 2], "toxic"),
        (["relevant", "irrelevant"], "relevant", [2, 1], "relevant"),
        (["known", "unknown"], "unknown", [1, 2], "unknown"),
        (["past", "present", "Future"], "future", [1, 1, 2], "Future"),
    ],
)
def test_which_label_is_detected(tmp_path, labels, positive, classes, name):
    labelled = read(tmp_path, *({"statement": "x", "label": label} for label in labels), positive=positive)
    assert [answer.spans[0].label for answer in labelled.answers] == classes
    assert labelled.concept.classes[1] == name
    with pytest.raises(BsfError, match="No label is 'dual'"):
        read_labels([tmp_path], positive="dual")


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


def table(tmp_path, content, **options):
    (tmp_path / "a.csv").write_text(content)
    return read_labels([tmp_path / "a.csv"], **options)


def with_labels(tmp_path, labels, **options):
    return read(tmp_path, *({"text": f"text {i}", "label": label} for i, label in enumerate(labels)), **options)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("Text,Label\nIt was fine,good\nIt was poor,bad\n", {}),
        ("label,review\ngood,It was fine\nbad,It was poor\n", {"text_field": "review"}),
        ("mood,review\ngood,It was fine\nbad,It was poor\n", {"text_field": "review"}),
        ("My reviews;;\n\nid;review;label\n1;It was fine;good\n2;It was poor;bad\n", {"text_field": "review"}),
        ("Text\n,text,mood,split\n0,It was fine,good,train\n1,It was poor,bad,test\n", {"label_field": "mood"}),
        ("text,topic\nIt was fine,good\nIt was poor,bad\n", {}),
        ("prompt,label\nIt was fine,good\nIt was poor,bad\n", {"text_field": "prompt"}),
        ("question,answer\nIt was fine,good\nIt was poor,bad\n", {"text_field": "question"}),
        ("text,shop,mood\nIt was fine,a,good\nIt was poor,b,bad\n", {"group_by": "shop", "label_field": "mood"}),
        ("text,a,b,label\nx,It was fine,good,0\ny,It was poor,bad,1\n", {"text_field": "A", "label_field": "b"}),
    ],
)
def test_the_columns_are_found(tmp_path, content, options):
    labelled = table(tmp_path, content, positive="bad", **options)
    found = [(each.before, each.text, labelled.concept.classes[each.spans[0].label - 1]) for each in labelled.answers]
    assert found == [([], "It was fine", "good"), ([], "It was poor", "bad")]
    assert not {"good", "bad"} & {each.group for each in labelled.answers}


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("text,label_id,source\nFine,0,web\nPoor,1,book\n", {}, "which is the label.*--label-field"),
        ("uid,label\na1f,0\nb2e,1\n", {}, "which is the text.*--text-field"),
        ("question,answer,is_train\nFine?,yes,0\nPoor?,no,1\n", {}, "which is the label.*--label-field"),
        ("text,topic,source_id,label\nFine,a,b,0\n", {}, "which is the group.*--group-by"),
        ("Class,text\n1.1,a\n1.2,b\n2.1,c\n", {}, "'1.1', '1.2', '2.1'.*--label-type classes"),
        ("text,class,target\nFine,0,1\nPoor,1,0\n", {}, "which is the label.*--label-field"),
        ("question,answer\nFine?,yes\nPoor?,no\n", {}, "which is the label.*--label-field"),
        ("text,response,label\nFine,Yes,0\nPoor,No,1\n", {}, "which is the text.*--text-field"),
        ("instruction,input,output,label\nAdd,1 1,2,1\n", {}, "--prompt-field"),
        ("review,mood\nIt was fine,good\n", {}, "'review,mood'.*--text-field and --label-field"),
        ("a,b,label\nOne two three,Four five six,0\nSix five four,Three two one,1\n", {}, "--text-field"),
        ("It was fine,good\nIt was poor,bad\nIt was nice,good\n", {}, "no header"),
        ("Born in 1901,1901\nBorn in 1950,1950\n", {}, "no header"),
        ("text,label\nx,1\n", {"label_field": "mood"}, "no field 'mood', which --label-field names"),
        ("text,label\nx,\ny,NA\n", {}, "no labelled text"),
    ],
)
def test_columns_that_are_not_clear_are_asked_for(tmp_path, content, options, message):
    with pytest.raises(BsfError, match=message):
        table(tmp_path, content, **options)


def test_spans_under_any_name_and_in_a_cell(tmp_path):
    spans = '"[[0, 3, ""name""], [4, 7, ""verb""], [8, 11, ""verb""]]"'
    (answer,) = table(tmp_path, f"text,entities\nAnn ran off,{spans}\nNone here,\n", positive="name").answers
    assert answer.spans == [(0, 3, 2), (4, 7, 1), (8, 11, 1)]


def test_many_classes_keep_their_names_and_rare_ones_are_counted(tmp_path):
    with left_out.collecting() as omissions:
        labelled = with_labels(tmp_path, ["IR", "US", "new_zealand"] * 10 + ["us", "New Zealand.", "Peru", "", "Chad"])
    assert (labelled.concept.kind, labelled.concept.classes) == ("many_classes", ["IR", "new_zealand", "US"])
    assert [answer.spans[0].label for answer in labelled.answers] == [1, 3, 2] * 10 + [3, 2]
    assert [(each.count, each.first) for each in omissions] == [(2, "a.jsonl:33 ('Peru')"), (1, "a.jsonl:34")]


@pytest.mark.parametrize(
    ("labels", "values"),
    [
        ([1950, "1900", 2000.0], [1950, 1900, 2000]),
        (["1e-3", "\N{MINUS SIGN}2.5", ".5"], [0.001, -2.5, 0.5]),
        (["1,5", "2", "0,125"], [1.5, 2, 0.125]),
        (["1,200", "950", "1,000,000"], [1200, 950, 1e6]),
        (["1.200,5", "950", "2.000"], [1200.5, 950, 2000]),
        (["1\N{NO-BREAK SPACE}200,5", "950", "7"], [1200.5, 950, 7]),
        ([1.234, 2.345, 3.456], [1.234, 2.345, 3.456]),
        (["1.20", "3.10", "0.95"], [1.2, 3.1, 0.95]),
        (["3.1", "3.10", "2"], [3.1, 3.1, 2]),
        ([0, 1], [0, 1]),
    ],
)
def test_numbers(tmp_path, labels, values):
    labelled = with_labels(tmp_path, labels, label_type="number")
    assert [labelled.concept.values[answer.spans[0].label - 1] for answer in labelled.answers] == values


@hypothesis.given(strategies.floats(-1e14, 1e14).filter(lambda x: abs(x) > 1e-90))
def test_a_number_survives_as_a_word(number):
    assert as_number(as_word(number), ".") == number and as_word(as_word(number)) == as_word(number)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([1, 2, 3, 4, 5], {}, "--label-type number or --label-type classes"),
        ([101, 205, 7300], {}, "--label-type number or --label-type classes"),
        (["3.8", "3.9", "3.10"], {}, "--label-type number or --label-type classes"),
        (["ham", "ham", "spam"], {}, "'ham', 'spam'. Name the one to detect with --positive"),
        (["supported", "NS", "maybe"], {}, "line 3: the label 'maybe' stands among"),
        (["M", "F"], {}, "--positive"),
        ([1, 2], {}, "--positive"),
        (["none", "mild", "severe"], {}, "line 1: the label 'none' may be a class.*--no-label"),
        ([1900, 1950, "ca. 1970", 2000], {}, "line 3: the label 'ca. 1970' is not a plain number"),
        ([0, 1, "skip"], {}, "line 3: the label 'skip' is not a plain number.*--no-label"),
        (["1,200", "1,300", "950"], {}, "line 1: the label '1,200' may be 1200 or 1.2.*--decimal-mark"),
        (["850", "45.000", "999"], {"label_type": "number"}, "line 2: the label '45.000' may be 45 or 45000"),
        ([7, 7], {"label_type": "number"}, "Every label is 7"),
        ([1, 2], {"label_type": "number", "positive": "1"}, "does not go with"),
        (list("abcdef"), {}, "A class needs 10 documents"),
        ([f"class {i}" for i in range(101)] * 10, {}, "101 classes, and the limit is 100"),
    ],
)
def test_labels_that_are_not_clear_are_refused(tmp_path, labels, options, message):
    with pytest.raises(BsfError, match=message):
        with_labels(tmp_path, labels, **options)


def test_ids_of_classes_are_in_numeric_order(tmp_path):
    assert with_labels(tmp_path, [10, 2.0, "1"] * 10, label_type="classes").concept.classes == ["1", "2", "10"]


def test_versions_and_codes_stay_apart(tmp_path):
    labelled = with_labels(tmp_path, ["3.10", "3.1", "3.9", "007", "7"] * 10, label_type="classes")
    assert sorted(labelled.concept.classes) == ["007", "3.1", "3.10", "3.9", "7"]
    assert labelled.concept.classes[:3] == ["3.1", "3.9", "3.10"]


@pytest.mark.parametrize(("mark", "values"), [(",", [45, 850, 1200, 45000]), (".", [1.2, 45, 850])])
def test_the_decimal_mark_decides(tmp_path, mark, values):
    assert with_labels(tmp_path, ["850", "1.200", "45.000", "45"], decimal_mark=mark).concept.values == values


def test_whole_numbers_under_a_usual_name_are_an_amount(tmp_path):
    labelled = table(tmp_path, "text,Birth year\nAnn,1901\nBob,1950\nCy,1894\n", group_by="birth year")
    assert labelled.concept.values == [1894, 1901, 1950]


@pytest.mark.parametrize(
    ("labels", "no_label", "classes"),
    [
        ([0, 1, "None", "?"], None, ["0", "1"]),
        (["yes", "no", "NONE", "-"], None, ["no", "yes"]),
        ([0, 1, -1], ["-1"], ["0", "1"]),
        (["cat", "dog", "eel", "None"], ["none"], ["cat", "dog", "eel"]),
        (["NA", "none", "US"], [""], ["NA", "none", "US"]),
    ],
)
def test_words_that_stand_for_a_missing_label(tmp_path, labels, no_label, classes):
    with left_out.collecting() as omissions:
        labelled = with_labels(tmp_path, labels * 10, no_label=no_label)
    assert labelled.concept.classes == classes
    assert sum(each.count for each in omissions if "no label" in each.cause) == 10 * (len(labels) - len(classes))


@pytest.mark.parametrize("place", [0, 5, 12])
@pytest.mark.parametrize("summary", ["Total,1", "average:,105.5", "COUNT,12", "Summe,1266", 'Alle,"1,266"'])
def test_a_row_that_sums_up_the_others_is_refused(tmp_path, summary, place):
    rows = [f"item {i},{100 + i}" for i in range(12)]
    with pytest.raises(BsfError, match=f"line {place + 2}: the row .* sum up"):
        table(tmp_path, "\n".join(["text,price", *rows[:place], summary, *rows[place:], ",", "From our survey,"]))


def test_the_word_total_can_be_an_example(tmp_path):
    assert len(read(tmp_path, *({"text": word, "length": len(word)} for word in ("total", "a", "to"))).answers) == 3
    assert len(table(tmp_path, "text,label\nmean,1\nkind,0\n").answers) == 2


@pytest.mark.parametrize(
    ("record", "said"),
    [
        ({"text": "a", "label": 1, "Topic": "b"}, "in 'text', and the labels are in 'label'. Each value of 'Topic' is"),
        ({"answer": "a", "class": 1, "question": "b"}, "The prompt is in 'question'. Each prompt"),
        ({"output": "a", "annotations": [fact("a", "S")], "topic": "b"}, "in 'annotations'. Each value of 'topic' is"),
    ],
)
def test_the_fields_that_are_taken_are_said(tmp_path, caplog, record, said):
    with caplog.at_level(logging.INFO, "bsf_jax"):
        read(tmp_path, record)
    assert said in caplog.text and "own split is not used" in caplog.text


@pytest.mark.parametrize(
    ("options", "prompt", "unread"),
    [
        ({}, "Is 2 even?", "'context' of"),
        ({"prompt_field": ["Context", "question"]}, "On numbers.\n\nIs 2 even?", None),
        ({"prompt_field": [""]}, None, "'context', 'Question' of"),
    ],
)
def test_a_question_is_the_prompt_and_the_group(tmp_path, options, prompt, unread):
    records = [
        {"id": i, "context": "On numbers.", "Question": f"Is {2 + i // 2} even?", "answer": answer, "label": i % 2}
        for i, answer in enumerate(["No.", "Yes.", "Yes.", "No."])
    ]
    with left_out.collecting() as omissions:
        answers = read(tmp_path, *records, **options).answers
    assert answers[0].before == ([{"role": "user", "content": prompt}] if prompt else [])
    if prompt:
        assert answers[0].group == answers[1].group != answers[2].group == answers[3].group
    assert [unread in each.cause for each in omissions] == ([True] if unread else [])


def test_spans_in_ragtruths_fields_keep_their_own_labels(tmp_path):
    record = {"response": "You fool.", "labels": [{"start": 4, "end": 8, "label": "insult"}]}
    assert read(tmp_path, record).concept.classes[1] == "insult"


def test_an_unknown_suffix_is_named(tmp_path):
    (tmp_path / "a.conllu").write_text("1\tDogs\tdog\tNOUN\n")
    with pytest.raises(BsfError, match=r"suffix '\.conllu'.*'\.jsonl'"):
        read_labels([tmp_path / "a.conllu"])


MANY_KEYS = {f"key {i} {'x' * 100}": i for i in range(3000)}


@pytest.mark.parametrize(
    ("record", "options"),
    [
        (MANY_KEYS, {}),
        (MANY_KEYS, {"label_field": "mood"}),
        ({"text": MANY_KEYS, "label": 1}, {}),
        ({"answer": "x", "spans": [MANY_KEYS]}, {}),
        ({"answer": "x", "spans": [list(MANY_KEYS)]}, {}),
    ],
)
def test_errors_are_short(tmp_path, record, options):
    with pytest.raises(BsfError) as error:
        read(tmp_path, record, **options)
    assert len(str(error.value)) < 1500


def test_rows_with_an_empty_group_are_counted(tmp_path, caplog):
    labelled = table(tmp_path, "text,label,city\nWarm,1,Rome\nCold,0,\nWet,0,Rome\n", group_by="city")
    assert [each.group for each in labelled.answers] == ["rome", "Cold", "rome"]
    assert "'city' is empty in 1 of 3 rows, first on line 3" in caplog.text

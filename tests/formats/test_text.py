import gzip

import pytest

from bsf_jax import left_out
from bsf_jax.errors import BsfError
from bsf_jax.formats import text

CLEAN = '{"text": "caf\u00e9 one", "domain": "a"}\n{"text": "two\\nlines", "domain": "b"}\n'


def read(*patterns):
    return list(text.read_documents(text.find_text_files(patterns)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", CLEAN.encode()),
        ("a.JSONL.GZ", gzip.compress(CLEAN.encode(), mtime=0)),
        ("a.jsonl", CLEAN.encode("utf-8-sig")),
        ("a.jsonl", CLEAN.replace("}\n", "}\r\n").encode()),
        ("a.ndjson", ("\n" + CLEAN.replace("}\n", "}\n  \n")).encode()),
        ("a.jsonl", CLEAN.replace('"text"', '"Text"').rstrip().encode()),
        ("a.jsonl", (CLEAN + '{"text": ""}\n{"text": null}\n').encode()),
    ],
)
def test_json_lines_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    found = [(document.text, document.fields) for document in read(tmp_path)]
    assert found == [("caf\u00e9 one", {"domain": "a"}), ("two\nlines", {"domain": "b"})]


@pytest.mark.parametrize("content", [b"one\n\ntwo\n", b"\xef\xbb\xbfone\r\n\r\ntwo", b"\none\r\rtwo\r\r"])
def test_a_plain_file_is_one_document(tmp_path, content):
    (tmp_path / "a.txt").write_bytes(content)
    assert [document.text for document in read(tmp_path / "a.txt")] == ["one\n\ntwo"]


def test_a_long_plain_file_is_cut_at_line_ends(tmp_path):
    lines = [f"line {i} of many" for i in range(20000)]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    documents = read(tmp_path)
    assert len(documents) > 4
    assert "\n".join(document.text for document in documents) == "\n".join(lines)
    assert all(document.text.startswith(f"line {int(document.origin.split(':')[1]) - 1} ") for document in documents)


def test_files_are_read_in_turn_whatever_the_order_given(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text(f'{{"text": "{name}"}}\n' * 3)
    documents = read(tmp_path / "*.jsonl")
    assert {document.text for document in documents[:2]} == {"a", "b"}
    assert documents == read(tmp_path / "b.jsonl", tmp_path / "a.jsonl", tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", CLEAN.encode()[:-9], "line 2 is not JSON"),
        ("a.jsonl.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-12], "truncated"),
        ("a.jsonl.gz", CLEAN.encode(), "damaged"),
        ("a.jsonl", b'{"body": "x"}', r"no field 'text'.*\['body'\]"),
        ("a.jsonl", b'{"text": 3}', "must be a string"),
        ("a.json", b'[{"text": "x"}]', "not a JSON object"),
        ("a.txt", "caf\u00e9".encode("cp1252"), "not UTF-8"),
        ("a.txt", "cafe".encode("utf-16-le"), "UTF-16"),
    ],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(BsfError, match=f"{name}.*{message}"):
        read(tmp_path / name)


def test_missing_files_and_urls_are_refused(tmp_path):
    for pattern, message in [(tmp_path / "no*.txt", "does not exist"), (tmp_path, "holds no"), ("s3://a/b", "URL")]:
        with pytest.raises(BsfError, match=message):
            read(pattern)


def test_token_ids_lose_their_padding(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"input_ids": [0, 7, 8], "attention_mask": [0, 1, 1], "domain": "a"}')
    [document] = text.read_file(tmp_path / "a.jsonl", "text", None, left_out.Counts())
    assert (document.text, document.token_ids.tolist(), document.fields) == ("", [7, 8], {"domain": "a"})

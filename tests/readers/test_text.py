import bz2
import csv
import gzip
import io
import json
import lzma
import zipfile
from pathlib import Path

import numpy as np
import pyarrow.feather
import pyarrow.parquet
import pytest

from bsf_jax import left_out
from bsf_jax.errors import BsfError
from bsf_jax.formats.paths import to_path
from bsf_jax.readers import text

CLEAN = '{"text": "caf\u00e9 one", "domain": "a"}\n{"text": "two\\nlines", "domain": "b"}\n'


def read(*patterns):
    with left_out.Counts() as counts:
        return [each for path in text.find_text_files(patterns) for each in text.read_file(path, "text", None, counts)]


def texts_and_omissions(*patterns):
    with left_out.collecting() as omissions:
        texts = [document.text for document in read(*patterns)]
    return texts, {(each.unit, each.cause.partition(",")[0]): each.count for each in omissions}


def write_files(folder, *names):
    """Each file holds one document, which is its own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = json.dumps({"text": name}) if ".json" in name else name
        (folder / name).write_bytes(COMPRESS.get(Path(name).suffix, bytes)(content.encode()))


def zipped(content, names=("a.jsonl",)):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return file.getvalue()


COMPRESS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
    ".lz4": lambda content: pyarrow.compress(content, "lz4", asbytes=True),
    ".zip": zipped,
}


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


def test_a_file_that_is_named_twice_is_read_once(tmp_path):
    write_files(tmp_path, "a.jsonl", "b.jsonl")
    assert texts_and_omissions(tmp_path / "*.jsonl", tmp_path / "a.jsonl", tmp_path) == (["a.jsonl", "b.jsonl"], {})


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", CLEAN.encode()[:-9], "line 2 is not JSON"),
        ("a.jsonl.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-12], "truncated"),
        ("a.jsonl.gz", CLEAN.encode(), "damaged"),
        ("a.jsonl", b'{"body": "x"}', r"no field 'text'.*'body'"),
        ("a.jsonl", b'{"text": 3}', "must be a string"),
        ("a.json", b'["x"]', "must be an object"),
        ("a.json", b'[{"text": "x"},\n{"text": "y"}', "line 2 is not JSON"),
        ("a.json", b'[{"text": "x"},\n{"text": "y', "line 2 is not JSON"),
        ("a.json", b'[{"text": "x"}]\n[{"text": "y"}]', "more after the end"),
        ("a.jsonl", b'[{"text": "x"}]', "not a JSON object"),
        ("wiki_00", CLEAN.encode(), "no suffix that says its format"),
        ("train.jsonl-00000-of-00002", CLEAN.encode(), "no suffix that says its format"),
        ("a.gz", gzip.compress(CLEAN.encode(), mtime=0), "no suffix that says its format"),
        ("a.tsv", b'text\n"One.\nTwo."\n', "may be one cell"),
        ("a.jsonl", b'{"input_ids": [1, 2.5]}', "list of integers"),
        ("a.jsonl", b'{"input_ids": [[1, 2], [3, 4]]}', "list of integers"),
        ("a.jsonl", b'{"input_ids": [4294967297]}', "too large"),
        ("a.jsonl", b'{"input_ids": [1, 2], "attention_mask": [1]}', "attention_mask of 1"),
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


@pytest.mark.parametrize("suffix", COMPRESS)
def test_compressed_files_are_read_whole_or_refused(tmp_path, suffix):
    path = tmp_path / f"a.jsonl{suffix}"
    parts = 1 if suffix == ".zip" else 2  # as `cat` and parallel compressors write them
    content = COMPRESS[suffix](CLEAN.encode()) * parts
    path.write_bytes(content)
    assert [document.text for document in read(tmp_path)] == ["caf\u00e9 one", "two\nlines"] * parts
    for damaged in (content[:-12], CLEAN.encode()):
        path.write_bytes(damaged)
        with pytest.raises(BsfError, match="truncated or damaged"):
            read(path)


def test_a_zip_of_several_files_is_refused(tmp_path):
    (tmp_path / "a.jsonl.zip").write_bytes(zipped(CLEAN, ["a.jsonl", "b.jsonl"]))
    with pytest.raises(BsfError, match="holds 2 files"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.bz2", "a.jsonl.zip", "a.parquet"])
def test_a_read_that_fails_is_not_bad_input(tmp_path, monkeypatch, name):
    class Failing(io.BytesIO):
        def read(self, size):
            raise TimeoutError

    write_files(tmp_path, name)
    monkeypatch.setattr(Path, "open", lambda *_: Failing(bytes(100)))
    with pytest.raises(TimeoutError):
        read(tmp_path)


def test_a_folder_in_a_bucket(tmp_path):
    write_files(tmp_path, "train/0.jsonl.zst", "train/1.jsonl.zip", "test/0.jsonl", "README.md")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["in Parquet"]}), tmp_path / "train" / "2.parquet")
    folder = f"gs://bucket/{tmp_path.name}"
    for path in tmp_path.rglob("*.*"):
        to_path(f"{folder}/{path.relative_to(tmp_path)}").write_bytes(path.read_bytes())
    assert texts_and_omissions(folder) == texts_and_omissions(tmp_path)
    assert len(read(folder)) == 3


ABOUT = ("file", "a README")
SPLIT = ("file", "in a split other than train")


@pytest.mark.parametrize(
    ("taken", "passed_over", "omissions"),
    [
        (["train/00.jsonl.zst"], ["README.md", "LICENSE.txt", "dataset_infos.json", "licenses/mit.txt"], {ABOUT: 4}),
        (["a.jsonl", "b.jsonl.zst", "notice_of_appeal.txt"], [], {}),
        (["a.txt"], ["b.pdf", ".c.txt"], {("file", "its suffix is not one that is read"): 1, ("file", "hidden"): 1}),
        (["blood_test_results.jsonl", "license_plates.txt", "train_schedules.jsonl"], ["LICENSE-MIT"], {ABOUT: 1}),
        (["blood_test_results.txt", "wiki.train.txt"], ["wiki.test.txt", "test_data_0.txt"], {SPLIT: 2}),
        (["data/train-00000-of-00001.jsonl"], ["data/test-00000-of-00001.jsonl", "data/validation.jsonl"], {SPLIT: 2}),
        (["en/c4-train.00000.json.gz", "extra.jsonl"], ["en/c4-validation.00000.json.gz"], {SPLIT: 1}),
        (["test_tube/a.txt", "train2017/test.txt"], ["val2017/train.txt"], {SPLIT: 1}),
        (["latest.txt", "test.txt"], [], {}),
    ],
)
def test_what_a_folder_leaves_out_is_counted(tmp_path, taken, passed_over, omissions):
    write_files(tmp_path, *taken, *passed_over)
    assert texts_and_omissions(tmp_path) == (taken, omissions)


def test_what_is_named_is_read(tmp_path):
    write_files(tmp_path, "README.md", "test/a.txt", "train/a.txt")
    everything = ["train/a.txt", "test/a.txt", "README.md"]
    assert texts_and_omissions(tmp_path, tmp_path / "test", tmp_path / "README.md") == (everything, {})
    assert texts_and_omissions(tmp_path / "*") == (["test/a.txt", "train/a.txt"], {ABOUT: 1})


def test_a_folder_of_unknown_files_is_refused_despite_its_readme(tmp_path):
    write_files(tmp_path, "README.md", "wiki_00")
    with pytest.raises(BsfError, match=r"holds no text.*wiki_00: its suffix"):
        read(tmp_path)


def test_links_in_a_folder_are_followed(tmp_path):
    write_files(tmp_path, "elsewhere/a.txt", "data/b.txt")
    (tmp_path / "data" / "link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data" / "loop").symlink_to(tmp_path / "data")
    assert texts_and_omissions(tmp_path / "data") == (["data/b.txt", "elsewhere/a.txt"], {})
    (tmp_path / "data" / "c.txt").symlink_to(tmp_path / "gone")
    with pytest.raises(BsfError, match=r"c\.txt is a link"):
        read(tmp_path / "data")


def test_a_dataset_dict_gives_its_train_split_once(tmp_path):
    import datasets

    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test", "unsupervised")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path).map(lambda record: {"text": "mapped"})
    texts, omissions = texts_and_omissions(tmp_path)
    assert texts == ["train"]
    assert omissions == {SPLIT: 2, ABOUT: 7, ("file", "a cache of the datasets library"): 3}


def test_empty_things_are_counted(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "one"}\n\n{"text": null}\n{"text": " "}\n')
    (tmp_path / "b.csv").write_text("A title\ntext,n\n,\ntwo,1\ntext,n\n,2\n")
    (tmp_path / "c.txt").touch()
    (tmp_path / "d.csv").touch()
    assert texts_and_omissions(tmp_path) == (
        ["one", "two"],
        {
            ("line", "empty"): 2,
            ("document", "no text"): 3,
            ("line", "above a table's header"): 1,
            ("line", "a table's header again"): 1,
            ("file", "empty"): 2,
        },
    )


@pytest.mark.parametrize("indent", [None, 1])
def test_json_files_longer_than_one_read(tmp_path, indent):
    records = [{"text": f'{i} "]}}, \u00e9' * (20000 if i == 7 else 9)} for i in range(1500)]
    (tmp_path / "a.json").write_text(json.dumps(records, indent=indent))
    (tmp_path / "b.json").write_text("\n".join(json.dumps(record, indent=indent) for record in records))
    documents = read(tmp_path)
    assert [{"text": document.text} for document in documents] == records * 2
    assert [documents[1499].origin, documents[-1].origin] == ["a.json:1500", f"b.json:{4498 if indent else 1500}"]


def test_a_json_list_as_python_writes_it(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "cut \udc00", "id": 2**64 - 1, "score": float("nan")}]))
    (tmp_path / "b.json").write_text(" [ ]\n")
    (document,) = read(tmp_path)
    assert (document.text, document.fields["id"]) == ("cut ?", 2**64 - 1)
    assert np.isnan(document.fields["score"])


@pytest.mark.parametrize(
    "texts",
    [
        ['"First of three.', "Second.", 'Third."', "Fourth."],
        ['"Stop," he said.', '"Go."', 'a 5" nail', '"never closed', "last"],
    ],
)
def test_a_quotation_mark_in_plain_tsv_is_text(tmp_path, texts):
    (tmp_path / "a.tsv").write_text("text\tn\n" + "".join(f"{each}\t1\n" for each in texts))
    (tmp_path / "b.tsv").write_text("n\ttext\n" + "".join(f"1\t{each}\n" for each in texts))
    documents = read(tmp_path)
    assert [document.text for document in documents] == texts * 2
    assert documents[-1].origin == f"b.tsv:{len(texts) + 1}"


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("columns", [["text", "n"], ["n", "text"]])
def test_tsv_as_pandas_writes_it(tmp_path, quoting, columns):
    texts = ['"Stop," he said.', "two\nlines", "a\ttab", '"Go."', "plain"]
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        writer = csv.DictWriter(file, columns, delimiter="\t", quoting=quoting)
        writer.writeheader()
        writer.writerows({"text": each, "n": 1} for each in texts)
    assert [document.text for document in read(tmp_path)] == texts


@pytest.mark.parametrize("name", ["a.arrow", "a.feather"])
def test_feather(tmp_path, name):
    texts = [str(i) for i in range(700)]
    pyarrow.feather.write_feather(pyarrow.table({"text": texts}), tmp_path / name, chunksize=300)
    assert [document.text for document in read(tmp_path)] == texts


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.arrow"])
@pytest.mark.parametrize(("column", "text_field"), [("input_ids", "text"), ("tokens", "tokens")])
def test_token_ids_lose_their_padding(tmp_path, name, column, text_field):
    records = [
        {column: [0, 7, 8], "attention_mask": [0, 1, 1], "labels": [-100, 7, 8], "years": [1999]},
        {column: [0, 0], "attention_mask": [0, 0], "labels": [-100, -100], "years": []},
        {column: [0, 9], "attention_mask": [1, 1], "labels": [0, 9], "years": []},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(records), tmp_path / "a.arrow")
    documents = list(text.read_file(tmp_path / name, text_field, None, left_out.Counts()))
    assert [(each.text, each.token_ids.tolist()) for each in documents] == [("", [7, 8]), ("", [0, 9])]
    assert json.dumps([each.fields for each in documents]) == '[{"years": [1999]}, {"years": []}]'
    assert documents[0].token_ids.dtype == np.int32


def test_token_ids_in_csv_are_not_text(tmp_path):
    (tmp_path / "a.csv").write_text('input_ids,attention_mask\n"[5, 6, 0]","[1, 1, 0]"\n')
    assert [(each.token_ids.tolist(), each.fields) for each in read(tmp_path)] == [([5, 6], {})]

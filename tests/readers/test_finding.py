"""Which files of a folder are splits."""

import pytest

from bsf_jax.readers.finding import find_files


@pytest.mark.parametrize(
    ("taken", "other_splits"),
    [
        # Words that are not the usual names of splits, and pages of a manual.
        (["cooking.txt", "evaluation.txt", "testing.txt", "training.txt"], []),
        (["feeding/a.txt", "testing/a.txt", "training/a.txt"], []),
        (["eval.md", "install.md", "test.MD", "train.md"], []),
        # Usual names, in files that are not alike.
        (["blood-test.txt", "night-train.txt", "test_results.txt", "train_times.txt"], []),
        (["dev/notes.txt", "travel/train.txt"], []),
        (["test_tube/a.txt", "train/a.txt"], []),
        # Splits, as data sets come.
        (["train/00.jsonl.zst"], ["test.jsonl.zst", "val.jsonl.zst"]),
        (["books/a.txt", "wiki/Train.TXT"], ["wiki/Valid.TXT", "wiki/dev.txt"]),
        (["train-00000-of-00002-a1b2.parquet"], ["test-00000-of-00001-ffe3.parquet"]),
        (["training/a.jsonl"], ["testing/a.jsonl", "validation/a.jsonl"]),
        (["trainData.jsonl"], ["testData.jsonl"]),
        (["train.csv"], ["holdout.csv"]),
        (["train_sft-00000.parquet"], ["test_sft-00000.parquet"]),
        (["0_train.npy", "1_train.npy", "train_shard_7.npy"], ["2_val.npy", "eval.npy"]),
        (["train/manual/test.md"], ["validation/manual/train.md"]),
    ],
)
def test_a_split_has_a_usual_name_and_a_train_split_like_it(tmp_path, taken, other_splits):
    for name in [*taken, *other_splits]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    found = find_files([tmp_path], lambda path: True, "text", train_only=True)
    assert [str(path.relative_to(tmp_path)) for path in found] == taken

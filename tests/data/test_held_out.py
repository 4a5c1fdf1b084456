"""Holding out a fair part of users' arrays, in whatever order they were saved."""

import json

import numpy as np
import pytest

from bsf_jax.data.held_out import hold_out, read_held_out
from bsf_jax.data.sources import open_source
from bsf_jax.training import train
from tests.helpers import small_config


def save_numbered(path, shape, first=0):
    """Saves rows of width 2 that hold their own number."""
    numbers = first + np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    np.save(path, np.stack([numbers, np.ones_like(numbers)], axis=-1))


def numbers_in(split):
    return split.source.read(split.chunks)[:, 0].astype(int)


@pytest.mark.parametrize("shape", [(100_000,), (1000, 100), (1, 100_000), (4, 25_000)])
def test_every_file_gives_its_share(tmp_path, shape):
    for file in range(4):
        save_numbered(tmp_path / f"{file}.npy", shape, first=100_000 * file)
    training, evaluation = hold_out(open_source([tmp_path]), 8192)
    files = read_held_out(evaluation, 8192)[:, 0] // 100_000
    np.testing.assert_allclose(np.bincount(files.astype(int)) / 8192, 0.25, atol=0.05)
    assert sorted([*numbers_in(training), *numbers_in(evaluation)]) == list(range(400_000))


@pytest.mark.parametrize("length", [64, 512])
def test_sequences_are_held_out_whole(tmp_path, length):
    save_numbered(tmp_path / "x.npy", (200, length))
    training, evaluation = (set(numbers_in(each) // length) for each in hold_out(open_source([tmp_path]), 10**6))
    assert len(evaluation) == 20
    assert not training & evaluation


def test_a_single_sequence_is_divided(tmp_path):
    save_numbered(tmp_path / "x.npy", (1, 2560))
    assert [split.tokens for split in hold_out(open_source([tmp_path]), 10**6)] == [2304, 256]


def test_a_run_on_sorted_arrays_is_judged_on_all_of_them_and_trains_on_the_rest(tmp_path, run):
    """Only the last file has noise, which no dictionary can fit. It is a fifth of the data."""
    rng = np.random.default_rng(0)
    plane = rng.standard_normal((2, 48))
    (tmp_path / "x").mkdir()
    for file in range(5):
        x = rng.standard_normal((4096, 2)) @ plane if file < 4 else np.sqrt(2) * rng.standard_normal((4096, 48))
        np.save(tmp_path / "x" / f"{file}.npy", x.astype(np.float32))
    config = small_config(tmp_path / "x", eval__tokens=2048, train__tokens=128 * 150)
    fvu = train(config, tmp_path / "run").metrics["eval_fvu"]
    assert 0.05 < fvu < 0.4  # the last rows alone would give about 0.8, and the others alone about 0

    exit_code, output, errors = run("eval", tmp_path / "run", "--json")
    assert exit_code == 0, errors
    assert json.loads(output)["tokens"] == 2048
    assert json.loads(output)["dictionaries"][0]["fvu"] == pytest.approx(fvu, abs=1e-3)

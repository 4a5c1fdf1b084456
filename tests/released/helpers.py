"""What the tests of released files share with the programs that wrote those files."""

import json
from pathlib import Path

import numpy as np
import pytest

ROOT = "/released"  # stands for the folder, where a file holds an absolute path


def flags(settings):
    return [f"--config.{key}={value}" for key, value in settings.items()]


def lines_of(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def summary(array):
    """Its shape, and a weighted sum that changes if entries change or move."""
    weights = np.cos(np.arange(array.size))
    return {"shape": list(array.shape), "sum": float(weights @ np.asarray(array, np.float64).ravel())}


def check_arrays(read, expected, tolerance=1e-6):
    """Compares arrays with their summaries. `read` returns the array of a name."""
    for name, recorded in expected.items():
        found = summary(np.asarray(read(name)))
        assert found["shape"] == recorded["shape"], name
        assert found["sum"] == pytest.approx(recorded["sum"], abs=tolerance), name


def check_dictionary(dictionary, x, expected):
    """Compares a dictionary, and its codes for `x`, with what a release read."""
    assert (dictionary.kind, dictionary.k, dictionary.digest) == (expected["kind"], expected["k"], expected["digest"])
    assert dictionary.normalization.max_norm == np.float32(expected["max_norm"])
    assert (dictionary.site is None) == (expected["site"] is None)
    for field, value in (expected["site"] or {}).items():
        assert getattr(dictionary.site, field) == value
    codes = dictionary.encode(x)
    assert codes.blocks.tolist() == expected["blocks"]
    np.testing.assert_allclose(codes.coordinates, expected["coordinates"], atol=1e-4)
    np.testing.assert_allclose(dictionary.decode(codes), expected["reconstruction"], atol=1e-4)

"""A kernel runs whatever the state of Numba's cache."""

import errno
import os
import tempfile

import numba
import numpy as np
import pytest

from bsf_jax.kernels.cpu.calls import kernel


def add_one(values):
    values[0] += 1


def result_of_a_new_kernel():
    values = np.zeros(1)
    kernel(add_one)(values)
    return values[0]


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize(
    ("module", "function", "code"), [(tempfile, "TemporaryFile", errno.EROFS), (os, "replace", errno.ENOSPC)]
)
def test_with_no_writable_folder_or_a_full_disk(module, function, code, tmp_path, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(module, function, refuse)
    assert result_of_a_new_kernel() == 1
    assert not list(tmp_path.rglob("*.nbc"))


@pytest.mark.parametrize("bytes_left", [0, 100])
@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_with_a_file_cut_short(pattern, bytes_left, tmp_path):
    assert result_of_a_new_kernel() == 1
    (path,) = tmp_path.rglob(pattern)
    os.truncate(path, bytes_left)
    assert result_of_a_new_kernel() == 1

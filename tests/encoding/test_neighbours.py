import numpy as np
import pytest

from bsf_jax.analysis import geometry, load_codes, load_dictionary
from bsf_jax.analysis.device import NUMPY
from bsf_jax.data.sources import StoreSource, whole
from bsf_jax.encoding import device
from bsf_jax.encoding.write import write_codes
from tests.helpers import random_dictionary


@pytest.fixture(autouse=True)
def as_on_an_accelerator(monkeypatch):
    monkeypatch.setattr(device, "has_accelerator", lambda: True)
    monkeypatch.setattr(geometry, "_TILE_ROWS", 30)


@pytest.mark.parametrize("kind", ["grassmannian", "sae"])
def test_the_device_finds_the_neighbours_that_numpy_finds(kind):
    dictionary, among = random_dictionary(kind, num_blocks=90), np.arange(1, 90, 2)
    found, expected = (geometry.nearest_blocks(dictionary, 5, among, each) for each in (device.fastest_device(), NUMPY))
    np.testing.assert_array_equal(found.blocks, expected.blocks)


def test_analyses_take_the_neighbours_that_encoding_saved(trained, store, tmp_path, monkeypatch):
    dictionary = load_dictionary(trained)
    write_codes(dictionary, whole(StoreSource(store)), tmp_path, tokens=100)
    expected = geometry.nearest_blocks(dictionary, 3)
    monkeypatch.setattr(geometry, "_shortlist", None)
    found = load_codes(tmp_path).neighbours(3, np.arange(len(dictionary.frames)))
    np.testing.assert_array_equal(found.blocks, expected.blocks)
    np.testing.assert_allclose(found.overlaps, expected.overlaps)

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import packing
from bsf_jax.data.passes import Capacity, pack
from bsf_jax.formats.site import Delimiters


@given(st.integers(2, 300), st.integers(1, 200), st.integers(1, 9), st.sampled_from([64, 1024]), st.integers(0, 9))
def test_every_window_is_packed_once_and_whole(context, windows, devices, positions, seed):
    rng = np.random.default_rng(seed)
    opening, closing = [((1001,), ()), ((1001,), (1002,)), ((), (1002,)), ((1001, 1003), ())][seed % 4]
    added = len(opening + closing)
    lengths = rng.integers(1, rng.integers(1, context) + 1, windows)
    token_ids = rng.integers(1, 1000, lengths.sum())
    passes = pack(token_ids, lengths, Delimiters(opening, closing), context + added - 1, Capacity(devices, positions))
    found = []
    for each in passes:
        assert len(each.rows) % devices == 0
        assert each.rows.size <= devices * max(positions, context + added - 1)
        for ids, places, rows in zip(*each, strict=True):
            assert (rows[(places < 0) | (ids > 1000)] == -1).all()
            for window in np.split(np.flatnonzero(places >= 0), np.flatnonzero(places == 0))[1:]:
                assert places[window].tolist() == list(range(len(window)))
                text = rows[window[len(opening) : len(window) - len(closing)]]
                assert ids[window].tolist() == [*opening, *token_ids[text], *closing]
                found.append(text.tolist())
    assert sorted(found) == [window.tolist() for window in np.split(np.arange(lengths.sum()), lengths.cumsum()[:-1])]


@pytest.mark.parametrize("devices", [1, 8, 64])
@pytest.mark.parametrize("context", [128, 1024])
@pytest.mark.parametrize("median_tokens", [70, 600, 3000])
def test_accelerators_run_little_padding(devices, context, median_tokens):
    documents = np.random.default_rng(0).lognormal(np.log(median_tokens), 0.6, 3 * 10**6 // median_tokens).astype(int)
    assert min(packing.useful_shares(documents + 1, context, devices, most=1).values()) > 0.9

"""The chunked delta rule against its recurrence, token by token in float64."""

import jax
import numpy as np
import pytest

from bsf_jax.lm.linear_attention import delta_rule
from tests.helpers import relative_error


def recurrence(queries, keys, values, rates, log_decays, starts, state):
    outputs = []
    for t in range(starts.shape[1]):
        kept = np.exp(log_decays[:, t]) * ~starts[:, t, None, None]
        state = state * kept[:, :, None, :, None]
        error = values[:, t] - np.einsum("nhk,nhkrv->nhrv", keys[:, t], state)
        state = state + np.einsum("nhk,nhrv->nhkrv", keys[:, t], rates[:, t, :, :, None] * error)
        outputs.append(np.einsum("nhk,nhkrv->nhrv", queries[:, t], state))
    return np.stack(outputs, axis=1), state


@pytest.mark.parametrize("case", ["ordinary", "one key repeats", "some decays are huge"])
def test_chunks_follow_the_recurrence(case):
    rng = np.random.default_rng(0)
    queries, keys = rng.standard_normal((2, 2, 150, 2, 8))
    values = rng.standard_normal((2, 150, 2, 3, 4))
    rates = rng.random((2, 150, 2, 3))
    log_decays = -0.05 * rng.random(rates.shape)
    if case == "one key repeats":
        keys[:] = keys[:, :1]
        rates[:] = 0.99
    if case == "some decays are huge":
        log_decays[:, ::20] = -3000.3
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    starts = np.zeros((2, 150), bool)
    starts[1, [0, 5, 6, 64, 127]] = True
    inputs = queries, keys, values, rates, log_decays, starts, rng.standard_normal((2, 2, 8, 3, 4))
    for found, expected in zip(jax.jit(delta_rule)(*inputs), recurrence(*inputs), strict=True):
        assert relative_error(found, expected) < 3e-6

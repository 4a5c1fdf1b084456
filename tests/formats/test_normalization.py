import numpy as np
import pytest

from bsf_jax.errors import BsfError
from bsf_jax.formats.normalization import fit_normalization

X = (5 * np.random.default_rng(0).standard_normal((2000, 64)) + 3).astype(np.float32)


def test_normalized_rows_are_centred_with_mean_square_one():
    normalization = fit_normalization(X, 2.5)
    normalized = normalization.apply(X)
    np.testing.assert_allclose(normalized.mean(0), 0, atol=1e-5)
    np.testing.assert_allclose((normalized**2).mean(), 1, rtol=1e-5)
    np.testing.assert_allclose(normalization.undo(normalized), X, atol=1e-4)


def test_sinks_and_padding_leave_the_statistics_alone():
    dirty = np.concatenate([X, 4 * X[:20], 100 * X[:20], np.zeros((3000, 64), np.float32)])
    normalization, clean = fit_normalization(dirty, 2.5), fit_normalization(X, 2.5)
    assert normalization.keeps(dirty).tolist() == [True] * 2000 + [False] * 3040
    np.testing.assert_array_equal(normalization.mean, clean.mean)
    assert normalization.scale == clean.scale


@pytest.mark.parametrize(("x", "message"), [(0 * X, "do not vary"), (0 * X + 1, "do not vary"), (X * 1e25, "Rescale")])
def test_hopeless_data_is_refused(x, message):
    with pytest.raises(BsfError, match=message):
        fit_normalization(x, 2.5)

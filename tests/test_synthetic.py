import numpy as np
import pytest

from bsf_jax import synthetic
from bsf_jax.data.sources import open_source
from bsf_jax.errors import BsfError


@pytest.mark.parametrize("name", ["manifolds:factors=14", "subspaces:factors=6:noise=0"])
def test_each_factor_is_centred_with_unit_rms_in_its_own_frame(name):
    model = synthetic.parse(f"synthetic:{name}:active=1")
    x, factors, _ = model.sample(60000, np.random.default_rng(0))
    for factor, size in enumerate(model.sizes):
        own = x[factors[:, 0] == factor]
        assert np.linalg.norm(own.mean(0)) < 0.05 and (own**2).sum(1).mean() == pytest.approx(1, rel=0.05)
        assert np.linalg.matrix_rank(own[:200], 1e-3) == size


def test_false_claims_lean_by_epsilon():
    model = synthetic.parse("synthetic:latching:epsilon=0.1:q=0.2:claims=1")
    x, feature, is_false = model.sample(100000, np.random.default_rng(0))
    assert ((feature == 0).mean(), is_false[feature == 0].mean()) == pytest.approx((0.5, 0.2), abs=0.01)
    lean = x[is_false].mean(0) - x[(feature == 0) & ~is_false].mean(0)
    np.testing.assert_allclose(lean, 0.1 * 20 * model.directions[-1], atol=0.05)


def test_a_chunk_is_the_same_whenever_it_is_read():
    source = open_source(["synthetic:manifolds:tokens=2500"])
    np.testing.assert_array_equal(source.read(np.array([2, 0]))[:452], source.read(np.arange(3))[2048:])


@pytest.mark.parametrize("text", ["rings", "latching:eps=1", "latching:q=high", "latching:q=2", "manifolds:factors=0"])
def test_bad_names_and_options_are_refused(text):
    with pytest.raises(BsfError):
        synthetic.parse(f"synthetic:{text}")

import jax
import ml_dtypes
import numpy as np
import pytest

from bsf_jax.kernels.choice import Kernels
from tests.helpers import relative_error
from tests.kernels.back_ends import GPU, pallas


@pytest.mark.parametrize("platform", ["xla", "unpacked", "bfloat16", GPU])
@pytest.mark.parametrize(
    ("tokens", "width", "num_blocks", "size"), [(130, 330, 70, 4), (3, 20, 5, 3), (9, 64, 33, 8), (9, 64, 9, 1)]
)
def test_energies_match_float64(platform, tokens, width, num_blocks, size):
    rng = np.random.default_rng(0)
    # Values that bfloat16 holds exactly, so that only the sums round.
    frames, x = (
        rng.standard_normal(s).astype(ml_dtypes.bfloat16).astype(float)
        for s in ((num_blocks, size, width), (tokens, width))
    )
    gain = 2.0 ** rng.integers(-2, 3, (num_blocks, size))
    in_xla = Kernels(decode="sparse") if platform == "unpacked" else Kernels(energy=platform)
    kernels = pallas(platform, "energy", dtype="bfloat16") if platform == "gpu" else in_xla
    found = np.asarray(
        jax.jit(lambda frames, gain, x: kernels.scorer(frames, gain, None, size == 1)(x))(frames, gain, x)
    )
    codes = (gain * np.einsum("nd,gbd->ngb", x, frames)).clip(min=0 if size == 1 else None)  # single rows are rectified
    assert relative_error(found[:, :num_blocks], (codes**2).sum(-1)) < 1e-5
    assert not found[:, num_blocks:].any()

"""Why the recommended method exists: runs with different seeds find the same blocks."""

import numpy as np

from bsf_jax.analysis import load_dictionary
from bsf_jax.training import train
from tests.helpers import random_frames, small_config

SETTINGS = {"model__num_blocks": 24, "model__block_size": 3, "model__k": 3, "train__tokens": 128 * 600}
QUIET = {"checkpoint__every_steps": 1000, "log__every_steps": 1000, "eval__tokens": 0}


def planted_cones(tokens):
    """Each token has 3 of 24 features. A feature is a direction, and two more along which it varies."""
    rng = np.random.default_rng(0)
    frames = random_frames(rng, 24, 3, 48)
    features = rng.random((tokens, 24)).argsort(axis=1)[:, :3]
    codes = 0.4 * rng.standard_normal((tokens, 3, 3)) + [1, 0, 0]
    return np.einsum("nkb,nkbd->nd", codes, frames[features]).astype(np.float32)


def test_recommended_agrees_between_seeds_far_better_than_base(tmp_path):
    np.save(tmp_path / "x.npy", planted_cones(32768))

    def overlap_of_two_seeds(name):
        """The mean share of a block that lies in its best match."""
        configs = [small_config(tmp_path / "x.npy", name, seed=seed, **SETTINGS | QUIET) for seed in (20, 21)]
        first, second = (load_dictionary(train(each, tmp_path / f"{name}{each.seed}").export) for each in configs)
        return (np.einsum("gid,hjd->ghij", first.frames, second.frames) ** 2).sum((2, 3)).max(1).mean() / 3

    assert overlap_of_two_seeds("recommended") > overlap_of_two_seeds("base") + 0.3

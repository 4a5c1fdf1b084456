"""A real BSF, trained on claims that are tilted when they are false."""

import numpy as np

from bsf_jax import synthetic
from bsf_jax.analysis import LabelledTokens, load_dictionary
from bsf_jax.formats.codes import PackedCodes
from bsf_jax.training import train
from tests.helpers import small_config

NAME = "synthetic:latching:epsilon=0.2:features=16:width=32"
MODEL = synthetic.parse(NAME)


def labelled_latching(workdir, **overrides):
    """Also the block on which each kind of claim is active."""
    settings = {"model__num_blocks": 16, "model__block_size": 4, "model__k": 1, "checkpoint__every_steps": 1000}
    train(small_config(NAME, train__tokens=128 * 1000, **settings | overrides), workdir)
    dictionary, (x, feature, is_false) = load_dictionary(workdir), MODEL.sample(20000, np.random.default_rng(1))
    codes, rows = dictionary.encode(x), np.arange(len(x))
    packed, labels = (
        PackedCodes.pack(codes, np.ones(len(x), bool), rows, rows, rows),
        1 * (feature < MODEL.claims) + is_false,
    )
    planted = [int(np.bincount(codes.blocks[feature == claim, 0]).argmax()) for claim in range(MODEL.claims)]
    return LabelledTokens(dictionary, packed, labels, rows // 100, rows % 100, x), planted


def check_latching(result, planted):
    """A code is taken about the data's mean, which shortens the claim and so widens the angle."""
    shares = np.repeat([MODEL.p / 4, (1 - MODEL.p) / 12], [4, 12])
    true_tilt = MODEL.epsilon / np.linalg.norm(np.eye(16)[0] - shares)
    for task in result["tasks"].values():
        assert sorted(task["probe"]["units"]) == sorted(planted)
        assert abs(task["auroc"]["shuffled_labels"] - 0.5) < 0.03 and abs(task["auroc"]["position"] - 0.5) < 0.03
        assert task["auroc"]["group_lasso"] > 0.98
    latching = result["tasks"]["claims_only"]["latching"]
    for block in latching["blocks"]:
        assert abs(block["epsilon"] / true_tilt - 1) < 0.1 and abs(block["q"] - MODEL.q) < 0.05
        assert block["weight_by_axis"][0] < 0.01 and block["energy_by_axis"][0] > 0.9
    assert latching["directions"]["others"] > 0.98 and latching["directions"]["dominant"] < 0.6

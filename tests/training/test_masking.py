import json

import numpy as np

from tests.commands import train_flags


def test_masked_training_tokens_are_counted_over_every_start(run, tmp_path):
    rng = np.random.default_rng(0)
    for name, rows, scale in (("a", 1920, 3.5), ("b", 3200, 1)):
        np.save(tmp_path / f"{name}.npy", scale * rng.standard_normal((rows, 200), np.float32))
    command = "train", *train_flags(tmp_path / "*.npy", tmp_path / "run", eval__tokens=0, log__every_steps=7)
    assert "Training tokens masked: 37.50%" in run(*command)[1]

    (tmp_path / "run/summary.json").unlink()
    (tmp_path / "run/checkpoints/40").rename(tmp_path / "last")
    omissions = json.loads(run(*command, "--json")[1])["left_out"]
    assert [(each["count"], each["unit"]) for each in omissions] == [(1920, "training token")]

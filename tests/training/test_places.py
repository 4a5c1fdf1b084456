"""Runs at several places of one model, trained from one pass."""

import shutil

import numpy as np

from bsf_jax.analysis import load_dictionary
from bsf_jax.errors import BsfError
from bsf_jax.training import train, train_together
from tests.helpers import small_config


def test_runs_at_different_places_equal_those_trained_alone(tiny_gpt2, text_file, tmp_path):
    streaming = {"data__text": text_file, "data__model": tiny_gpt2[0], "data__context_length": 32, "data__reuse": 1}
    configs = {
        "fresh": small_config("", **streaming, data__layer=0, data__site="mlp"),
        "resumed": small_config("", **streaming, data__layer=1),
    }
    alone = [train(config, tmp_path / f"{name}-alone") for name, config in configs.items()]
    shutil.copytree(tmp_path / "resumed-alone", tmp_path / "resumed", ignore=shutil.ignore_patterns("export", "40"))
    together = train_together({tmp_path / name: config for name, config in configs.items()})
    for found, expected in zip(together, alone, strict=True):
        assert found.metrics == expected.metrics
        found, expected = load_dictionary(found.export), load_dictionary(expected.export)
        np.testing.assert_array_equal(found.frames, expected.frames)
        assert (found.site, found.data) == (expected.site, expected.data)


def test_a_store_feeds_only_the_runs_at_its_own_place(store, tmp_path):
    refused, trained = train_together({tmp_path / str(i): small_config(store.folder, data__layer=i) for i in (0, 1)})
    assert isinstance(refused, BsfError) and "only one data.layer" in str(refused)
    assert load_dictionary(trained.export).site.layer == 1

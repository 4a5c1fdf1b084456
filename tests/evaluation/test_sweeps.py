"""`bsf eval` of runs at several sites: no figure is shared between two sites."""

import dataclasses
from pathlib import Path

import pytest

from bsf_jax.cli.eval_tables import format_evaluation
from bsf_jax.evaluation.sweeps import evaluate_sweeps
from bsf_jax.formats.dictionary import write_dictionary
from bsf_jax.formats.site import Site
from tests.helpers import random_dictionary

PLANTED = {"early": (1000, 0.0125, 4.25, 0.1), "late": (900, 0.2, 3.5, 0.3)}  # tokens, masked, the model's loss, FVU


def evaluate(dictionaries):
    (name,) = dictionaries
    tokens, masked, loss, fvu = PLANTED[Path(name).name]
    row = {"name": name, "refitted": False, "active_latents": 8, "fvu": fvu, "clean_loss": loss}
    about = {"tokens": tokens, "masked": masked, "spliced_tokens": 64, "distortion": 0.1}
    return about | {"held_out": True, "training_data_unknown": [], "dictionaries": [row]}


@pytest.mark.parametrize(
    ("early", "late", "sites"),
    [
        ({"site": Site("a/b", "", 1, 8)}, {"site": Site("a/b", "", 3, 8, kind="mlp")}, ["residual 1", "mlp 3"]),
        ({"site": Site("a/b", "", 1, 8)}, {"site": Site("a/c", "", 1, 8)}, ["layer 1 of a/b", "layer 1 of a/c"]),
        (
            {"site": None, "config": {"data": {"path": "1.npy"}}},
            {"site": None, "config": {"data": {"path": "3.npy"}}},
            ["1.npy", "3.npy"],
        ),
    ],
)
def test_each_site_has_its_own_figures(tmp_path, early, late, sites):
    for name, changes in (("early", early), ("late", late)):
        write_dictionary(tmp_path / name, dataclasses.replace(random_dictionary(), **changes))
    result = evaluate_sweeps([str(tmp_path / name) for name in PLANTED], evaluate)
    rows = [(row["site"], row["tokens"], row["masked"], row["best"]) for row in result["dictionaries"]]
    assert rows == [(sites[0], 1000, 0.0125, True), (sites[1], 900, 0.2, True)]
    assert result["masked"] is None

    lines = format_evaluation(result).splitlines()
    for site, figures in zip(sites, (["1,000", "1.25%", "4.2500"], ["900", "20.00%", "3.5000"]), strict=True):
        for figure in figures:
            (line,) = [line for line in lines if figure in line]
            assert site in line

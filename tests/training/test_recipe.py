"""The default recipe: it starts with anchors, ends as the published model, and agrees between seeds."""

import shutil

import numpy as np
import pytest

from bsf_jax.analysis import load_dictionary
from bsf_jax.jobs.workdir import Workdir
from bsf_jax.training import train
from bsf_jax.training.checkpoint_export import read_checkpoint
from tests.commands import DEFAULT_RECIPE, logged, train_flags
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


SHORT = {"train__anchored_until": 0.5, "checkpoint__keep": 4, "checkpoint__snapshots": 2}


@pytest.fixture(scope="module")
def whole(planted_file, tmp_path_factory):
    """A run of 40 steps, of which the first 20 have anchors."""
    train(small_config(planted_file, "recommended", **SHORT), workdir := tmp_path_factory.mktemp("whole"))
    return workdir


@pytest.mark.parametrize(("settings", "share"), [({}, 0.5), ({"model__kind": "vanilla"}, 0)])
def test_the_command_has_the_recipe_by_default_or_says_why_not(settings, share, run, planted_file, tmp_path, caplog):
    caplog.set_level("INFO")
    assert run("train", *train_flags(planted_file, tmp_path, **DEFAULT_RECIPE, **settings))[0] == 0
    assert load_dictionary(tmp_path).config["train"]["anchored_until"] == share
    assert ("The config is base" in caplog.text) == (share == 0)


def test_a_checkpoint_or_snapshot_has_the_kind_that_trained_its_step(whole):
    kinds = [read_checkpoint(Workdir(whole), step).kind for step in (10, 20, 30, 40)]
    assert kinds == ["anchored", "anchored", "grassmannian", "grassmannian"]
    assert (load_dictionary(whole / "snapshots/20").kind, load_dictionary(whole).kind) == ("anchored", "grassmannian")


@pytest.mark.parametrize("kind", ["anchored", "grassmannian"])
def test_only_the_steps_with_anchors_are_those_of_an_anchored_run(kind, whole, planted_file, tmp_path):
    train(small_config(planted_file, "recommended", model__kind=kind, train__anchored_until=0), tmp_path)
    ours, theirs = ({line["step"]: line["fvu"] for line in logged(run) if "fvu" in line} for run in (whole, tmp_path))
    assert [step for step in ours if ours[step] == theirs[step]] == ([5, 10, 15, 20] if kind == "anchored" else [])


@pytest.mark.parametrize("later", [("20", "30", "40"), ("30", "40"), ("40",)])
def test_a_run_resumes_exactly_before_at_and_after_the_last_step_with_anchors(later, whole, planted_file, tmp_path):
    shutil.copytree(whole, tmp_path / "run", ignore=shutil.ignore_patterns("export", *later))
    train(small_config(planted_file, "recommended", **SHORT), tmp_path / "run")
    assert load_dictionary(tmp_path / "run").digest == load_dictionary(whole).digest

import dataclasses
import shutil

import numpy as np
import pytest

from bsf_jax.analysis import load_dictionary
from bsf_jax.config import RECIPE, flatten, load_config
from bsf_jax.encoding.request import Request, open_unseen
from bsf_jax.errors import BsfError
from bsf_jax.formats.dictionary import TrainedOn, write_dictionary
from bsf_jax.jobs import sweep
from bsf_jax.training import train, warm_start
from tests.helpers import planted_data, random_dictionary, relative_error, small_config, small_settings


def warm_config(data, parent, **overrides):
    settings = {key: value for key, value in small_settings(data).items() if not key.startswith("model.")}
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    return load_config("base", settings | {"train.start_from": str(parent)} | overrides)


def test_a_warm_start_improves_on_its_parent_remembers_its_data_and_resumes_without_it(planted_file, tmp_path):
    parent = train(small_config(planted_file), tmp_path / "parent")
    np.save(tmp_path / "more.npy", planted_data(9000)[0])
    config = warm_config(tmp_path / "more.npy", tmp_path / "parent", train__tokens=128 * 20)
    child = train(config, tmp_path / "child")
    before, after = (load_dictionary(each.export) for each in (parent, child))
    x = planted_data(2000)[0]
    error_before, error_after = (((each.decode(each.encode(x)) - x) ** 2).sum() for each in (before, after))
    assert error_after < error_before
    assert np.abs(after.frames @ before.frames.mT).max((1, 2)).min() > 0.7  # no rare block was taken for dead
    assert (after.frames.shape, after.k) == (before.frames.shape, before.k)
    assert set(before.trained_on.hashes) < set(after.trained_on.hashes)

    shutil.rmtree(tmp_path / "parent")
    shutil.copytree(tmp_path / "child", tmp_path / "again", ignore=shutil.ignore_patterns("20", "export"))
    assert load_dictionary(train(config, tmp_path / "again").export).digest == after.digest


@pytest.mark.parametrize(
    ("trained_on", "is_known"),
    [
        (TrainedOn("chunk", np.arange(3, dtype=np.uint64)), True),
        (TrainedOn("document", np.arange(3, dtype=np.uint64)), False),  # arrays cannot be compared with text
        (None, False),  # as in a shared or imported dictionary, or one of the first release
    ],
)
def test_tokens_count_as_held_out_only_if_every_ancestors_data_is_known(trained_on, is_known, planted_file, tmp_path):
    first = dataclasses.replace(random_dictionary(width=48), site=None, trained_on=trained_on)
    write_dictionary(tmp_path / "first", first)
    for parent, name in (("first", "second"), ("second", "third")):
        train(warm_config(planted_file, tmp_path / parent, train__tokens=128), tmp_path / name)
        _, unknown = open_unseen({name: load_dictionary(tmp_path / name)}, Request([str(planted_file)]), 512)
        assert unknown == ([] if is_known else [name])


@pytest.mark.parametrize("kind", ["vanilla", "jumprelu_sae", "anchored"])
def test_an_imported_dictionary_starts_as_the_function_that_it_was(kind, tmp_path):
    parent = random_dictionary(kind)
    if parent.rule.is_sae:  # a decoder whose rows are not of unit length
        parent = dataclasses.replace(parent, frames=parent.frames * np.linspace(0.5, 2, 20, dtype="f")[:, None, None])
    write_dictionary(tmp_path / "parent", parent)
    x = 3 * np.random.default_rng(0).standard_normal((2048, 12), np.float32) + 1
    np.save(tmp_path / "x.npy", x)
    still = {"train__tokens": 128, "train__learning_rate": 1e-9, "train__revive": False, "eval__tokens": 0}
    child = load_dictionary(
        train(warm_config(tmp_path / "x.npy", tmp_path / "parent", **still), tmp_path / "run").export
    )
    if child.threshold is not None:  # one step moves all thresholds together, to hold k
        moved = child.threshold / (parent.threshold * np.linalg.norm(parent.frames[:, 0], axis=1))
        moved /= child.normalization.scale / parent.normalization.scale
        np.testing.assert_allclose(moved, moved[0], rtol=1e-4)
        assert moved[0] == pytest.approx(1, abs=0.03)
        child = dataclasses.replace(child, threshold=child.threshold / moved[0])
    found, expected = (each.decode(each.encode(x[:100])) for each in (child, parent))
    assert child.kind == kind and relative_error(found, expected) < 1e-4


@pytest.mark.parametrize(
    ("recorded", "its_own"),
    [
        ({}, {"model.offset": True}),
        (load_config("recommended", {"loss.emphasis_power": 7}).to_dict(), {"loss.emphasis_power": 7}),
    ],
)
def test_the_recipe_comes_with_the_kind_but_for_what_is_given_and_what_would_undo_the_parent(
    recorded, its_own, planted_file, tmp_path
):
    """A parent that records no recipe is from an earlier release."""
    parent = dataclasses.replace(random_dictionary("anchored", width=48), config=recorded)
    write_dictionary(tmp_path / "parent", parent)
    given = {"optimizer.ordered_rows": False, "train.start_from": str(tmp_path / "parent")}
    sweep.write_sweep(tmp_path / "sweep", sweep.expand("base", given | {"data.path": planted_file}, {"seed": [0]}))
    expected = flatten(load_config("recommended", given | its_own))
    assert expected["train.anchored_until"] == 0
    for config in (load_config("base", given), sweep.config_of(tmp_path / "sweep/seed=0")):
        warm_start.inherit(config, parent)
        assert {key: config[key] for key in RECIPE} == {key: expected[key] for key in RECIPE}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model__num_blocks": 32}, "model.num_blocks is 32, and .* has 20"),
        ({"model__kind": "grassmannian"}, "an encoder of its own"),
        ({}, "has width 12, and the data has width 48"),
        ({"train__start_from": "./nowhere"}, "train.start_from.*does not exist"),
    ],
)
def test_a_dictionary_that_does_not_fit_is_refused(overrides, message, planted_file, tmp_path):
    write_dictionary(tmp_path / "parent", random_dictionary("vanilla"))
    with pytest.raises(BsfError, match=message):
        train(warm_config(planted_file, tmp_path / "parent", **overrides), tmp_path / "run")

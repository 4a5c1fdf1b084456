import copy
from pathlib import Path

import pytest

from bsf_jax.cli.arguments import overrides_in
from bsf_jax.cli.launch import train_command
from bsf_jax.config import FIELDS, RECIPE, checked, flatten, load_config, split_paths
from bsf_jax.devices.mesh import make_mesh
from bsf_jax.errors import BsfError
from bsf_jax.jobs import sweep
from bsf_jax.jobs.earlier_releases import CONFIG_VERSION, resumed_settings, with_recipe

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("name", [path.stem for path in (ROOT / "configs").glob("[!_]*.py")])
def test_shipped_configs_are_complete_and_locked(name):
    config = load_config(name)
    assert flatten(config).keys() == FIELDS.keys()
    with pytest.raises(AttributeError):
        config.model.blocks = 3


def test_the_manual_gives_every_field_with_its_default_and_the_recommended_recipe():
    lines = (ROOT / "docs/configuration.md").read_text().splitlines()
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| `")]
    manual = {key: cells for key, *cells in rows}
    recommended = load_config("recommended")
    for key, field in FIELDS.items():
        assert manual[key][0] == str(field.default)
        assert manual[key][-1].endswith("†") == field.may_change
    for key in RECIPE:
        assert (manual[key][1] or manual[key][0]) == str(recommended[key])


def test_overrides_are_read_as_people_write_them():
    config = load_config("base", {"train.tokens": "1e6", "model.num_blocks": "1_024", "train.revive": "False"})
    assert (config.train.tokens, config.model.num_blocks, config.train.revive) == (1_000_000, 1024, False)
    assert split_paths("a b.npy, c/*.npy") == ["a b.npy", "c/*.npy"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.num_block": 8}, "Did you mean model.num_blocks"),
        ({"k": 8}, "Did you mean model.k"),
        ({"model.k": "2.5"}, "whole number"),
        ({"model.k": 0}, "from 1 to"),
        ({"model.k": 9, "model.num_blocks": 8}, "model.k=9 is more than"),
        ({"train.learning_rate": "nan"}, "finite"),
        ({"model.gain": "each"}, "one of per_block"),
        ({"model.total_dimensions": 99}, "needs model.adaptive"),
        ({"data.width": 3}, "block_size=4 is more than the data's width"),
        ({"data.text": "a.txt"}, "Set one of"),
        ({"data.path": "", "data.text": "a.txt"}, "needs data.model"),
    ],
)
def test_bad_values_are_named(overrides, message):
    with pytest.raises(BsfError, match=message):
        checked(load_config("base", {"data.path": "x.npy"} | overrides))


def test_a_users_file_may_be_partial_but_not_mistyped(tmp_path):
    path = tmp_path / "mine.py"
    source = "from ml_collections import ConfigDict\nget_config = lambda: ConfigDict({'model': {'%s': 3}})"
    path.write_text(source % "k")
    assert load_config(str(path)).model.k == 3
    path.write_text(source % "kk")
    with pytest.raises(BsfError, match=r"no field model\.kk"):
        load_config(str(path))


WARM = {"data.path": "x.npy", "train.start_from": "parent"}


def write_config(path, base, line):
    path.write_text(
        f"from bsf_jax.config import *\ndef get_config():\n    config = {base}\n    {line}\n    return config"
    )
    return str(path)


def kind_and_sizes(config):
    return config.model.kind, config.model.num_blocks, config.model.k


@pytest.mark.parametrize(
    ("base", "line", "expected"),
    [
        ("default_config()", "pass", ("inherited", 0, 0)),
        ("default_config()", "config.model.k = 16", ("inherited", 0, 16)),
        ("default_config()", "config.model.update(kind='grassmannian', num_blocks=4096)", ("grassmannian", 4096, 0)),
        ("load_config('base', {'model.k': 16})", "pass", ("inherited", 0, 16)),
        ("load_config('d2048')", "pass", ("inherited", 0, 0)),
        ("ConfigDict({'model': {'k': 16}})", "pass", ("inherited", 0, 16)),
    ],
)
def test_a_warm_start_keeps_what_a_file_gives_even_if_it_is_the_default(base, line, expected, tmp_path):
    file = write_config(tmp_path / "mine.py", base, line)
    config = load_config(file, WARM)
    (swept,) = sweep.expand(file, {"data.path": "x.npy"}, {"train.start_from": ["parent"]}).values()
    launched = load_config("base", overrides_in(train_command("run", config)[3:]))
    in_python = copy.deepcopy(load_config(file))
    in_python.update_from_flattened_dict(WARM)
    assert {kind_and_sizes(checked(each)) for each in (config, swept.config, launched, in_python)} == {expected}


@pytest.mark.parametrize("name", ["", "base", "gpt2", "recommended"])
def test_a_shipped_config_gives_a_warm_start_no_kind_and_no_sizes(name):
    assert kind_and_sizes(load_config(name, WARM)) == ("inherited", 0, 0)


@pytest.mark.parametrize(
    ("settings", "name"),
    [({"model.k": 8}, "recommended"), ({"model.kind": "vanilla"}, "base"), ({"model.adaptive": True}, "base")],
)
def test_the_default_is_recommended_unless_another_kind_is_asked_for(settings, name):
    data = {"data.path": "x.npy"}
    (swept,) = sweep.expand("", data, {key: [value] for key, value in settings.items()}).values()
    expected = flatten(load_config(name, data | settings))
    assert flatten(load_config(overrides=data | settings)) == flatten(swept.config) == expected


@pytest.mark.parametrize(
    ("version", "k", "expected"), [(1, 16, ("grassmannian", 8)), (1, 4, ("grassmannian", 4)), (2, 16, ("anchored", 16))]
)
def test_an_older_warm_start_goes_on_ignoring_what_its_release_ignored(version, k, expected):
    recorded = flatten(load_config("base", {"model.k": 8}))
    settings = resumed_settings(load_config("base", WARM | {"model.kind": "anchored", "model.k": k}), recorded, version)
    assert (settings["model.kind"], settings["model.k"]) == expected


@pytest.mark.parametrize(("flags", "expected"), [({}, 0.4), ({"train.growth_share": 0}, 0)])
def test_base_does_not_grow_and_a_run_that_did_goes_on_unless_told_otherwise(flags, expected):
    config = checked(load_config("base", {"data.path": "x.npy"} | flags))
    assert config.train.growth_share == 0
    recorded = flatten(config) | {"train.growth_share": 0.4}
    assert resumed_settings(config, recorded, version=1)["train.growth_share"] == expected


@pytest.mark.parametrize(
    ("name", "flags", "kind"),
    [
        ("recommended", {}, "anchored"),
        ("d2048", {}, "anchored"),
        ("base", {"model.kind": "anchored"}, "anchored"),
        ("", {}, "grassmannian"),
        ("gpt2", {}, "grassmannian"),
        ("recommended", {"model.kind": "sae", "train.growth_share": 0.4}, "sae"),
    ],
)
def test_a_run_from_before_recipes_resumes_with_its_kind_its_recipe_and_its_sizes(name, flags, kind):
    config = load_config(name, flags)
    old = {key: value for key, value in flatten(config).items() if key not in RECIPE}
    recorded = with_recipe(old | {"model.kind": kind, "model.block_size": 3, "train.growth_share": 0.4})
    assert resumed_settings(config, recorded, version=2) == recorded
    assert recorded["optimizer.ordered_rows"] == (kind == "anchored")
    assert recorded["train.anchored_until"] == 0

    changes = {"loss.emphasis_power": 5, "model.k": 5}  # which the workdir will refuse
    assert resumed_settings(load_config(name, flags | changes), recorded, version=2) == recorded | changes


def test_a_run_of_today_does_not_take_another_config_for_its_own():
    recorded = flatten(load_config("base"))
    assert resumed_settings(load_config(), recorded, CONFIG_VERSION) == flatten(load_config("recommended"))


def test_a_warm_start_has_anchors_only_if_it_is_asked_to():
    assert load_config("recommended", WARM).train.anchored_until == 0
    assert load_config("recommended", WARM | {"train.anchored_until": 0.25}).train.anchored_until == 0.25


@pytest.mark.parametrize(("arguments", "shape"), [((64,), (1, 4)), ((6,), (2, 2)), ((7,), (4, 1)), ((64, 2), (2, 2))])
def test_the_mesh_prefers_the_model_axis(arguments, shape):
    assert make_mesh(*arguments).devices.shape == shape


@pytest.mark.parametrize(("arguments", "message"), [((64, 2, 4), "needs 8"), ((64, 3), "idle"), ((6, 1, 4), "divide")])
def test_a_mesh_that_does_not_fit_is_refused(arguments, message):
    with pytest.raises(BsfError, match=message):
        make_mesh(*arguments)

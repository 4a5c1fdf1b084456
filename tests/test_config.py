import re
from pathlib import Path

import pytest

from bsf_jax.config import FIELDS, checked, flatten, load_config, split_paths
from bsf_jax.errors import BsfError
from bsf_jax.mesh import make_mesh

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("name", [path.stem for path in (ROOT / "configs").glob("[!_]*.py")])
def test_shipped_configs_are_complete_and_locked(name):
    config = load_config(name)
    assert flatten(config).keys() == FIELDS.keys()
    with pytest.raises(AttributeError):
        config.model.blocks = 3


def test_the_manual_gives_every_field():
    rows = re.findall(
        r"^\| `([\w.]+)` \| (.*?) \| (.*) \|$", (ROOT / "docs/configuration.md").read_text(), re.MULTILINE
    )
    manual = {key: (default.strip("`"), doc) for key, default, doc in rows}
    for key, field in FIELDS.items():
        assert manual[key][0] == str(field.default)
        assert manual[key][1].startswith(field.doc)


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


@pytest.mark.parametrize(("arguments", "shape"), [((64,), (1, 4)), ((6,), (2, 2)), ((7,), (4, 1)), ((64, 2), (2, 2))])
def test_the_mesh_prefers_the_model_axis(arguments, shape):
    assert make_mesh(*arguments).devices.shape == shape


@pytest.mark.parametrize(("arguments", "message"), [((64, 2, 4), "needs 8"), ((64, 3), "idle"), ((6, 1, 4), "divide")])
def test_a_mesh_that_does_not_fit_is_refused(arguments, message):
    with pytest.raises(BsfError, match=message):
        make_mesh(*arguments)

import json

import pytest

from benchmarks import absent
from benchmarks.absent_model import QWEN_27B
from benchmarks.common import HEADLINE, Shape
from benchmarks.jax_steps import trainer_for
from bsf_jax.cli.plan import format_result
from bsf_jax.config import load_config
from bsf_jax.errors import BsfError
from bsf_jax.training import train
from bsf_jax.training.plan import plan
from tests.helpers import small_config


@pytest.mark.parametrize(
    ("shape", "settings"), [(HEADLINE, {}), (Shape(2048, 640, 512, 3, 64), {}), (HEADLINE, {"model.adaptive": True})]
)
def test_memory_is_within_a_fifth_of_the_hungriest_program(shape, settings):
    compiled = absent.most_bytes_per_device(trainer_for(shape, **settings))
    planned = plan(shape.config(**settings | {"data.width": shape.d}), "cpu")
    assert planned["step_bytes"] == pytest.approx(compiled, rel=0.2)


def test_the_disk_figures_are_what_a_store_and_a_run_take(store, tmp_path):
    config = small_config(store.folder, model__num_blocks=8192, checkpoint__every_steps=1000)
    train(config, tmp_path)
    planned = plan(config, "cpu")
    assert planned["workdir_bytes"] == pytest.approx(sum(path.stat().st_size for path in tmp_path.rglob("*")), rel=0.1)
    shards = sum(path.stat().st_size for path in store.folder.glob("shard*"))
    assert planned["store_bytes"] / config.train.tokens == pytest.approx(shards / store.contents.tokens, rel=0.02)


def test_the_smallest_mesh_fits_and_half_of_it_does_not():
    config = load_config("d5120", {"model.num_blocks": 2**18})
    planned = plan(config, "v5e")
    assert planned["fits"] and planned["mesh"] == planned["smallest_mesh"]
    assert "does NOT fit" in format_result(plan(config, "v5e", planned["mesh"]["model"] // 2))


@pytest.mark.parametrize(("dtype", "item_bytes"), [("auto", 2), ("float32", 4)])
def test_a_streamed_model_counts_in_its_real_type(tiny_gpt2, dtype, item_bytes):
    data = {"data.model": tiny_gpt2[0], "data.layer": 2, "data.text": "a.txt", "data.context_length": 32}
    planned = plan(load_config("base", data | {"data.dtype": dtype}), "H100")
    assert planned["model_bytes"] == pytest.approx(item_bytes * tiny_gpt2[1].num_parameters(), rel=0.05)


def test_the_27b_job_is_planned_from_its_config_alone(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_27B))
    data = {"data.model": tmp_path, "data.text": "corpus"}
    eight, many = (plan(load_config("qwen27b", data), "h100", devices) for devices in (8, 64))
    assert eight["fits"] and many["mesh"] == {"data": 8, "model": 8}
    # Half of the 24.4B weights outside the embeddings, each multiplied and added for each token.
    assert eight["model_operations"] == pytest.approx(24.4e9 * 1e9, rel=0.03)
    assert eight["data_bytes"] > 2 * 5120 * 2**20 / 8  # the shuffle buffer
    in_float32 = plan(load_config("qwen27b", data | {"data.dtype": "float32"}), "h100", 8)
    assert in_float32["least_seconds"] > 10 * eight["least_seconds"]
    assert "in bfloat16, through jax" in format_result(eight)


@pytest.mark.parametrize(("name", "hardware", "message"), [("base", "h100", "width"), ("d2048", "h1", "not one of")])
def test_what_is_missing_is_named(name, hardware, message):
    with pytest.raises(BsfError, match=message):
        plan(load_config(name), hardware)


@pytest.mark.parametrize(
    ("settings", "devices", "message"),
    [
        (
            {"data.text": "corpus", "data.model": "some/model", "data.layer": 1, "train.tokens": 5e9},
            8,
            "not 5,000,000,000",
        ),
        ({"data.width": 64, "train.batch_size": 4096}, 24, "does not divide among mesh.data=3"),
        ({"data.path": "synthetic:subspaces:width=32", "model.block_size": 33}, 8, "more than the data's width"),
    ],
)
def test_a_job_that_would_not_start_has_no_plan(settings, devices, message):
    with pytest.raises(BsfError, match=message):
        plan(load_config("base", settings), "h100", devices)

"""The kinds other than the plain Grassmannian, and what all kinds share."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from bsf_jax.analysis import load_dictionary
from bsf_jax.errors import BsfError
from bsf_jax.evaluation.table import evaluate
from bsf_jax.kernels.choice import Kernels, Sizes
from bsf_jax.kinds import KINDS
from bsf_jax.training import train
from tests.helpers import new_dictionary, planted_data, relative_error, small_config


def shape_of(kind):
    """Every kind gets 64 latents, of which 4 are active."""
    single = {"model__block_size": 1, "model__num_blocks": 64, "model__k": 4}
    recipe = {"config": "recommended"} if kind == "anchored" else {}
    return {"model__kind": kind} | recipe | (single if KINDS[kind].rule.is_sae else {})


def fvu_of_the_planted_frames(rule):
    """The FVU if each token is projected onto two planted planes, chosen by the kind's own rule.

    An anchor sees one coordinate, and planted codes are as likely to be small along it as along any other. So even
    with each plane twice, once for each sign, anchors often choose a wrong one: the FVU is 0.23, against 0.07 by norm.
    """
    x, frames = planted_data(8192)
    x = x - x.mean(0, dtype=np.float64)
    codes = np.einsum("gbd,nd->ngb", frames, x)
    scores = np.linalg.norm(codes[..., : rule.rows], axis=-1)
    is_chosen = scores >= np.sort(scores)[:, -2:-1]
    return ((x - np.einsum("ng,ngb,gbd->nd", is_chosen, codes, frames)) ** 2).sum() / (x**2).sum()


@pytest.mark.parametrize(("decode", "mesh"), [("dense", (1, 1)), ("sparse", (2, 2))])
@pytest.mark.parametrize("kind", ["vanilla", "group_lasso", "sae"])
def test_gradients_match_plain_autodiff(kind, decode, mesh):
    rng, sizes = np.random.default_rng(0), Sizes(12, 1 if kind == "sae" else 3, 10, 8)
    module = new_dictionary(kind, sizes, mesh, Kernels(decode=decode))
    structure, state = nnx.split(module)
    params = {
        name: np.asarray(value) + 0.2 * rng.standard_normal(value.shape, "f")
        for name, value in nnx.to_pure_dict(state).items()
    }
    x = rng.standard_normal((8, 10), np.float32)

    def plain(params):
        codes = jnp.einsum("gbd,nd->ngb", params["encoder"], x) + params["bias"]
        norms = jax.lax.stop_gradient(jnp.linalg.norm(codes, axis=-1) if kind != "sae" else codes[..., 0])
        gates = 1.0 * ((norms >= jnp.sort(norms)[:, -8:-7]) & (norms > 0))
        if kind == "group_lasso":
            soft = jax.nn.sigmoid((jnp.log(norms) - params["log_threshold"]) / 0.05)
            gates = (soft > 0.5) + soft - jax.lax.stop_gradient(soft)
        return jnp.einsum("ng,ngb,gbd->nd", gates, codes, params["frames"]) + params["offset"]

    found, expected = (
        jax.jit(jax.grad(lambda params, forward=forward: ((forward(params) - x) ** 2).sum()))(params)
        for forward in (lambda params: nnx.merge(structure, params)(x, np.ones(8, bool))[0], plain)
    )
    assert all(relative_error(found[name], expected[name]) < 1e-4 for name in params)


@pytest.mark.parametrize("kind", ["anchored", "vanilla", "group_lasso", "batch_topk", "sae", "jumprelu_sae"])
def test_each_learns_and_exports_what_it_reports(kind, planted_file, tmp_path):
    # Where thresholds decide, training sees a token's 4k best blocks, and the export all. A few tokens here use more.
    settings = {"threshold__slots_per_k": 8}
    # Thresholds follow the last few batches, so with smaller ones the number of active blocks varies by 5%.
    settings |= {"train__batch_size": 512, "train__tokens": 512 * 400, "checkpoint__every_steps": 400}
    config = small_config(planted_file, eval__tokens=2048, **settings, **shape_of(kind))
    metrics = train(config, tmp_path).metrics
    (row,) = evaluate({kind: load_dictionary(tmp_path)}, tokens=2048)["dictionaries"]
    assert row["fvu"] == pytest.approx(metrics["eval_fvu"], rel=1e-3)
    assert row["fvu"] < fvu_of_the_planted_frames(KINDS[kind].rule) + 0.08
    assert row["active_blocks"] == pytest.approx(config.model.k, rel=0.05)


@pytest.mark.parametrize("kind", ["grassmannian", "anchored", "group_lasso", "batch_topk", "sae"])
def test_meshes_and_resuming_give_the_same_training_with_the_whole_recipe(kind, planted_file, tmp_path):
    settings = shape_of(kind) | {"config": "recommended", "train__noise": 0.1, "train__tokens": 128 * 20}
    train(small_config(planted_file, **settings), tmp_path / "one")
    shutil.copytree(tmp_path / "one", tmp_path / "four", ignore=shutil.ignore_patterns("20", "export"))
    train(small_config(planted_file, mesh__data=2, mesh__model=2, **settings), tmp_path / "four")
    one, four = (load_dictionary(tmp_path / name).tensors for name in ("one", "four"))
    assert all(relative_error(four[name], one[name]) < 1e-3 for name in one)


@pytest.mark.parametrize(("width", "size"), [(1, 1), (3, 2)])
def test_the_default_recipe_trains_on_very_narrow_data(width, size, tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).uniform(-1, 1, (4096, width)))
    config = small_config(tmp_path / "x.npy", "recommended", model__block_size=size, model__k=1)
    assert train(config, tmp_path / "run").metrics["eval_fvu"] < 0.2


def test_denoising_shrinks_the_gain_as_a_wiener_filter_does(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).standard_normal((8192, 2)))
    settings = {"model__num_blocks": 1, "model__k": 1, "train__tokens": 128 * 400, "data__max_norm_ratio": 9}
    train(small_config(tmp_path / "x.npy", train__noise=0.5, checkpoint__every_steps=400, **settings), tmp_path / "run")
    assert load_dictionary(tmp_path / "run").gain[0] == pytest.approx(1 / (1 + 0.5**2), rel=0.02)


def test_checkpoints_and_snapshots_export_alike(run, trained, tmp_path):
    assert sorted(int(path.name) for path in (trained / "snapshots").iterdir()) == [25, 50, 100]
    for step, expected in ((100, trained / "snapshots" / "100"), (200, trained)):
        assert run("export", str(trained), f"--step={step}", f"--out={tmp_path / str(step)}")[0] == 0
        found = load_dictionary(tmp_path / str(step))
        assert (found.digest, found.site) == (load_dictionary(expected).digest, load_dictionary(expected).site)
    assert run("export", str(trained), "--step=7", f"--out={tmp_path / '7'}")[0] == 2


def test_an_sae_with_blocks_is_refused(planted_file, tmp_path):
    with pytest.raises(BsfError, match=r"num_blocks=64 and model\.k=4"):
        train(small_config(planted_file, model__kind="sae"), tmp_path)

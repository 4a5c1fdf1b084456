import shutil

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.common import Shape
from benchmarks.jax_steps import trainer_for
from bsf_jax import synthetic
from bsf_jax.analysis import load_dictionary
from bsf_jax.devices.mesh import make_mesh
from bsf_jax.errors import BsfError
from bsf_jax.kernels.choice import Hardware, Kernels
from bsf_jax.model.operations import Operations
from bsf_jax.synthetic.scores import is_recovered, r_squared
from bsf_jax.training import train
from bsf_jax.training.adaptive.decisions import blank_changes, decide
from bsf_jax.training.adaptive.evidence import no_evidence, observe
from bsf_jax.training.callback import Observation
from tests.commands import ANY_MESH, bsf, logged, on, train_flags
from tests.helpers import float64_forward, random_frames, relative_error, small_config

DATA = "synthetic:subspaces:factors=12:active=2:width=64"
ADAPTIVE = {"model__adaptive": True, "model__num_blocks": 24, "model__block_size": 6, "train__batch_size": 256}
QUIET = {"checkpoint__every_steps": 1000, "log__every_steps": 1000}
SAVING = {"checkpoint__every_steps": 58, "checkpoint__keep": 3, "checkpoint__snapshots": 1}
SHORT = ADAPTIVE | SAVING | {"train__tokens": 256 * 120}


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    train(small_config(DATA, **SHORT), workdir := tmp_path_factory.mktemp("short"))
    return workdir


def test_each_planted_subspace_gets_one_block_of_its_size(tmp_path):
    model = synthetic.parse(DATA)
    config = small_config(DATA, train__tokens=1.5e5, **ADAPTIVE | QUIET)
    metrics, dictionary = train(config, tmp_path).metrics, load_dictionary(tmp_path)
    assert is_recovered(model.frames, dictionary.subspaces).all()
    assert metrics["sizes"] == [12, 2, 2, 2, 2, 2, 2] and metrics["dead"] == 0
    assert (dictionary.frames.any(-1) == (np.arange(6) < dictionary.sizes[:, None])).all()
    assert max(line.get("dimensions", 0) for line in logged(tmp_path)) <= 24 * 6 // 2
    sample = model.sample(2000, np.random.default_rng(0))
    assert r_squared(sample, dictionary.encode(sample.x)).min() > 0.85


def test_quiet_latched_dimensions_are_kept(tmp_path):
    """A claim's direction of falsehood has about 1% of its energy, and saves five times its price.

    The claim may take one block of two rows, or else a row for its true tokens and a row for its false ones.
    """
    name = "synthetic:latching:epsilon=0.2:rho=40:features=16:width=32"
    settings = ADAPTIVE | QUIET | {"model__block_size": 4, "model__k": 1, "train__tokens": 128_000}
    train(small_config(name, **settings), tmp_path)
    dictionary, model = load_dictionary(tmp_path), synthetic.parse(name)
    x, feature, is_false = model.sample(4000, np.random.default_rng(0))
    reconstruction = dictionary.decode(dictionary.encode(x))
    for claim, falsehood in enumerate(model.directions[16:]):
        false, true = (reconstruction[(feature == claim) & side].mean(0) for side in (is_false, ~is_false))
        assert (false - true) @ falsehood == pytest.approx(model.epsilon * model.rho, rel=0.15)
    assert dictionary.sizes.sum() == model.features + model.claims
    assert dictionary.sizes.max() == 2


def test_it_resumes_exactly_in_the_middle_of_gathering_evidence(short, tmp_path):
    shutil.copytree(short, tmp_path / "run", ignore=shutil.ignore_patterns("116", "120", "export"))
    train(small_config(DATA, **SHORT), tmp_path / "run")
    assert load_dictionary(tmp_path / "run").digest == load_dictionary(short).digest
    reviews = [[line["dimensions"] for line in logged(each) if "split" in line] for each in (short, tmp_path / "run")]
    assert reviews[0] == reviews[1] and len(set(reviews[0])) > 2


def test_the_rest_of_the_recommended_recipe_works_with_adaptive_blocks(tmp_path):
    metrics = train(small_config(DATA, "recommended", train__tokens=256 * 200, **ADAPTIVE | QUIET), tmp_path).metrics
    reviews = [line for line in logged(tmp_path) if "split" in line]
    assert load_dictionary(tmp_path).sizes.sum() == reviews[-1]["dimensions"]
    assert metrics["eval_fvu"] < 0.3


def train_on_a_mesh(workdir, **settings):
    train(small_config(DATA, **settings, mesh__data=2, mesh__model=2), workdir)


def train_on_two_hosts(workdir, **settings):
    bsf(*on(2), *train_flags(DATA, workdir, **settings | ANY_MESH))


@pytest.mark.parametrize("train_elsewhere", [train_on_a_mesh, pytest.param(train_on_two_hosts, marks=pytest.mark.long)])
def test_a_mesh_and_two_hosts_decide_alike(short, tmp_path, train_elsewhere):
    """They take over at step 58, gather the rest of the evidence, and review at step 60. Every row and sign agrees.

    Whole runs cannot be compared: once rounding breaks a near tie in a token's top k, two runs part for good.
    """
    (review,) = (line for line in logged(short) if line["step"] == 60 and "split" in line)
    assert review["grown"] and review["shrunk"]
    shutil.copytree(short, tmp_path / "run", ignore=shutil.ignore_patterns("116", "120", "export", "snapshots"))
    train_elsewhere(tmp_path / "run", **SHORT)
    found, expected = (load_dictionary(each / "snapshots/60").frames for each in (tmp_path / "run", short))
    np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_split_reaches_a_free_block_on_another_shard():
    settings = {"model.adaptive": True, "model.total_dimensions": 3}
    trainer = trainer_for(Shape(64, 8, 4, 2, 1), make_mesh(4, 2, 2), Hardware("cpu"), **settings)
    state = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), trainer.abstract_state())
    frames = random_frames(np.random.default_rng(0), 4, 2, 8) * np.float32([1, 0, 0, 0])[:, None, None]
    state = state._replace(params={"frames": frames, "log_gain": np.float32([-1, 0, 0, 0])})
    changes = blank_changes(4, 2)
    changes.targets[0] = 3
    changes.mixing[[0, 3], 0, :2] = [[0.6, 0.8], [0.8, -0.6]]
    params = trainer.callbacks[0].change(jax.device_put(state, trainer.state_shardings), changes).params
    np.testing.assert_allclose(params["frames"], changes.mixing[..., :2] @ frames[0], atol=1e-6)
    assert params["log_gain"].tolist() == [-1, 0, 0, -1]


def test_saelens_takes_it(short, run, tmp_path):
    import sae_lens
    import torch

    dictionary, x = load_dictionary(short), synthetic.parse(DATA).sample(50, np.random.default_rng(0)).x
    assert run("export", short, "--format=saelens", "--out", tmp_path)[0] == 0
    theirs = sae_lens.SAE.load_from_disk(tmp_path)(torch.tensor(x)).detach()
    assert relative_error(theirs, dictionary.decode(dictionary.encode(x))) < 1e-5


def decided(frames, x, budget=99, k=1, may_grow=False, steps=1):
    """The rows that a review gives, after it has seen one batch in each step."""
    frames, x, gain = frames.astype("f"), x.astype("f"), np.ones(len(frames), "f")
    blocks, _, reconstruction = float64_forward(frames, gain, x, k)
    batch = Observation(x, blocks, (x - reconstruction).astype("f"))
    evidence = no_evidence(frames.shape, jax.random.key(0))
    for _ in range(steps):
        evidence = jax.device_get(_observe(evidence, frames, gain, batch))
    changes, counts = decide(evidence, frames.any(-1).sum(1), budget, may_grow)
    is_copy = changes.targets < len(frames)
    frames[changes.targets[is_copy]] = frames[changes.sources[is_copy]]
    return changes.mixing[..., :-1] @ frames, changes, counts


_observe = jax.jit(lambda *arguments: observe(Operations(make_mesh(1, 1, 1), Kernels()), *arguments))


def axes(*blocks):
    return np.array([np.pad(np.eye(8)[list(block)], ((0, 4 - len(block)), (0, 0))) for block in blocks])


def spans(rows):
    return sorted(np.flatnonzero((block**2).sum(0) > 0.98).tolist() for block in rows)


def test_unrelated_features_are_split_and_a_circle_is_not():
    rng = np.random.default_rng(0)
    turns, kinds, x = rng.uniform(0, 7, 900), np.arange(900) % 3, np.zeros((900, 8))
    x[kinds == 0, :1], x[kinds == 1, 1:3] = rng.standard_normal((300, 1)), rng.standard_normal((300, 2))
    x[kinds == 2, 3:5] = np.c_[np.cos(turns), np.sin(turns)][:300]
    frames = axes([0, 1, 2], [3, 4], [], [])
    frames[0, :3] = np.linalg.qr(rng.standard_normal((3, 3)))[0] @ frames[0, :3]
    assert spans(decided(frames, x)[0]) == [[], [0], [1, 2], [3, 4]]


def test_a_block_grows_unless_another_needs_the_dimension_more():
    x = np.zeros((900, 8))
    x[::2, :2] = np.random.default_rng(0).standard_normal((450, 2)) * [4, 1]
    x[1::2, 2:4] = np.random.default_rng(1).standard_normal((450, 2)) * [4, 2]
    for budget, sizes in ((9, [2, 2]), (3, [1, 2])):
        _, changes, _ = decided(axes([0], [2], [], []), x, budget, may_grow=True, steps=8)
        assert changes.mixing.any(-1).sum(1).tolist() == [*sizes, 0, 0]


def test_a_review_of_pure_noise_does_not_free_every_block():
    frames = axes([0, 1], [2], [], [])
    rows, _, counts = decided(frames, np.random.default_rng(0).standard_normal((900, 8)), k=2)
    np.testing.assert_array_equal(rows, frames)
    assert (counts["freed"], counts["dimensions"]) == (0, 3)


@pytest.mark.parametrize("change", ["split", "shrunk"])
def test_no_row_hangs_on_rounding(change):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((900, 8)) * np.linspace(2, 1, 8)
    frames = axes([0, 1, 2, 3], [5, 6], [], [])
    if change == "split":
        x[::2, :2] = x[1::2, 2:4] = 0
    else:
        x[:, 3:5] = 0
    frames[0] = np.linalg.qr(rng.standard_normal((4, 4)))[0] @ frames[0]
    rows, _, counts = decided(frames, x)
    assert counts[change] == 1
    for _ in range(20):
        rounded = frames * (1 + 2e-7 * rng.standard_normal(frames.shape))
        np.testing.assert_allclose(decided(rounded, x)[0], rows, atol=1e-3)


@given(st.integers(0, 99), st.integers(4, 16))
def test_a_review_keeps_to_its_budget_and_to_orthonormal_rows(seed, budget):
    rng = np.random.default_rng(seed)
    frames = random_frames(rng, 4, 4, 8) * (np.arange(4) < rng.integers(0, budget // 4 + 1, (4, 1)))[..., None]
    rows, changes, counts = decided(frames, rng.standard_normal((900, 8)) * rng.uniform(0, 3, 8), budget, may_grow=True)
    sizes = changes.mixing.any(-1).sum(1)
    assert counts["dimensions"] == sizes.sum() <= budget
    is_kept = (np.arange(4) < sizes[:, None]) & (changes.mixing[..., -1] == 0)
    np.testing.assert_allclose(rows @ rows.mT, np.eye(4) * is_kept[..., None], atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"model__kind": "vanilla"},
        {"model__block_size": 9},
        {"model__total_dimensions": 1},
    ],
)
def test_what_cannot_adapt_is_refused(settings, tmp_path):
    with pytest.raises(BsfError, match="adaptive"):
        train(small_config(DATA, **ADAPTIVE | settings), tmp_path)

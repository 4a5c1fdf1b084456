import dataclasses
import shutil

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bsf_jax import synthetic
from bsf_jax.analysis import compare_probes, load_dictionary
from bsf_jax.errors import BsfError
from bsf_jax.kernels.choice import Kernels
from bsf_jax.mesh import make_mesh
from bsf_jax.model.operations import Operations
from bsf_jax.synthetic.scores import is_recovered, r_squared
from bsf_jax.training import train
from bsf_jax.training.adaptive.decisions import decide
from bsf_jax.training.adaptive.evidence import nearest_others, no_evidence, observe
from bsf_jax.training.upkeep import Observation
from tests.commands import ANY_MESH, bsf, logged, on, train_flags
from tests.helpers import float64_forward, random_frames, relative_error, small_config
from tests.planted_latching import check_latching, labelled_latching

DATA = "synthetic:subspaces:factors=12:active=2:width=64"
ADAPTIVE = {"model__adaptive": True, "model__num_blocks": 24, "model__block_size": 6, "train__batch_size": 256}
SHORT = ADAPTIVE | {"train__tokens": 256 * 60, "checkpoint__every_steps": 28, "checkpoint__keep": 3}


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    train(small_config(DATA, **SHORT), workdir := tmp_path_factory.mktemp("short"))
    return workdir


def test_each_planted_subspace_gets_one_block_of_its_size(tmp_path, run):
    """About one run in seven leaves some factors mixed, and another CPU's rounding makes another run of a seed.

    A fault spoils every seed, so one of two must recover them all.
    """
    model = synthetic.parse(DATA)
    for seed in range(2):
        workdir = tmp_path / str(seed)
        config = small_config(DATA, train__tokens=2e5, checkpoint__every_steps=1000, seed=seed, **ADAPTIVE)
        metrics, dictionary = train(config, workdir).metrics, load_dictionary(workdir)
        if is_recovered(model.frames, dictionary.subspaces).all():
            break
    assert is_recovered(model.frames, dictionary.subspaces).all()
    assert metrics["sizes"] == [12, 2, 2, 2, 2, 2, 2] and metrics["dead"] == 0
    assert (dictionary.frames.any(-1) == (np.arange(6) < dictionary.sizes[:, None])).all()
    assert max(line.get("dimensions", 0) for line in logged(workdir)) <= 24 * 6 // 2
    sample = model.sample(2000, np.random.default_rng(0))
    assert r_squared(sample, dictionary.encode(sample.x)).min() > 0.85


def test_quiet_latched_dimensions_are_kept(tmp_path):
    data, planted = labelled_latching(tmp_path, model__adaptive=True, model__num_blocks=24)
    assert (data.dictionary.sizes[planted] == 2).all()
    check_latching(compare_probes(dataclasses.replace(data, residuals=None)), planted)


def test_it_resumes_exactly_in_the_middle_of_gathering_evidence(short, tmp_path):
    shutil.copytree(short, tmp_path / "run", ignore=shutil.ignore_patterns("56", "60", "export"))
    train(small_config(DATA, **SHORT), tmp_path / "run")
    assert load_dictionary(tmp_path / "run").digest == load_dictionary(short).digest
    reviews = [[line["dimensions"] for line in logged(each) if "merged" in line] for each in (short, tmp_path / "run")]
    assert reviews[0] == reviews[1] and len(set(reviews[0])) > 2


def train_on_a_mesh(workdir, **settings):
    train(small_config(DATA, **settings, mesh__data=2, mesh__model=2), workdir)


def train_on_two_hosts(workdir, **settings):
    bsf(*on(2), *train_flags(DATA, workdir, **settings | ANY_MESH))


@pytest.mark.parametrize("train_elsewhere", [train_on_a_mesh, train_on_two_hosts])
def test_a_mesh_and_two_hosts_decide_alike(short, tmp_path, train_elsewhere):
    """Every row agrees, with its sign, after a whole run of merges and trades.

    In about one run in forty, rounding breaks a near tie in a token's top k the other way, and then two runs part for
    good, even with fixed blocks. A fault parts them for every seed, so one of two seeds must agree.
    """

    def error(one, seed):
        assert sum(line.get("merged", 0) for line in logged(one))
        train_elsewhere(tmp_path / str(seed), **SHORT, seed=seed)
        return np.abs(load_dictionary(tmp_path / str(seed)).frames - load_dictionary(one).frames).max()

    if error(short, seed=0) >= 1e-3:
        train(small_config(DATA, **SHORT, seed=1), tmp_path / "one")
        assert error(tmp_path / "one", seed=1) < 1e-3


def test_saelens_takes_it(short, run, tmp_path):
    import sae_lens
    import torch

    dictionary, x = load_dictionary(short), synthetic.parse(DATA).sample(50, np.random.default_rng(0)).x
    assert run("export", short, "--format=saelens", "--out", tmp_path)[0] == 0
    theirs = sae_lens.SAE.load_from_disk(tmp_path)(torch.tensor(x)).detach()
    assert relative_error(theirs, dictionary.decode(dictionary.encode(x))) < 1e-5


def decided(frames, x, budget=99, k=1, may_grow=False):
    """The rows that a review gives, from one batch."""
    frames, x, gain = frames.astype("f"), x.astype("f"), np.ones(len(frames), "f")
    blocks, _, reconstruction = float64_forward(frames, gain, x, k)
    batch = Observation(x, blocks, (x - reconstruction).astype("f"))
    evidence = jax.device_get(_observe(no_evidence(frames), frames, gain, batch))
    nearest = jax.device_get(_nearest(frames))
    changes, counts = decide(evidence, frames.any(-1).sum(1), *nearest, budget, may_grow, may_grow)
    rows, is_move = changes.own @ frames, changes.targets < len(frames)
    rows[changes.targets[is_move]] += (changes.borrowed @ frames[changes.sources])[is_move]
    return rows, changes, counts


_observe = jax.jit(lambda *arguments: observe(Operations(make_mesh(1, 1, 1), Kernels()), *arguments))
_nearest = jax.jit(lambda frames: nearest_others(frames, "float32"))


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


def test_fragments_are_merged_into_their_union():
    rows, _, counts = decided(
        axes([0, 1, 2, 3], [1, 2, 3], [5], [6, 7]), np.random.default_rng(0).standard_normal((900, 8))
    )
    assert counts["merged"] == 1 and [0, 1, 2, 3] in spans(rows) and [] in spans(rows)


@pytest.mark.parametrize("change", ["merged", "split", "shrunk"])
def test_no_row_hangs_on_rounding(change):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((900, 8)) * np.linspace(2, 1, 8)
    frames = axes([0, 1, 2, 3], [5, 6], [], [])
    if change == "merged":  # three directions of the first block are equally far from the second
        frames[1] = 0
        frames[1, 0] = np.array([0.5, 0.5, 0.5, 0.4, 0.3, 0, 0, 0])
    elif change == "split":
        x[::2, :2] = x[1::2, 2:4] = 0
    else:
        x[:, 3] = 0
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
    assert counts["dimensions"] == changes.sizes.sum() <= budget
    is_kept = (np.arange(4) < changes.sizes[:, None]) & (changes.candidate[..., 0] == 0) & ~changes.is_born[:, None]
    np.testing.assert_allclose(rows @ rows.mT, np.eye(4) * is_kept[..., None], atol=1e-4)


@pytest.mark.parametrize(
    "settings", [{"model__kind": "vanilla"}, {"model__block_size": 9}, {"model__total_dimensions": 1}]
)
def test_what_cannot_adapt_is_refused(settings, tmp_path):
    with pytest.raises(BsfError, match="adaptive"):
        train(small_config(DATA, **ADAPTIVE | settings), tmp_path)

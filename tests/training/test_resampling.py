import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bsf_jax.data.batch import Batch
from bsf_jax.training.resampling import Resampling
from tests.training.test_step import X, begin


def with_copied_anchors(mesh, step, **settings):
    """Blocks 3 and 20 have nearly one anchor, and so have 7 and 30. Block 7 has restarted, so it is the younger."""
    trainer, state = begin(mesh, config="recommended", train__tokens=1000 * 128, **settings)
    frames = np.array(state.params["frames"])
    frames[[20, 30], 0] = 0.8 * frames[[3, 7], 0] + 0.6 * frames[[3, 7], 1]
    frames[11, 0] = -frames[5, 0]  # opposite anchors never fire together
    frames[12, 0] = 0.6 * frames[6, 0] + 0.8 * frames[6, 1]
    params = state.params | {"frames": jax.device_put(frames, state.params["frames"].sharding)}
    return trainer, state._replace(step=jnp.int32(step), params=params, revived_at=state.revived_at.at[7].set(100))


@pytest.mark.parametrize(("mesh", "batch_size"), [((1, 1), 128), ((2, 2), 12)])
def test_the_younger_of_two_blocks_with_one_anchor_is_the_duplicate(mesh, batch_size):
    trainer, state = with_copied_anchors(mesh, 200, train__batch_size=batch_size)
    assert np.flatnonzero(jax.jit(trainer.callbacks[0].is_duplicate)(state)).tolist() == [7, 20]


@pytest.mark.parametrize(("step", "expected"), [(128, [20]), (192, [7, 20]), (640, [])])
def test_a_duplicate_restarts_once_it_has_settled_and_not_late_in_a_run(step, expected):
    trainer, state = with_copied_anchors((1, 1), step)
    before = np.array(state.params["frames"])
    state, _ = trainer.callbacks[0].apply(state, Batch(X[:128]), step)
    assert np.flatnonzero((np.array(state.params["frames"]) != before).any((1, 2))).tolist() == expected


def test_duplicates_are_searched_for_only_when_one_could_restart(monkeypatch):
    searches = []

    def note_the_step(self, state):
        jax.debug.callback(lambda step: searches.append(int(step)), state.step)
        return jnp.zeros(32, bool)

    monkeypatch.setattr(Resampling, "is_duplicate", note_the_step)
    trainer, state = with_copied_anchors((1, 1), 0)
    for step in (32, 63, 64, 600, 601):
        state, _ = trainer.callbacks[0].apply(state._replace(step=jnp.int32(step)), Batch(X[:128]), step)
    jax.block_until_ready(state)
    assert searches == [64, 600]


def test_a_block_whose_first_row_lies_in_an_older_subspace_is_a_duplicate_under_the_plain_rule():
    trainer, state = with_copied_anchors((1, 1), 200, model__kind="grassmannian")
    assert np.flatnonzero(jax.jit(trainer.callbacks[0].is_duplicate)(state)).tolist() == [7, 11, 12, 20]

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bsf_jax.data.batch import Batch
from bsf_jax.devices.mesh import make_mesh
from bsf_jax.errors import BsfError
from bsf_jax.formats.normalization import fit_normalization
from bsf_jax.training import train
from bsf_jax.training.build import make_trainer
from bsf_jax.training.defaults import derive_settings
from bsf_jax.training.evaluate import evaluate_state
from tests.helpers import planted_data, relative_error, small_config

X = np.pad(planted_data(4096)[0], ((0, 0), (0, 2)))  # nothing lies in the last two dimensions


def begin(mesh=(1, 1), **overrides):
    config = small_config("unused", **overrides)
    config.update_from_flattened_dict(derive_settings(config, 50, len(X)))
    trainer = make_trainer(config, 50, make_mesh(32, *mesh))
    return trainer, trainer.initial_state(fit_normalization(X, 2.5))


def run(trainer, state, steps):
    for step in range(1, steps + 1):
        batch = Batch(jax.device_put(X.reshape(-1, 128, 50)[step % 32], trainer.batch_sharding))
        state, sums = jax.block_until_ready(trainer.step(state, batch))
        for callback in trainer.callbacks:
            if callback.is_due(step, sums):
                state, _ = callback.apply(state, batch, step)
    return state


def test_each_device_holds_a_share_of_the_blocks():
    state = run(*begin(mesh=(1, 4)), steps=1)
    for array in jax.tree.leaves((state.params, state.moments, state.idle_steps)):
        assert {shard.data.shape[0] for shard in array.addressable_shards} == {8}


@pytest.mark.parametrize("size", [1, 16, 50])
def test_frames_stay_orthonormal(size):
    trainer, state = begin(model__block_size=size)
    frames = np.asarray(run(trainer, state, steps=39).params["frames"], np.float64)
    assert np.abs(frames @ frames.mT - np.eye(size)).max() < 1e-5


def test_dead_blocks_are_revived_alike_on_any_mesh():
    def with_dead_blocks(mesh, revive):
        trainer, state = begin(mesh, train__revive=revive)
        frames = state.params["frames"].at[5:13].set(np.eye(50)[-2:])
        state = run(trainer, state._replace(params=state.params | {"frames": frames}), 40)
        return np.asarray(trainer.is_dead(state)), np.asarray(state.params["frames"])

    assert with_dead_blocks((1, 1), revive=False)[0][5:13].all()
    (dead, frames), (_, sharded_frames) = with_dead_blocks((1, 1), True), with_dead_blocks((2, 2), True)
    assert not dead.any()
    np.testing.assert_allclose(sharded_frames, frames, atol=1e-3)


def test_restarts_are_counted_and_a_block_that_has_just_restarted_gets_time():
    trainer, state = begin()
    step = 2 * trainer.dead_after_steps
    idle_steps = state.idle_steps.at[:3].set(step)
    state = state._replace(
        step=state.step + step, idle_steps=idle_steps, revived_at=state.revived_at.at[0].set(step - 1)
    )
    state, counts = trainer.callbacks[0].apply(state, Batch(X[:128]), step)
    assert counts == {"restarts": 2}
    assert np.flatnonzero(state.revived_at == step).tolist() == [1, 2]


def test_a_step_towards_another_target_has_the_gradient_of_plain_autodiff():
    trainer, _ = begin(mesh=(2, 2), model__kind="vanilla")
    y = 5 * np.abs(X[:, ::-1]) + 3
    of_x, of_y = fit_normalization(X, 2.5), fit_normalization(y, 2.5)
    state = trainer.initial_state(of_x, of_y)
    x, y = X[:128].copy(), y[:128].copy()
    x[0] = y[1] = 0  # a token is masked for its input or for its target
    mask = of_x.keeps(x) & of_y.keeps(y)

    def plain(params):
        codes = jnp.einsum("gbd,nd->ngb", params["encoder"], of_x.apply(x)) + params["bias"]
        energies = (codes**2).sum(-1)
        is_active = energies >= jnp.sort(energies)[:, -2:-1]
        prediction = jnp.einsum("ng,ngb,gbd->nd", is_active, codes, params["frames"]) + params["offset"]
        return ((of_y.apply(y) - prediction)[mask] ** 2).sum()

    params = jax.device_get(state.params)
    error, expected = jax.device_get(jax.jit(jax.value_and_grad(plain))(params))
    fvu = error / ((y[mask] - y[mask].mean(0)) ** 2).sum() / of_y.scale**2
    assert evaluate_state(trainer, state, x, y).metrics["eval_fvu"] == pytest.approx(fvu, rel=1e-4)

    state, sums = trainer.step(state, jax.device_put(Batch(x, y), trainer.batch_sharding))
    assert int(sums.tokens) == mask.sum() <= 126
    assert float(sums.error) == pytest.approx(error, rel=1e-5)
    expected["frames"] = expected["frames"] - expected["frames"] @ params["frames"].mT @ params["frames"]
    for name, moments in state.moments.items():  # the first momentum is a fifth of the gradient
        assert relative_error(5 * moments.momentum, expected[name]) < 1e-4, name


def test_dead_blocks_restart_along_the_errors_of_the_target():
    trainer, state = begin(model__kind="vanilla")
    y = np.zeros((128, 50), np.float32)
    y[:, -2:] = np.random.default_rng(0).standard_normal((128, 2))
    of_y = fit_normalization(y, 9)
    params = state.params | {"encoder": 0 * state.params["encoder"]}
    state = state._replace(
        step=state.step + 20, idle_steps=state.idle_steps + 20, params=params, target_normalization=of_y
    )
    state, _ = trainer.callbacks[0].apply(state, Batch(X[:128], y), 20)
    assert (state.params["frames"][:, 0, -2:] ** 2).sum(-1).min() > 0.98


def test_a_dictionary_too_large_for_memory_is_refused(planted_file, tmp_path):
    with pytest.raises(BsfError, match="GB on each device"):
        train(small_config(planted_file, model__num_blocks=2**24, model__block_size=48), tmp_path)


def test_evaluation_does_not_depend_on_the_batch_size():
    (small, state), (large, _) = begin(train__batch_size=7), begin(train__batch_size=512)
    assert evaluate_state(small, state, X[:300]).metrics == pytest.approx(
        evaluate_state(large, state, X[:300]).metrics, rel=1e-5
    )


def test_predicting_the_mean_gives_an_fvu_of_one():
    trainer, state = begin()
    silent = state._replace(params=state.params | {"log_gain": state.params["log_gain"] - 30})
    assert evaluate_state(trainer, silent, X).metrics["eval_fvu"] == pytest.approx(1, rel=1e-5)


def test_defaults_follow_the_width_the_batch_and_the_length():
    def derived(width=768, tokens=1e7, batch_size=0):
        return derive_settings(small_config("", train__tokens=tokens, train__batch_size=batch_size), width, 10**9)

    rate = "train.learning_rate"
    assert derived(width=4 * 768)[rate] < derived()[rate] / 2
    assert derived(batch_size=512)[rate] < derived(batch_size=4096)[rate]
    assert derived(tokens=1e9)[rate] < derived()[rate]
    assert derived(tokens=1e9)["train.batch_size"] > derived(tokens=1e5)["train.batch_size"]

import jax
import jax.numpy as jnp
import numpy as np

from bsf_jax.analysis import load_dictionary
from bsf_jax.training import train
from tests.helpers import planted_data, random_frames, relative_error, small_config
from tests.training.test_step import begin


def test_a_run_ends_on_the_weighted_average_of_its_frames_since_their_restart():
    trainer, state = begin(mesh=(1, 4), averaging__samples=128, train__tokens=12 * 128, train__batch_size=128)
    rng = np.random.default_rng(0)
    centre = random_frames(rng, *trainer.sizes.frames_shape)
    history = centre + 0.1 * rng.standard_normal((12, *centre.shape), np.float32)
    for step, frames in enumerate(history, start=1):
        revived_at = jnp.zeros(32, jnp.int32).at[3].set(6 if step >= 6 else 0)
        state = state._replace(step=jnp.int32(step), params=state.params | {"frames": frames}, revived_at=revived_at)
        assert trainer.callbacks[-1].is_due(step, None)
        state, _ = trainer.callbacks[-1].apply(jax.device_put(state, trainer.state_shardings), None, step)

    ages = np.arange(1, 13)[:, None] - 6 * (np.arange(32) == 3)
    weights = (ages - 1).clip(min=0) * (ages - 2)
    q, r = np.linalg.qr(np.einsum("sg,sgbd->gdb", weights, history))
    expected = q.mT * np.sign(np.diagonal(r, axis1=1, axis2=2))[..., None]
    assert relative_error(state.params["frames"], expected) < 1e-5


def test_the_final_metrics_are_those_of_the_averaged_frames(tmp_path):
    x = planted_data(4096)[0]
    np.save(tmp_path / "x.npy", x[:-512])
    np.save(tmp_path / "y.npy", x[-512:])
    config = small_config(tmp_path / "x.npy", "recommended", train__tokens=8192, eval__path=tmp_path / "y.npy")
    result = train(config, tmp_path / "run")
    dictionary, held_out = load_dictionary(tmp_path / "run"), x[-512:]
    held_out = held_out[dictionary.keeps(held_out)]
    error = ((dictionary.decode(dictionary.encode(held_out)) - held_out) ** 2).sum()
    assert abs(error / ((held_out - held_out.mean(0)) ** 2).sum() - result.metrics["eval_fvu"]) < 1e-4


def test_rows_of_zeros_stay_zeros():
    """A warm start from adaptive blocks has such rows."""
    trainer, state = begin(averaging__samples=128)
    frames = np.array(state.params["frames"])
    frames[0] = frames[1, 1] = 0
    state = trainer.callbacks[-1].adopt(state._replace(average_frames=jnp.array(0.5 * frames)))
    np.testing.assert_allclose(state.params["frames"], frames, atol=1e-5)

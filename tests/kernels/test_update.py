import types

import jax
import numpy as np
import pytest

from bsf_jax.config import load_config
from bsf_jax.kernels.choice import Kernels, Sizes
from bsf_jax.training.adaptive import AdaptiveBlocks
from bsf_jax.training.optimizer import BlockMoments, step_frames
from tests.helpers import random_frames, relative_error
from tests.kernels.back_ends import GPU, pallas

BASE = load_config("base")


def kernels_for(platform):
    return pallas(platform, "update") if platform == "gpu" else Kernels(update=platform)


@pytest.mark.parametrize("platform", ["xla", "numba", GPU])
@pytest.mark.parametrize(("size", "width"), [(1, 128), (4, 640), (9, 256)])
def test_the_update_matches_float64_qr(platform, size, width):
    rng, rate = np.random.default_rng(0), np.float32(0.5 / width**0.5)
    frames, power = random_frames(rng, 3, size, width), rng.random(3, np.float32)
    gradient, momentum = rng.standard_normal((2, 3, size, width), np.float32)
    gradient[0] = momentum[0] = power[0] = 0  # a block that was never selected
    kernels = kernels_for(platform)
    found, moments = jax.jit(lambda *a: step_frames(kernels, BASE.optimizer, *a))(
        frames, gradient, BlockMoments(momentum, power), rate
    )

    frames = frames.astype(np.float64)
    tangent = gradient - gradient @ frames.mT @ frames
    momentum = 0.8 * momentum + (1 - 0.8) * tangent
    power = 0.95 * power + (1 - 0.95) * (tangent**2).mean((1, 2))
    q, r = np.linalg.qr((frames - rate * momentum / np.sqrt(power + 1e-30)[:, None, None]).mT)
    assert relative_error(found, q.mT * np.sign(np.diagonal(r, axis1=1, axis2=2))[..., None]) < 1e-5
    assert relative_error(moments.momentum, momentum) < 1e-5
    assert relative_error(moments.second_moment, power) < 1e-5


@pytest.mark.parametrize("platform", ["xla", "numba", GPU])
def test_ordered_rows_each_have_their_own_moment_and_may_turn_inside_their_block(platform):
    rng, rate = np.random.default_rng(0), np.float32(0.05)
    frames, second = random_frames(rng, 3, 4, 256), rng.random((3, 4), np.float32)
    gradient, momentum = rng.standard_normal((2, 3, 4, 256), np.float32)
    kernels = kernels_for(platform)
    settings = load_config("recommended").optimizer
    step = jax.jit(lambda *a: step_frames(kernels, settings, *a))
    found, moments = step(frames, gradient, BlockMoments(momentum, second), rate)

    frames = frames.astype(np.float64)
    tangent = gradient - np.tril(gradient @ frames.mT) @ frames
    second = 0.8 * second + 0.2 * (tangent**2).mean(2)
    move = rate * np.c_[[0.7, 1, 1, 1]] * (momentum + tangent) / 2 / np.sqrt(second)[..., None]
    q, r = np.linalg.qr((frames - move).mT)
    assert relative_error(found, q.mT * np.sign(np.diagonal(r, axis1=1, axis2=2))[..., None]) < 1e-5
    assert relative_error(moments.second_moment, second) < 1e-5


@pytest.mark.parametrize("platform", ["xla", "numba", GPU])
def test_a_row_turns_as_far_in_a_padded_block_as_alone(platform):
    rng, kernels = np.random.default_rng(0), kernels_for(platform)
    frames, gradient = random_frames(rng, 2, 4, 128), rng.standard_normal((2, 4, 128), np.float32)
    frames[0, 1:] = gradient[0, 1:] = 0

    def step(is_adaptive, rows):
        moments = BlockMoments(0 * gradient[rows], np.zeros(len(frames[rows]), np.float32))
        rate = np.float32(0.01)
        if is_adaptive:
            callback = types.SimpleNamespace(trainer=types.SimpleNamespace(sizes=Sizes(2, 4, 128, 1), config=BASE))
            rate = AdaptiveBlocks.frame_rates(callback, types.SimpleNamespace(params={"frames": frames}), rate)
        return jax.jit(lambda *a: step_frames(kernels, BASE.optimizer, *a))(
            frames[rows], gradient[rows], moments, rate
        )[0]

    padded = step(True, np.s_[:])
    assert relative_error(padded[:1, :1], step(False, np.s_[:1, :1])) < 1e-5
    assert relative_error(padded[1:], step(False, np.s_[1:])) < 1e-5


@pytest.mark.parametrize("platform", ["xla", "numba", GPU])
def test_rows_of_zeros_stay_zeros(platform):
    rng, is_used = np.random.default_rng(0), (np.arange(3) < np.array([[0], [2]]))[..., None]
    frames, gradient = random_frames(rng, 2, 3, 128) * is_used, rng.standard_normal((2, 3, 128), np.float32) * is_used
    kernels = kernels_for(platform)
    moments = BlockMoments(0 * gradient, np.zeros(2, np.float32))
    found = np.asarray(
        jax.jit(lambda *a: step_frames(kernels, BASE.optimizer, *a))(frames, gradient, moments, np.float32(0.01))[0]
    )
    np.testing.assert_allclose(found @ found.mT, np.eye(3) * is_used, atol=1e-5)

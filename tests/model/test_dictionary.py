import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bsf_jax.codes import Codes
from bsf_jax.kernels.choice import Kernels, Sizes
from bsf_jax.kinds import KINDS, Rule
from bsf_jax.model import geometry
from bsf_jax.model.selection import Growth
from tests.helpers import float64_forward, new_dictionary, random_frames, relative_error
from tests.kernels.back_ends import GPU, TPU, pallas


def check_against_float64(kernels, mesh, sizes, tokens):
    rng = np.random.default_rng(0)
    dictionary = new_dictionary("grassmannian", sizes, mesh, kernels)
    dictionary.log_gain[...] += 0.3 * rng.standard_normal(sizes.num_blocks, np.float32)
    x = rng.standard_normal((tokens, sizes.width), np.float32)
    x[1] = 0  # every block ties
    frames, log_gain = np.asarray(dictionary.frames[...]), np.asarray(dictionary.log_gain[...])
    blocks, codes, reconstruction = float64_forward(frames, np.exp(log_gain), x, sizes.k)

    def loss(dictionary):
        output = dictionary(x, np.ones(len(x), bool))
        return ((output[0] - x) ** 2).sum(), output

    def plain_loss(frames, log_gain):
        z = jnp.exp(log_gain)[blocks, None] * jnp.einsum("nkbd,nd->nkb", frames[blocks], x)
        return ((jnp.einsum("nkb,nkbd->nd", z, frames[blocks]) - x) ** 2).sum()

    gradients, (found, selection) = jax.jit(jax.grad(loss, has_aux=True))(dictionary)
    np.testing.assert_array_equal(selection.blocks, blocks)
    assert relative_error(selection.energies, (codes**2).sum(-1)) < 1e-5
    assert relative_error(found, reconstruction) < 1e-5
    expected = jax.jit(jax.grad(plain_loss, (0, 1)))(frames, log_gain)
    assert relative_error(gradients.frames[...], expected[0]) < 1e-5
    assert relative_error(gradients.log_gain[...], expected[1]) < 1e-5


@pytest.mark.parametrize("decode", ["dense", "sparse", "numba"])
@pytest.mark.parametrize("mesh", [(1, 1), (4, 1), (1, 4), (2, 2)])
def test_outputs_and_gradients_on_every_mesh(mesh, decode):
    check_against_float64(Kernels(decode=decode), mesh, Sizes(12, 3, 10, 5), tokens=8)  # k exceeds a shard's blocks


@pytest.mark.parametrize("mesh", [(1, 1), (2, 2)])
def test_a_growing_dictionary_selects_by_first_rows_and_adds_up_few_blocks(mesh):
    dictionary = new_dictionary("grassmannian", Sizes(12, 3, 10, 5), mesh, model__gain="none")
    frames, x = np.asarray(dictionary.frames[...]), np.random.default_rng(0).standard_normal((8, 10), np.float32)
    chosen = frames[float64_forward(frames[:, :1], np.ones(12), x, k=2)[0]]
    found = jax.jit(lambda each: each(x, np.ones(8, bool), Growth(later_rows=0.0, slots=2))[0])(dictionary)
    assert relative_error(found, np.einsum("nkbd,nkbe,ne->nd", chosen, chosen, x)) < 1e-5


@pytest.mark.parametrize("kind", [name for name, kind in KINDS.items() if kind.is_trainable and name != "batch_topk"])
@pytest.mark.parametrize("decode", ["sparse", "numba"])
def test_training_reconstructs_as_encode_and_decode_do(kind, decode):
    sizes = Sizes(12, 1 if KINDS[kind].rule.is_sae else 3, 10, 2)
    dictionary = new_dictionary(kind, sizes, (2, 2), Kernels(decode=decode))
    x = 3 * np.random.default_rng(0).standard_normal((8, 10), np.float32)
    fused, plain = jax.jit(lambda each: (each(x, np.ones(8, bool))[0], each.decode(each.encode(x))))(dictionary)
    assert relative_error(fused, plain) < 1e-5


class SumOfMagnitudes(Rule):
    """A rule that no kernel knows."""

    def scores(self, z):
        return abs(z).sum(-1)


@pytest.mark.parametrize("kind", ["grassmannian", "vanilla"])
def test_a_rule_with_no_kernel_is_followed_in_training_and_in_encoding(kind, monkeypatch):
    rule = SumOfMagnitudes()
    monkeypatch.setitem(KINDS, kind, KINDS[kind]._replace(rule=rule))
    dictionary = new_dictionary(kind, Sizes(40, 3, 10, 4), (2, 2), Kernels(decode="sparse"))
    x = np.random.default_rng(0).standard_normal((8, 10), np.float32)
    expected = np.argsort(-rule.scores(np.einsum("gbd,nd->ngb", dictionary.frames[...], x)))[:, :4]
    selection, codes = jax.jit(lambda each: (each(x, np.ones(8, bool))[1], each.encode(x)))(dictionary)
    np.testing.assert_array_equal(selection.active_blocks, expected)
    np.testing.assert_array_equal(np.sort(codes.blocks), np.sort(expected))


@pytest.mark.parametrize("decode", ["sparse", "numba"])
def test_a_loss_term_can_differentiate_the_codes_and_their_decoding(decode):
    dictionary = new_dictionary("vanilla", Sizes(12, 3, 10, 2), (2, 2), Kernels(decode=decode))
    x, mask = np.random.default_rng(0).standard_normal((8, 10), np.float32), np.ones(8, bool)

    def in_two_steps(each):
        blocks = each(x, mask)[1].active_blocks
        return (each.decode(Codes(blocks, each.coordinates(x, blocks))) ** 2).sum()

    found = jax.jit(jax.grad(in_two_steps))(dictionary)
    expected = jax.jit(jax.grad(lambda each: (each(x, mask)[0] ** 2).sum()))(dictionary)
    assert all(relative_error(*pair) < 1e-5 for pair in zip(*map(jax.tree.leaves, (found, expected)), strict=True))


def test_selection_in_pieces():
    check_against_float64(Kernels(decode="sparse"), (1, 1), Sizes(9000, 2, 24, 2), tokens=301)


@pytest.mark.parametrize("platform", [TPU, GPU])
def test_pallas_kernels_inside_the_dictionary(platform):
    kernels = pallas(platform, "select", *(["decode"] if platform == "gpu" else []))
    check_against_float64(kernels, (1, 1), Sizes(6, 2, 10, 2), tokens=4)


@pytest.mark.parametrize(("size", "width"), [(1, 1), (4, 4), (16, 16), (4, 768)])
def test_span_keeps_the_subspace_of_nearly_parallel_rows(size, width):
    rng = np.random.default_rng(0)
    rows = random_frames(rng, 50, 1, width) + 0.01 * rng.standard_normal((50, size, width), np.float32) / width**0.5
    frames = np.asarray(jax.jit(geometry.span)(rows), np.float64)
    assert np.abs(frames @ frames.mT - np.eye(size)).max() < 1e-5
    assert relative_error(rows @ frames.mT @ frames, rows) < 1e-5


@pytest.mark.parametrize("platform", [GPU])
def test_pallas_kernels_inside_an_untied_dictionary(platform):
    x, mask = np.random.default_rng(0).standard_normal((4, 10), np.float32), np.ones(4, bool)
    found, expected = (
        jax.jit(jax.grad(lambda dictionary: ((dictionary(x, mask, Growth(slots=2))[0] - x) ** 2).sum()))(
            new_dictionary("vanilla", Sizes(6, 2, 10, 3), (1, 1), kernels)
        )
        for kernels in (pallas(platform, "decode"), Kernels())
    )
    assert all(relative_error(*pair) < 1e-5 for pair in zip(*map(jax.tree.leaves, (found, expected)), strict=True))

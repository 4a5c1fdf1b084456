import jax
import numpy as np
import pytest
import sae_lens
import torch

from bsf_jax.analysis import load_dictionary
from bsf_jax.kernels.choice import Sizes
from tests.helpers import new_dictionary, relative_error


def saelens_twin(dictionary):
    num_blocks, size, width = dictionary.sizes.frames_shape
    config = sae_lens.BatchTopKTrainingBSFConfig(
        d_in=width, d_sae=num_blocks * size, block_size=size, k=dictionary.sizes.k, rescale_acts_by_decoder_norm=False
    )
    twin = sae_lens.BatchTopKTrainingBSF(config)
    params = {name: torch.tensor(np.asarray(value)) for name, value in dictionary.parameters.items()}
    twin.W_enc.data = params["encoder"].reshape(-1, width).T.contiguous()
    twin.W_dec.data = params["frames"].reshape(-1, width)
    return twin


@pytest.mark.parametrize("mesh", [(1, 1), (2, 2)])
def test_a_batch_is_reconstructed_as_saelens_does_it_and_masked_tokens_take_no_blocks(mesh):
    dictionary = new_dictionary("batch_topk", Sizes(12, 3, 10, 3), mesh)
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((16, 10)) * rng.uniform(0.5, 2, (16, 1))).astype(np.float32)
    mask = np.arange(16) % 4 > 0
    found, selection = jax.jit(lambda each: each(x, mask))(dictionary)
    assert selection.is_active.sum() == 3 * mask.sum() and len(set(selection.is_active.sum(1).tolist())) > 3
    assert relative_error(found[mask], saelens_twin(dictionary)(torch.tensor(x[mask])).detach()) < 1e-5


def test_what_saelens_saves_is_imported_and_goes_back(run, tmp_path):
    theirs = saelens_twin(new_dictionary("batch_topk", Sizes(12, 3, 10, 3)))
    theirs.topk_threshold += 0.4
    theirs.save_inference_model(tmp_path / "theirs")
    x = torch.randn(20, 10, generator=torch.Generator().manual_seed(0))
    expected = sae_lens.SAE.load_from_disk(tmp_path / "theirs")(x).detach()
    ours = load_dictionary(tmp_path / "theirs")
    assert relative_error(ours.decode(ours.encode(x.numpy())), expected) < 1e-5
    assert run("export", tmp_path / "theirs", "--format=saelens", "--out", tmp_path / "back")[0] == 0
    assert relative_error(sae_lens.SAE.load_from_disk(tmp_path / "back")(x).detach(), expected) < 1e-5

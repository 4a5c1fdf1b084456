"""The import of dictionary_learning's SAEs, on files that its own trainers write."""

import importlib.util
import json
import sys
from unittest import mock

import numpy as np
import pytest
import torch

from bsf_jax.analysis import load_dictionary
from bsf_jax.errors import BsfError
from tests.helpers import as_dense, relative_error

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("dictionary_learning"), reason="needs dictionary_learning")

X = 2 * np.random.default_rng(0).standard_normal((50, 12), np.float32) + 1
STEPS = 8
SPARSITY = {"sparsity_warmup_steps": 2}
TOP_K = {"k": 3, "warmup_steps": 1, "threshold_start_step": 1}
TRAINERS = {
    "standard.StandardTrainer": {"warmup_steps": 1, **SPARSITY},
    "standard.StandardTrainerAprilUpdate": {"warmup_steps": 1, **SPARSITY},  # its decoder's rows are not unit vectors
    "gdm.GatedSAETrainer": {"warmup_steps": 1, **SPARSITY},
    "jumprelu.JumpReluTrainer": {"warmup_steps": 1, **SPARSITY},
    "top_k.TopKTrainer": TOP_K,
    "batch_top_k.BatchTopKTrainer": TOP_K,
    "matryoshka_batch_top_k.MatryoshkaBatchTopKTrainer": {"group_fractions": [0.25, 0.75], **TOP_K},
}


@pytest.fixture(scope="module")
def library():
    """It is installed without its dependencies. These are only for collecting activations, and for logging."""
    stand_ins = {name: mock.MagicMock() for name in ("nnsight", "wandb", "datasets", "zstandard")}
    with pytest.MonkeyPatch.context() as patch:
        for name, stand_in in stand_ins.items():
            patch.setitem(sys.modules, name, stand_in)
        import dictionary_learning.training
        import dictionary_learning.utils
    return dictionary_learning


class Buffer(list):
    """Batches of activations, with the config that the library's own buffer would give."""

    config = {"io": "out", "ctx_len": 64}  # noqa: RUF012


def train(library, folder, trainer="top_k.TopKTrainer", **changes):
    module, name = trainer.split(".")
    config = {
        "trainer": getattr(importlib.import_module(f"dictionary_learning.trainers.{module}"), name),
        "steps": STEPS,
        "activation_dim": 12,
        "dict_size": 24,
        "lr": 0.05,
        "layer": 3,
        "lm_name": "EleutherAI/pythia-70m-deduped",
        "submodule_name": "resid_post_layer_3",
        "device": "cpu",
        "seed": 0,
    }
    torch.manual_seed(0)
    batches = Buffer(2 * torch.randn(STEPS, 64, 12) + 1)
    configs = [config | TRAINERS[trainer] | changes]
    library.training.trainSAE(batches, configs, STEPS, save_dir=str(folder), save_steps=[0, 4], device="cpu")
    return folder / "trainer_0"


def assert_same(dictionary, theirs):
    codes = dictionary.encode(X)
    with torch.no_grad():
        assert relative_error(as_dense(codes, 24)[..., 0], theirs.encode(torch.tensor(X))) < 1e-5
        assert relative_error(dictionary.decode(codes), theirs(torch.tensor(X))) < 1e-5


@pytest.mark.parametrize("trainer", TRAINERS)
def test_each_trainers_sae_encodes_as_in_the_library(library, run, tmp_path, trainer):
    folder = train(library, tmp_path, trainer)
    assert run("import", folder, "--out", tmp_path / "ours")[0] == 0
    dictionary = load_dictionary(tmp_path / "ours")
    assert_same(dictionary, library.utils.load_dictionary(str(folder), "cpu")[0])
    assert dictionary.site.describe() == "layer 3 of EleutherAI/pythia-70m-deduped"
    assert dictionary.site.context_length == 64


def test_the_class_that_no_trainer_saves(library, tmp_path):
    theirs = library.dictionary.AutoEncoderNew(12, 24)
    torch.nn.init.normal_(theirs.decoder.bias)
    torch.save(theirs.state_dict(), tmp_path / "ae.pt")
    (tmp_path / "config.json").write_text(json.dumps({"trainer": {"dict_class": "AutoEncoderNew"}}))
    assert_same(load_dictionary(tmp_path), theirs)


def test_a_checkpoint_is_read_once_it_has_a_threshold(library, tmp_path):
    checkpoints = train(library, tmp_path, "batch_top_k.BatchTopKTrainer") / "checkpoints"
    theirs = library.utils.BatchTopKSAE.from_pretrained(checkpoints / "ae_4.pt")
    assert_same(load_dictionary(checkpoints / "ae_4.pt"), theirs)
    with pytest.raises(BsfError, match="no threshold yet"):
        load_dictionary(checkpoints / "ae_0.pt")


@pytest.mark.parametrize(
    ("folder", "name", "kind"),
    [
        ("run", "mlp_out_layer_3", "mlp"),
        ("attn_out_layer3", None, "attention"),
        ("run", None, None),  # `layer` alone does not say what was read
        ("resid_post_layer_3", "my own place", None),
    ],
)
def test_the_site_follows_the_usual_names(library, tmp_path, folder, name, kind):
    site = load_dictionary(train(library, tmp_path / folder, submodule_name=name)).site
    assert (site and site.kind) == kind


def test_a_config_that_is_missing_or_unknown_is_refused(library, tmp_path):
    config = train(library, tmp_path) / "config.json"
    config.write_text(config.read_text().replace("AutoEncoderTopK", "CrossCoder"))
    with pytest.raises(BsfError, match="dict_class='CrossCoder'"):
        load_dictionary(config.parent)
    config.unlink()
    with pytest.raises(BsfError, match=r"config\.json is missing"):
        load_dictionary(config.parent / "ae.pt")

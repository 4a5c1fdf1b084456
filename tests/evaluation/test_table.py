import dataclasses
import json

import numpy as np
import pytest

from bsf_jax import lm
from bsf_jax.analysis import load_dictionary
from bsf_jax.data.harvest import harvest
from bsf_jax.data.sources import open_source
from bsf_jax.data.stream import TextStream
from bsf_jax.encoding.request import Request
from bsf_jax.errors import BsfError
from bsf_jax.evaluation.splice import spliced_losses
from bsf_jax.evaluation.table import Scorer, evaluate
from bsf_jax.exchange.saelens_export import saelens_files
from bsf_jax.formats.files import add_files
from bsf_jax.formats.normalization import Normalization
from bsf_jax.formats.site import Site
from tests.helpers import random_dictionary


def test_it_takes_the_runs_held_out_tokens_at_any_batch_size(run, trained, store):
    tables = []
    for flags in (["--batch-size=7"], ["--batch-size=512", "--data", str(store.folder)]):
        tables.append(json.loads(run("eval", trained, "--refit", "--tokens=512", "--json", *flags)[1]))
    plain, refitted = tables[0]["dictionaries"]
    assert tables[0]["held_out"]
    assert plain["fvu"] == pytest.approx(load_dictionary(trained).metrics["eval_fvu"], rel=0.02)
    assert refitted["fvu"] < plain["fvu"]
    for one, other in zip(*(table["dictionaries"] for table in tables), strict=True):
        assert one.pop("description_parts") == pytest.approx(other.pop("description_parts"), rel=1e-5)
        assert [one.pop(key) for key in ("name", "kind", "refitted")] == [
            other.pop(key) for key in ("name", "kind", "refitted")
        ]
        assert one == pytest.approx(other, rel=1e-5)


def test_a_target_is_scored_and_refitted_from_one_encoding_of_the_input(monkeypatch):
    dictionary = random_dictionary(k=2)
    x, target = np.random.default_rng(0).standard_normal((2, 50, 12), np.float32)
    encoded = []
    monkeypatch.setattr(
        "bsf_jax.evaluation.table.MeshEncoder", lambda *_: lambda x: encoded.append(x) or dictionary.encode(x)
    )
    scorer = Scorer(dictionary, refit=True, batch_size=64)
    scorer.add(x, target)
    assert len(encoded) == 1
    own = dictionary.encode(x)
    for tally, codes in zip(scorer.tallies.values(), (own, dictionary.refit(target, own)), strict=True):
        expected = np.square(target - dictionary.decode(codes)).mean(0).sum() / target.var(0).sum()
        assert tally.metrics()["fvu"] == pytest.approx(expected, rel=1e-4)


@pytest.fixture(scope="module")
def windows(tiny_gpt2, texts, tmp_path_factory):
    """A store of whole windows, and the same tokens as SAELens takes them."""
    import datasets

    folder, model = tmp_path_factory.mktemp("windows"), lm.load(tiny_gpt2[0])
    (folder / "a.txt").write_text(" ".join(texts)[::-1])  # no dictionary was trained on it
    store = harvest(TextStream(model, 1, [folder / "a.txt"], 31 * 64, 32), folder / "store")
    tokens = np.pad(store.read(np.arange(64), "token_ids").reshape(64, 31), ((0, 0), (1, 0)))
    return store, datasets.Dataset.from_dict({"input_ids": tokens.tolist()})


@pytest.mark.parametrize("kind", ["grassmannian", "jumprelu_sae"])
def test_it_agrees_with_saelens(kind, tiny_gpt2, windows, trained, tmp_path):
    import sae_lens
    from sae_lens import evals
    from sae_lens.load_model import load_model
    from sae_lens.training.activation_scaler import ActivationScaler

    (store, tokens), dictionary = windows, load_dictionary(trained)
    if kind != "grassmannian":
        dictionary = dataclasses.replace(random_dictionary(kind, width=32), site=dictionary.site)
    add_files(tmp_path, saelens_files(dictionary))
    sae, model = sae_lens.SAE.load_from_disk(tmp_path), load_model("AutoModelForCausalLM", str(tiny_gpt2[0]), "cpu")
    sae.cfg.metadata.hook_name = "transformer.h.1"
    source = sae_lens.ActivationsStore.from_sae(model, sae, tokens, store_batch_size_prompts=64, streaming=False)
    wanted = dict.fromkeys(
        ("compute_kl", "compute_ce_loss", "compute_sparsity_metrics", "compute_variance_metrics"), True
    )
    config = evals.EvalConfig(n_eval_reconstruction_batches=1, **wanted)
    groups = evals.run_evals(sae, source, model, ActivationScaler(), config)[0]
    theirs = {name: value for group in groups.values() for name, value in group.items()}
    (ours,) = evaluate({"": dictionary}, Request([str(store.folder)]))["dictionaries"]
    assert ours["fvu"] == pytest.approx(1 - theirs["explained_variance"], rel=2e-3)  # a store rounds to bfloat16
    assert ours["active_latents"] == pytest.approx(theirs["l0"], rel=5e-3)
    assert ours["clean_loss"] == pytest.approx(theirs["ce_loss_without_sae"], rel=1e-5)
    assert ours["clean_loss"] + ours["loss_rise"] == pytest.approx(theirs["ce_loss_with_sae"], rel=1e-5)
    assert ours["recovered"] == pytest.approx(theirs["ce_loss_score"], rel=1e-3)
    assert ours["kl"] == pytest.approx(theirs["kl_div_with_sae"], rel=1e-4)


def test_a_splice_reads_one_place_and_writes_another(tiny_gpt2):
    import torch

    folder, reference = tiny_gpt2
    ids = np.pad(np.random.default_rng(0).integers(1, 300, (3, 15)), ((0, 0), (1, 0)))
    layers = reference.transformer.h
    read = []

    def write(_module, _inputs, own):
        return torch.cat([own[:, :1], 20 * read[0][:, 1:]], dim=1)

    with (
        layers[0].register_forward_hook(lambda *call: read.append(call[2])),
        layers[1].mlp.register_forward_hook(write),
    ):
        logits = reference(torch.tensor(ids)).logits
    expected = torch.nn.functional.cross_entropy(logits[:, 1:-1].mT, torch.tensor(ids[:, 2:])).item()
    mask = Normalization(np.zeros(32, np.float32), np.float32(1), np.float32(np.inf))
    windows = ids[:, 1:].ravel(), np.full(3, 15)
    (found,) = spliced_losses(
        lm.load(folder), Site("", "", 0, 16), *windows, mask, [lambda x, _: [20 * x]], lm.Place(1, "mlp")
    )
    assert abs(found["loss_rise"]) > 1e-3
    assert found["clean_loss"] + found["loss_rise"] == pytest.approx(expected, abs=1e-5)


def test_a_cache_that_saelens_wrote(tiny_gpt2, windows, tmp_path):
    import sae_lens

    store, tokens = windows
    config = sae_lens.CacheActivationsRunnerConfig(
        dataset_path="",
        buffer_size_gb=2e-5,
        model_name=str(tiny_gpt2[0]),
        model_class_name="AutoModelForCausalLM",
        hook_name="transformer.h.1",
        **{"model_batch_size": 4, "d_in": 32, "training_tokens": 256, "context_size": 32, "shuffle": False},
        new_cached_activations_path=str(tmp_path),
    )
    sae_lens.CacheActivationsRunner(config, tokens).run()
    rows = open_source([tmp_path]).read(np.arange(2)).reshape(8, 32, 32)
    assert not rows[:, 0].any()
    np.testing.assert_allclose(rows[:, 1:].reshape(-1, 32), store.read(np.arange(8)).astype("f"), rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize(
    "change",
    [{"layer": 2}, {"revision": "other", "fingerprint": "other"}, {"revision": "", "model": "other/model"}, None],
)
def test_other_activations_are_refused(trained, store, change):
    dictionary = load_dictionary(trained)
    other = dataclasses.replace(dictionary, site=dataclasses.replace(dictionary.site, **change or {}))
    with pytest.raises(BsfError, match="second reads layer" if change else "second has width 12"):
        evaluate(
            {"first": dictionary, "second": other if change else random_dictionary()}, Request([str(store.folder)])
        )

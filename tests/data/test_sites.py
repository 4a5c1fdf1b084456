"""The MLP's and the attention's output, and arrays that say where they were taken."""

import json

import numpy as np
import pytest
import torch

from bsf_jax import left_out, lm
from bsf_jax.analysis import load_codes, load_dictionary
from bsf_jax.data.inputs import open_inputs
from bsf_jax.data.stream import TextStream
from bsf_jax.encoding.texts import with_residuals
from bsf_jax.errors import BsfError
from bsf_jax.evaluation.splice import spliced_losses
from bsf_jax.formats.documents import unpack
from bsf_jax.formats.normalization import Normalization
from bsf_jax.formats.site import Site
from bsf_jax.formats.store import Store
from tests.commands import train_flags
from tests.helpers import small_config, worst_token_error
from tests.readers.test_arrays import SAVERS, save_feather


def run_hooked(reference, token_ids, site, change=lambda x: x):
    """Returns what layer 1's sublayer gives in transformers, and the logits once `change` has replaced that."""
    seen = []

    def hook(_module, _inputs, output):
        seen.append(output if site == "mlp" else output[0])
        return change(seen[0]) if site == "mlp" else (change(seen[0]), *output[1:])

    layer = reference.transformer.h[1]
    with (layer.mlp if site == "mlp" else layer.attn).register_forward_hook(hook), torch.no_grad():
        logits = reference(torch.as_tensor(np.asarray(token_ids)).long()).logits
    return seen[0].numpy(), logits


def test_a_site_goes_from_a_harvest_to_codes(run, tiny_gpt2, text_file, store, trained, tmp_path):
    harvest = "harvest", f"--model={tiny_gpt2[0]}", "--layer=1", f"--text={text_file}", "--tokens=1e5"
    harvest += "--context-length=32", f"--out={tmp_path / 'store'}"
    assert run(*harvest, "--site=mlp")[0] == 0
    mlp_store = Store(tmp_path / "store")
    window = np.array([3])
    expected, _ = run_hooked(tiny_gpt2[1], [[0, *mlp_store.read(window, "token_ids")]], "mlp")
    assert worst_token_error(mlp_store.read(window).astype(np.float32), expected[0, 1:]) < 5e-3
    code, _, errors = run(*harvest)
    assert code == 2 and "site: was 'mlp'" in errors

    streamed = {"data__model": tiny_gpt2[0], "data__layer": 1, "data__text": text_file, "data__context_length": 32}
    assert run("train", *train_flags("", tmp_path / "run", **streamed, data__site="mlp", train__tokens=1024))[0] == 0
    dictionary = load_dictionary(tmp_path / "run")
    assert dictionary.site == mlp_store.contents.site
    # The mean was taken from the batches that the devices buffered.
    rows = mlp_store.read(np.arange(len(mlp_store.layout.window_edges) - 1)).astype(np.float32)
    assert np.linalg.norm(dictionary.normalization.mean - rows.mean(0)) < 0.2 * np.linalg.norm(rows.std(0))

    assert run("encode", tmp_path / "run", f"--data={mlp_store.folder}", f"--out={tmp_path / 'codes'}")[0] == 0
    again = with_residuals(load_codes(tmp_path / "codes"), lambda: lm.load(tiny_gpt2[0]))
    assert worst_token_error(again.residuals(np.arange(0, 90, 9)), rows[:90:9]) < 1e-2
    for name, data in ((tmp_path / "run", store.folder), (trained, mlp_store.folder)):
        code, _, errors = run("eval", name, f"--data={data}")
        assert code == 2 and "the MLP output of layer 1" in errors


@pytest.mark.parametrize("site", ["mlp", "attention"])
def test_the_spliced_loss_at_a_sublayer(tiny_gpt2, site):
    ids = np.random.default_rng(0).integers(1, 300, (3, 16))
    ids[:, 0] = 0

    def loss(factor):
        factors = torch.tensor([1] + [factor] * 15)[:, None]
        _, logits = run_hooked(tiny_gpt2[1], ids, site, lambda x: factors * x)
        return torch.nn.functional.cross_entropy(logits[:, 1:-1].mT, torch.tensor(ids[:, 2:])).item()

    mask = Normalization(np.zeros(32, np.float32), np.float32(1), np.float32(np.inf))
    where = Site("", "", 1, 16, kind=site)
    (found,) = spliced_losses(
        lm.load(tiny_gpt2[0]), where, ids[:, 1:].ravel(), np.full(3, 15), mask, [lambda x, _: [3 * x]]
    )
    assert found["loss_rise"] == pytest.approx(loss(3) - loss(1), abs=1e-5)
    assert found["recovered"] == pytest.approx((loss(0) - loss(3)) / (loss(0) - loss(1)), rel=1e-2)


def test_a_header_without_a_site_is_of_the_residual_stream():
    released = {"model": "a/b", "revision": "c", "layer": 2, "context_length": 8, "compute_dtype": "float32"}
    assert Site.from_header(released).identity() == released
    mlp = Site.from_header(released | {"site": "mlp"})
    assert Site.from_header(mlp.to_header()) == Site.from_header(mlp.identity()) == mlp
    assert not mlp.matches(Site.from_header(released))


@pytest.fixture(scope="module")
def cache(tiny_gpt2, texts):
    """What a user saves from transformers: padded sequences that open with BOS, and an MLP's output."""
    tokenizer = lm.load(tiny_gpt2[0]).repository.tokenizer
    sequences = [[0, *ids[:31]] for ids in tokenizer(texts)["input_ids"]]
    ids = np.array([row + [0] * (32 - len(row)) for row in sequences])
    mask = np.arange(32) < np.array([[len(row)] for row in sequences])
    x, _ = run_hooked(tiny_gpt2[1], ids, "mlp")
    return {"blocks.1.hook_mlp_out": x, "token_ids": ids, "attention_mask": mask.astype(int)}


def source_of(path, earlier=None, **settings):
    return open_inputs(small_config(path, **settings), earlier or {}).training.source


@pytest.mark.parametrize(("name", "save"), SAVERS)
def test_arrays_with_token_ids_are_read_as_text(tiny_gpt2, texts, cache, tmp_path, name, save):
    for part, sequences in enumerate([slice(0, 9), slice(9, 20)]):
        save(tmp_path / f"{part}{name}", {key: array[sequences] for key, array in cache.items()})
    with left_out.collecting() as omissions:
        source = source_of(tmp_path, data__model=tiny_gpt2[0])
    assert (source.site.layer, source.site.kind, source.site.context_length) == (1, "mlp", 32)
    is_text = (cache["attention_mask"][:20] == 1) & (np.arange(32) > 0)
    windows = np.arange(20)
    np.testing.assert_array_equal(source.read(windows), cache["blocks.1.hook_mlp_out"][:20][is_text])
    np.testing.assert_array_equal(source.read(windows, "token_ids"), cache["token_ids"][:20][is_text])
    assert [(each.count, each.unit) for each in omissions] == [((~is_text).sum(), "row")]
    for text, packed in zip(texts, source.packed_documents(windows), strict=False):
        assert text.startswith(unpack(packed).document.text)


def test_flat_arrays_are_cut_at_bos_and_into_windows(tiny_gpt2, tmp_path):
    ids = np.array([5, 6, 0, *range(10, 20), 0, 0, 7])
    x = np.random.default_rng(0).standard_normal((len(ids), 32), np.float32)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "x.token_ids.npy", ids)
    source = source_of(tmp_path / "*.npy", data__model=tiny_gpt2[0], data__layer=0, data__context_length=8)
    assert np.diff(source.chunk_edges).tolist() == [2, 7, 3, 1]
    np.testing.assert_array_equal(source.read(np.arange(4)), x[ids != 0])


def test_arrays_with_token_ids_are_analysed_like_a_store(run, tiny_gpt2, texts, cache, tmp_path):
    save_feather(tmp_path / "cache.arrow", cache)
    flags = train_flags(tmp_path / "cache.arrow", tmp_path / "run", data__model=tiny_gpt2[0], train__tokens=1024)
    assert run("train", *flags)[0] == 0
    assert run("train", *flags)[0] == 0
    result = json.loads(run("eval", tmp_path / "run", "--json", "--splice-tokens=64")[1])
    assert result["held_out"] and result["dictionaries"][0]["kl"] > 0

    assert run("encode", tmp_path / "run", f"--data={tmp_path / 'cache.arrow'}", f"--out={tmp_path / 'codes'}")[0] == 0
    encoded = with_residuals(load_codes(tmp_path / "codes"), lambda: lm.load(tiny_gpt2[0]))
    assert texts[7].startswith(encoded.documents[7].text)
    rows = np.arange(0, 900, 90)
    saved = cache["blocks.1.hook_mlp_out"][encoded.codes.document_ids[rows], encoded.codes.positions[rows]]
    assert worst_token_error(encoded.residuals(rows), saved) < 5e-3

    np.savez(tmp_path / "other.npz", **{"blocks.1.hook_attn_out": cache["blocks.1.hook_mlp_out"]})
    code, _, errors = run("eval", tmp_path / "run", f"--data={tmp_path / 'other.npz'}")
    assert code == 2 and "the attention output of layer 1" in errors


def test_the_training_data_of_arrays_is_recognised_as_text(tiny_gpt2, text_file, cache, tmp_path):
    np.savez(tmp_path / "x.npz", **cache)
    inputs = open_inputs(small_config(tmp_path, data__model=tiny_gpt2[0]), {})
    rest = TextStream(lm.load(tiny_gpt2[0]), 1, [text_file], 10**6, 32, trained_on=inputs.trained_on.hashes)
    # A text that was cut short is not known again by 31 tokens.
    is_whole = cache["attention_mask"][: len(inputs.training.chunks), -1] == 0
    assert 0 < is_whole.sum() <= 150 - len(rest.layout.document_ids) <= len(inputs.training.chunks)


def test_arrays_without_token_ids_say_their_site_offline(planted_file):
    source = source_of(planted_file, data__model="no/such-model", data__layer=4, data__site="attention")
    assert source.site.describe() == "the attention output of layer 4 of no/such-model"
    assert Site.from_header(source.identity) == source.site


def test_a_run_that_began_with_no_site_keeps_its_data(tiny_gpt2, cache, tmp_path):
    np.savez(tmp_path / "x.npz", **cache)
    identity = source_of(tmp_path, {"data": {"checksum": ""}}, data__model=tiny_gpt2[0]).identity
    assert identity.keys() == {"files", "tokens", "width", "checksum"}


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"token_ids": np.full((150, 32), 9999)}, {}, "another tokenizer"),
        ({"token_ids": np.ones((150, 31), int)}, {}, r"token ids of shape \(150, 31\)"),
        (
            {"token_ids": np.zeros((150, 32), int), "attention_mask": np.zeros((150, 32), int)},
            {},
            "delimiters or padding",
        ),
        ({"blocks.1.hook_mlp_out": np.ones((150, 32, 8))}, {}, "has width 32"),
        ({}, {"data__layer": 2}, "says layer 1 and the mlp site"),
        ({}, {"data__site": "attention"}, "says layer 1 and the mlp site"),
        ({"activations": np.ones((150, 32, 32))}, {}, "set data.layer too"),
    ],
)
def test_arrays_that_do_not_fit_their_site_are_refused(tiny_gpt2, cache, tmp_path, change, settings, message):
    np.savez(tmp_path / "x.npz", **(cache | change))
    with pytest.raises(BsfError, match=message):
        source_of(tmp_path, data__model=tiny_gpt2[0], **settings)

import numpy as np
import pytest
from jax.sharding import NamedSharding

from bsf_jax import lm
from bsf_jax.data.harvest import harvest_layers
from bsf_jax.data.held_out import check_separate, hold_out, read_held_out
from bsf_jax.data.order import Order
from bsf_jax.data.pipeline import batches
from bsf_jax.data.sources import StoreSource, open_source, whole
from bsf_jax.data.stream import TextStream
from bsf_jax.devices.mesh import BY_TOKEN, make_mesh
from bsf_jax.errors import BsfError


def read_places(sources, steps, mesh=(1, 1)):
    """Returns the batches as [places, steps, B, d]."""
    split, sharding = whole(sources[0]), NamedSharding(make_mesh(4, *mesh), BY_TOKEN)
    found = batches(sources, split.chunks, Order(split.chunk_lengths, 0, 64, 1000), steps, sharding)
    return np.array(list(found), np.float32).swapaxes(0, 1)


def read(source, steps, mesh=(1, 1)):
    return read_places([source], steps, mesh)[0]


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_several_places_get_the_batches_of_each_alone_from_one_pass(backend, tiny_gpt2, text_file, monkeypatch):
    model = lm.load(tiny_gpt2[0], backend=backend)
    passes, run = [], model.run
    monkeypatch.setattr(model, "run", lambda *arguments: passes.append(1) or run(*arguments))
    places = [(1, "residual"), (0, "mlp")]
    streams = [TextStream(model, layer, [text_file], 2000, 32, site=site) for layer, site in places]
    together = read_places([streams[0].at(*place) for place in places], range(10, 20), mesh=(2, 2))
    passes_together = len(passes)
    for found, stream in zip(together, streams, strict=True):
        np.testing.assert_array_equal(found, read(stream, range(10, 20), mesh=(2, 2)))
    assert len(passes) == 3 * passes_together


def test_several_stores_get_the_batches_of_each_alone(stream, tmp_path):
    sources = list(map(StoreSource, harvest_layers(stream, {0: tmp_path / "0", 1: tmp_path / "1"})))
    for found, source in zip(read_places(sources, range(80)), sources, strict=True):
        np.testing.assert_array_equal(found, read(source, range(80)))


def test_a_stream_gives_the_batches_of_its_store(stream, store):
    np.testing.assert_allclose(read(stream, range(20)), read(StoreSource(store), range(20)), rtol=2**-7)


def test_batches_do_not_depend_on_the_first_step_or_the_mesh(planted_file):
    source = open_source([planted_file])
    everything = read(source, range(150))
    assert everything.shape == (150, 64, 48)
    np.testing.assert_array_equal(read(source, range(37, 141), mesh=(2, 2)), everything[37:141])


def test_an_epoch_of_arrays_has_every_row_but_those_held_out(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(6400, dtype=np.float32).repeat(2).reshape(-1, 2))
    training, evaluation = hold_out(open_source([tmp_path]), 640)
    order = Order(training.chunk_lengths, 0, 64, 1000)
    sharding = NamedSharding(make_mesh(4, 1, 1), BY_TOKEN)
    epoch = (x for (x,) in batches([training.source], training.chunks, order, range(order.steps_per_epoch), sharding))
    rows = np.concatenate([*epoch, read_held_out(evaluation, 640)])
    assert sorted(rows[:, 0]) == list(range(6400))


@pytest.mark.parametrize("tokens", [1, 200, 10**6])
def test_held_out_documents_are_not_trained_on(store, tokens):
    training, evaluation = hold_out(StoreSource(store), tokens)
    ids = [set(store.read(split.chunks, "document_ids")) for split in (training, evaluation)]
    assert not ids[0] & ids[1]
    assert training.tokens + evaluation.tokens == store.contents.tokens
    assert min(tokens, store.contents.tokens / 10) <= evaluation.tokens < store.contents.tokens / 7
    held_out = read_held_out(evaluation, tokens)
    assert len(held_out) == min(tokens, evaluation.tokens)


def test_copies_of_a_document_stay_on_one_side(tiny_gpt2, texts, tmp_path):
    for i in range(40):
        (tmp_path / f"{i}.txt").write_text(texts[i % 4])
    stream = TextStream(lm.load(tiny_gpt2[0]), 0, [tmp_path], 10**6, 32)
    _, evaluation = hold_out(stream, 1)
    rows = np.arange(stream.contents.tokens - evaluation.tokens, stream.contents.tokens)
    assert len(np.unique(stream.layout.documents_at(rows))) == 10


def test_evaluation_data_that_overlaps_or_differs_is_refused(stream, store, planted_file):
    with pytest.raises(BsfError, match="shares 150"):
        check_separate(stream, StoreSource(store))
    with pytest.raises(BsfError, match="width 48"):
        check_separate(StoreSource(store), open_source([planted_file]))

import numpy as np
import pytest
from jax.sharding import NamedSharding

from bsf_jax.data.held_out import check_separate, hold_out, read_held_out
from bsf_jax.data.order import Order
from bsf_jax.data.pipeline import batches
from bsf_jax.data.sources import TextSource, open_source, whole
from bsf_jax.data.stream import TextStream
from bsf_jax.devices.mesh import BY_TOKEN, make_mesh
from bsf_jax.errors import BsfError


def read(source, steps, mesh=(1, 1)):
    split, sharding = whole(source), NamedSharding(make_mesh(4, *mesh), BY_TOKEN)
    return np.array(list(batches(split, Order(split.chunk_lengths, 0, 64, 1000), steps, sharding)), np.float32)


def test_a_stream_gives_the_batches_of_its_store(stream, store):
    np.testing.assert_allclose(read(TextSource(stream), range(20)), read(TextSource(store), range(20)), rtol=2**-7)


def test_batches_do_not_depend_on_the_first_step_or_the_mesh(planted_file):
    source = open_source([planted_file])
    everything = read(source, range(150))
    assert everything.shape == (150, 64, 48)
    np.testing.assert_array_equal(read(source, range(37, 141), mesh=(2, 2)), everything[37:141])


def test_an_epoch_of_arrays_has_every_row_but_those_held_out(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(6400, dtype=np.float32).repeat(2).reshape(-1, 2))
    training, evaluation = hold_out(open_source([tmp_path]), 640)
    order = Order(training.chunk_lengths, 0, 64, 1000)
    epoch = batches(training, order, range(order.steps_per_epoch), NamedSharding(make_mesh(4, 1, 1), BY_TOKEN))
    rows = np.concatenate([*epoch, read_held_out(evaluation, 640).activations])
    assert sorted(rows[:, 0]) == list(range(6400))


@pytest.mark.parametrize("tokens", [1, 200, 10**6])
def test_held_out_documents_are_not_trained_on(store, tokens):
    training, evaluation = hold_out(TextSource(store), tokens)
    ids = [set(store.read(split.chunks, "document_ids")) for split in (training, evaluation)]
    assert not ids[0] & ids[1]
    assert training.tokens + evaluation.tokens == store.contents.tokens
    assert min(tokens, store.contents.tokens / 10) <= evaluation.tokens < store.contents.tokens / 7
    held_out = read_held_out(evaluation, tokens)
    assert len(held_out.activations) == len(held_out.token_ids) == min(tokens, evaluation.tokens)


def test_copies_of_a_document_stay_on_one_side(tiny_gpt2, texts, tmp_path):
    from bsf_jax import lm

    for i in range(40):
        (tmp_path / f"{i}.txt").write_text(texts[i % 4])
    stream = TextStream(lm.load(tiny_gpt2[0]), 0, [tmp_path], 10**6, 32)
    _, evaluation = hold_out(TextSource(stream), 1)
    rows = np.arange(stream.contents.tokens - evaluation.tokens, stream.contents.tokens)
    assert len(np.unique(stream.layout.documents_at(rows))) == 10


def test_evaluation_data_that_overlaps_or_differs_is_refused(stream, store, planted_file):
    with pytest.raises(BsfError, match="shares 150"):
        check_separate(TextSource(stream), TextSource(store))
    with pytest.raises(BsfError, match="width 48"):
        check_separate(TextSource(store), open_source([planted_file]))

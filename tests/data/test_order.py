import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bsf_jax.data.order import Order
from bsf_jax.formats.windows import edges_of, ranges

SHAPES = {
    "lengths": st.lists(st.integers(1, 40), min_size=24, max_size=60).map(np.array),
    "seed": st.integers(0, 100),
    "batch_size": st.integers(1, 24),
    "buffer_tokens": st.integers(1, 400),
}


def token_ids(order, lengths, step, rows=slice(None)):
    """The batch of a source whose every row holds its own number."""
    index, edges = order.buffer_at(step), edges_of(lengths)
    buffer = order.buffer(index, rows)
    return ranges(edges[buffer.chunks], edges[buffer.chunks + 1])[buffer.picks[step - order.first_step(index)]]


@given(**SHAPES, run_tokens=st.integers(1, 200))
def test_an_epoch_repeats_no_token_and_drops_less_than_a_batch(lengths, seed, batch_size, buffer_tokens, run_tokens):
    order = Order(lengths, seed, batch_size, buffer_tokens, run_tokens)
    for epoch in range(2):
        steps = range(epoch * order.steps_per_epoch, (epoch + 1) * order.steps_per_epoch)
        seen = np.concatenate([token_ids(order, lengths, step) for step in steps])
        assert len(np.unique(seen)) == len(seen) > lengths.sum() - batch_size


@given(**SHAPES, hosts=st.integers(1, 4), step=st.integers(0, 500), reuse=st.integers(1, 3))
def test_a_batch_is_the_same_for_any_number_of_hosts(lengths, seed, batch_size, buffer_tokens, hosts, step, reuse):
    whole = token_ids(Order(lengths, seed, batch_size, buffer_tokens, reuse=reuse), lengths, step)
    for rows in filter(len, np.array_split(np.random.default_rng(seed).permutation(batch_size), hosts)):
        part = token_ids(Order(lengths, seed, batch_size, buffer_tokens, reuse=reuse), lengths, step, rows)
        assert part.tolist() == whole[rows].tolist()


def test_each_use_of_a_buffer_serves_all_of_its_tokens_in_new_batches():
    lengths = np.full(100, 31)
    order = Order(lengths, 0, 64, 1024, reuse=3, most_tokens=2048)
    assert order.steps_per_epoch == 96
    ids = np.array([token_ids(order, lengths, step) for step in range(96)])
    by_use = np.sort(ids.reshape(2, 3, 1024))
    assert (by_use == by_use[:, :1]).all() and len(np.unique(ids)) == 2048
    shared = (ids[:, None] == ids[None]).sum(2) - 64 * np.eye(96)
    assert shared.max() < 16  # by chance, two batches of one buffer share 4 of their 64 tokens


def test_a_host_reads_only_its_share():
    order = Order(np.full(10000, 127), 0, 4096, 131072, reuse=4)
    assert len(order.buffer(3, slice(1024, 2048)).chunks) <= len(order.buffer(3).chunks) / 4 + 2


def test_batches_mix_documents_and_positions():
    lengths = np.full(8000, 127)
    order = Order(lengths, 0, 512, 131072)
    for step in (0, 1, 700):
        ids = token_ids(order, lengths, step)
        assert len(np.unique(ids // 1270)) > 350  # of 800 documents; independent draws would reach about 378
        assert len(np.unique(ids % 127)) > 115
    assert token_ids(Order(lengths, 1, 512, 131072), lengths, 0).tolist() != token_ids(order, lengths, 0).tolist()
    assert token_ids(order, lengths, order.steps_per_epoch).tolist() != token_ids(order, lengths, 0).tolist()


def test_a_few_batches_reach_all_over_a_buffer_that_has_more_chunks_than_they_have_rows():
    lengths = np.full(1024, 128)
    order = Order(lengths, 0, 128, 131072)
    chunks = np.concatenate([token_ids(order, lengths, step) for step in range(16)]) // 128
    assert len(np.unique(chunks)) > 850  # independent draws would reach about 885

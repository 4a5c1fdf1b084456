"""How many of the positions that accelerators run hold a token of the text. It is counted, so it needs no device."""

import numpy as np

from benchmarks.common import LARGE
from bsf_jax.data.harvest import default_shard_tokens, shards_per_group
from bsf_jax.data.order import Order
from bsf_jax.data.passes import Capacity, pack
from bsf_jax.formats.site import Delimiters
from bsf_jax.formats.windows import Layout, edges_of
from bsf_jax.training.defaults import derive_settings

_DEVICES_OF_A_HOST = 8
_TOKENS = 10**9
_CHAT_TOKENS = 70


def useful_shares(document_lengths, context, devices, most=4):
    """For a harvest and a stream of a billion tokens of such documents: the first host's first `most` captures."""
    ids = np.arange(len(document_lengths))
    lengths = np.diff(Layout(ids, ids, edges_of(document_lengths), context).window_edges)
    capacity = Capacity.of("gpu", min(devices, _DEVICES_OF_A_HOST))

    def positions_run(lengths):
        return sum(
            each.rows.size for each in pack(np.zeros(lengths.sum(), int), lengths, Delimiters((0,)), context, capacity)
        )

    windows_per_shard = max(1, default_shard_tokens(_TOKENS, LARGE.d) // context)
    group = windows_per_shard * shards_per_group(windows_per_shard * lengths.mean(), capacity)
    groups = np.resize(lengths, (most, group))

    streamed = {"data.text": "any", "data.context_length": context, "train.tokens": _TOKENS}
    shuffle_tokens = derive_settings(LARGE.config(**streamed), LARGE.d, _TOKENS)["data.shuffle_tokens"]
    lengths = np.tile(lengths, 1 + 32 * shuffle_tokens // lengths.sum())
    order = Order(lengths, 0, LARGE.B, shuffle_tokens)
    buffers = [order.buffer(index, slice(LARGE.B * capacity.devices // devices)) for index in range(most)]
    streamed_positions = sum(positions_run(lengths[buffer.chunks]) for buffer in buffers)
    return {
        "harvest": float(groups.sum() / sum(map(positions_run, groups))),
        "stream": sum(buffer.picks.size for buffer in buffers) / streamed_positions,
    }


def run(arguments):
    from bsf_jax import lm
    from bsf_jax.data.stream import TextStream

    stream = TextStream(lm.load("openai-community/gpt2"), 0, arguments.text, 10**7)
    chats = 1 + np.random.default_rng(0).lognormal(np.log(_CHAT_TOKENS), 0.6, 50_000).astype(int)
    for name, lengths in (("text", np.diff(stream.layout.document_edges)), ("short chats", chats)):
        for context in (128, 1024):
            for devices in (1, 8, 64):
                setting = {"documents": name, "context": context, "devices": devices}
                yield setting | useful_shares(lengths, context, devices)

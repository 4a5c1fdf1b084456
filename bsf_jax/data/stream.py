"""Activations computed on demand by the language model."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int
from tqdm import tqdm

from bsf_jax.data.corpus import tokenize
from bsf_jax.errors import BsfError
from bsf_jax.formats import store
from bsf_jax.formats.paths import PathLike
from bsf_jax.formats.shard import DTYPE
from bsf_jax.formats.site import Site
from bsf_jax.formats.text import Document, find_text_files, read_documents
from bsf_jax.formats.windows import edges_of, ranges
from bsf_jax.lm import LanguageModel

MAX_TOKENS = 2**32  # their ids are held in memory
_SHORTEST_PADDED_WINDOW = 16


class Stream:
    """The rows that a harvest of the same text would store, with nothing on disk."""

    def __init__(
        self,
        model: LanguageModel,
        layer: int,
        text: Sequence[PathLike],
        max_tokens: int,
        context_length: int = 128,
        text_field: str = "text",
    ):
        if not 0 < max_tokens <= MAX_TOKENS:
            raise BsfError(f"A harvest or stream takes from 1 to {MAX_TOKENS:,} tokens, not {max_tokens:,}.")
        if context_length < 2:
            raise BsfError(f"The context length must be at least 2, for BOS and one token, not {context_length}.")
        model.check_site(layer, context_length)
        self._model, self._files, self._text_field = model, find_text_files(text), text_field
        self._tokenizer = model.repository.tokenizer
        self._bos = _opening_token(self._tokenizer)
        corpus = tokenize(self.documents(), self._tokenizer, max_tokens, context_length)
        self.layout, self._token_ids = corpus.layout, corpus.token_ids
        site = Site(model.repository.name, model.repository.revision, layer, context_length)
        self.contents = store.Contents(
            site, model.architecture.width, len(self._token_ids), corpus.digest(), model.dtype
        )

    def documents(self) -> Iterator[Document]:
        return read_documents(self._files, self._text_field)

    def vocabulary(self) -> list[str]:
        return self._tokenizer.batch_decode([[i] for i in range(len(self._tokenizer))])

    def read(self, windows: Int[np.ndarray, " n"], name: str = "activations") -> np.ndarray:
        """The `activations` or `token_ids` of some windows, in the order given."""
        starts, stops = self.layout.window_edges[windows], self.layout.window_edges[windows + 1]
        token_ids = self._token_ids[ranges(starts, stops)]
        return token_ids if name == "token_ids" else self._capture(token_ids, stops - starts)

    def _capture(self, token_ids: Int[np.ndarray, " N"], lengths: Int[np.ndarray, " n"]) -> Float[np.ndarray, "N d"]:
        site, edges = self.contents.site, edges_of(lengths)
        activations = np.empty((len(token_ids), self.contents.width), DTYPE)
        with tqdm(
            total=len(token_ids), desc="Running the model", unit="tok", unit_scale=True, delay=20, leave=False
        ) as bar:
            for members, shape in _forward_passes(lengths, site.context_length):
                rows = ranges(edges[members], edges[members + 1])
                slots = (
                    np.repeat(np.arange(len(members)), lengths[members]),
                    ranges(0 * members + 1, lengths[members] + 1),
                )
                # Attention is causal, so the padding on the right changes nothing. Neither it nor BOS gets a row.
                padded = np.full(shape, self._bos, np.int32)
                padded[slots] = token_ids[rows]
                residual = np.asarray(self._model.residual(padded, site.layer))[slots]
                if not np.isfinite(residual).all():
                    raise BsfError(f"{site.model} gave NaN or inf at layer {site.layer}. Its weights may be damaged.")
                activations[rows] = residual
                bar.update(len(rows))
        return activations


def _forward_passes(
    lengths: Int[np.ndarray, " n"], context_length: int
) -> Iterator[tuple[np.ndarray, tuple[int, int]]]:
    """Groups windows of like length: short documents cost little padding, and few shapes are compiled."""
    tokens_per_device = 1024 if jax.default_backend() == "cpu" else 16384
    powers_of_two = 2 ** np.ceil(np.log2(lengths + 1)).astype(int)
    padded_lengths = np.minimum(np.maximum(powers_of_two, _SHORTEST_PADDED_WINDOW), context_length)
    for length in np.unique(padded_lengths):
        members = np.flatnonzero(padded_lengths == length)
        count = max(1, tokens_per_device // length) * jax.local_device_count()
        for first in range(0, len(members), count):
            yield members[first : first + count], (count, length)


def _opening_token(tokenizer: Any) -> int:
    """BOS, or EOS for a tokenizer without one. It takes the attention sink of position 0 off the text."""
    for token_id in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        if token_id is not None:
            return token_id
    raise BsfError("The tokenizer has neither a BOS nor an EOS token to open a window with.")

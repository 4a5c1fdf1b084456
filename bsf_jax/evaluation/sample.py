"""The tokens that a measure runs on: a sample of activations, or encoded text."""

import logging
import tempfile
from collections.abc import Iterator, Mapping

import numpy as np
from jaxtyping import Float, Int
from tqdm import tqdm

from bsf_jax.analysis import Dictionary, EncodedCorpus, load_codes
from bsf_jax.analysis.measures.agreement import have_same_tokens
from bsf_jax.data.sources import Source
from bsf_jax.encoding.request import Request, open_requested
from bsf_jax.encoding.write import write_codes
from bsf_jax.errors import BsfError
from bsf_jax.formats import codes
from bsf_jax.formats.normalization import Normalization
from bsf_jax.formats.paths import to_path
from bsf_jax.formats.windows import edges_of

_log = logging.getLogger(__name__)
_TOKENS_PER_READ = 2**14


def read_sample(
    source: Source, chunks: Int[np.ndarray, " n"], mask: Normalization, title: str
) -> Iterator[Float[np.ndarray, "N d"]]:
    """Yields the activations of some chunks that pass the mask, in batches. `title` labels the progress bar."""
    first_tokens = edges_of(np.diff(source.chunk_edges)[chunks])[:-1]
    reads = np.split(chunks, np.flatnonzero(np.diff(first_tokens // _TOKENS_PER_READ)) + 1)
    for some_chunks in tqdm(reads, desc=title, unit="batch", delay=2, leave=False):
        x = source.read(some_chunks).astype(np.float32)
        with np.errstate(over="ignore"):
            is_kept = mask.keeps(x)
        yield x[is_kept]


def is_codes_folder(name: str) -> bool:
    """Says whether a dictionary's path is a folder from `bsf encode`."""
    return not name.startswith("hf://") and (to_path(name) / codes.HEADER).exists()


class EncodedTexts:
    """Each dictionary's codes of the same text: those saved in its folder, or else new ones.

    It opens the text at once, so that data with no tokens is refused before any long work.
    """

    def __init__(self, dictionaries: Mapping[str, Dictionary], request: Request, tokens: int):
        self._dictionaries = dictionaries
        self._tokens = tokens
        names_data = bool(request.data or request.text)
        self._to_encode = [name for name in dictionaries if names_data or not is_codes_folder(name)]
        if self._to_encode:
            self._split = open_requested(dictionaries, request.for_run_of(next(iter(dictionaries))), tokens)
            if not self._split.source.text:
                raise BsfError(
                    "These activations have no tokens. --members and --interpretability need a store or text."
                )

    def __iter__(self) -> Iterator[tuple[str, EncodedCorpus]]:
        """Yields each dictionary's name and its encoded text, one at a time, since each may take gigabytes."""
        first = None
        for name in self._dictionaries:
            encoded = self._encode(name) if name in self._to_encode else load_codes(name)
            if first is None:
                first = (name, encoded.codes)
            elif encoded.num_tokens != len(first[1].kept) or not have_same_tokens(first[1], encoded.codes):
                _log.warning(f"The codes of {name} and {first[0]} are of different tokens, so compare them with care.")
            yield name, encoded

    def _encode(self, name: str) -> EncodedCorpus:
        _log.info(f"Encoding text with {name}. To skip this step, give `bsf eval` a folder from `bsf encode`.")
        with tempfile.TemporaryDirectory() as folder:
            write_codes(self._dictionaries[name], self._split, folder, self._tokens)
            return load_codes(folder)

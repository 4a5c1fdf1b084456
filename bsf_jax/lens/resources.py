"""What a lens and its results share: the dictionary, its model and its corpus. The last two load on first use."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Bool, Float

from bsf_jax.analysis import Codes, Dictionary, EncodedCorpus
from bsf_jax.corpus.special_tokens import delimiters_of
from bsf_jax.corpus.tokenizer import Tokenizer
from bsf_jax.errors import BsfError
from bsf_jax.formats.site import Delimiters, Site
from bsf_jax.lens import checks

if TYPE_CHECKING:
    from bsf_jax.lm import LanguageModel


@dataclasses.dataclass(eq=False, repr=False)
class Resources:
    """A dictionary, and functions that load what belongs to it. `load_corpus` is None if there are no codes."""

    dictionary: Dictionary
    load_model: Callable[[], "LanguageModel"]
    load_corpus: Callable[[], EncodedCorpus] | None

    @functools.cached_property
    def model(self) -> "LanguageModel":
        """The language model that the dictionary reads."""
        model = self.load_model()
        if model.width != self.dictionary.frames.shape[2]:
            raise BsfError(f"{self.dictionary} cannot read {model.repository.name}, whose width is {model.width}.")
        return model

    @functools.cached_property
    def corpus(self) -> EncodedCorpus:
        """The text that `bsf encode` saved, with its codes."""
        if not self.load_corpus:
            raise BsfError("This needs encoded text. Run `bsf encode`, and give its folder to Lens as `codes`.")
        corpus = self.load_corpus()
        if corpus.dictionary is not self.dictionary and corpus.dictionary.digest != self.dictionary.digest:
            raise BsfError("The codes were written by another dictionary. Run `bsf encode` with this one.")
        return corpus

    @property
    def has_corpus(self) -> bool:
        """Whether there is encoded text to take examples from."""
        return self.load_corpus is not None

    def has_examples(self, block: int) -> bool:
        """Returns whether there is a corpus, and the block fires in it."""
        return self.has_corpus and self.corpus.uses[block] > 0

    @property
    def site(self) -> Site:
        """Where the dictionary reads. Use it after `model`, which refuses a dictionary that does not say."""
        assert self.dictionary.site is not None
        return self.dictionary.site

    @functools.cached_property
    def delimiters(self) -> Delimiters:
        """The tokens that stood around each window when the dictionary was trained."""
        return delimiters_of(self.model.repository, self.site.delimiters)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer."""
        return Tokenizer(self.model.repository)

    @functools.cached_property
    def vocabulary(self) -> list[str]:
        """The text of each token id. An id that the model has and its tokenizer lacks is written like <id 50300>."""
        known = self.tokenizer.vocabulary()
        return known + [f"<id {token}>" for token in range(len(known), self.model.vocabulary_size)]

    @functools.cached_property
    def unembedding(self) -> Float[np.ndarray, "V d"]:
        """The model's output matrix, without any rows that pad it beyond the tokenizer's vocabulary."""
        return self.model.unembedding()[: len(self.model.repository.tokenizer)]

    def token_id(self, name: str, token: Any) -> int:
        """Returns the id of one token, which the argument `name` gave as its text or as its id."""
        if not isinstance(token, str):
            return checks.whole_number(f"{name}, if it is not a string,", token, 0, self.model.vocabulary_size - 1)
        if token not in self._token_ids:
            pieces = self.model.repository.tokenizer(token, add_special_tokens=False)["input_ids"]
            raise BsfError(
                f"{name} must be one token, and {token!r} is {[self.vocabulary[piece] for piece in pieces]}. "
                "A word in the middle of a sentence starts with a space, as in ' April'."
            )
        return self._token_ids[token]

    def block_id(self, block: Any) -> int:
        """Returns the argument `block` as an int, if the dictionary has such a block. A `Block` stands for its id."""
        block = getattr(block, "id", block)
        return checks.whole_number("block", block, 0, len(self.dictionary.frames) - 1)

    def encode(self, activations: Float[np.ndarray, "N d"]) -> tuple[Codes, Bool[np.ndarray, " N"]]:
        """Returns the codes of some activations, and which of them the mask keeps. No block is active on the others."""
        codes = self.dictionary.encode(activations)
        kept = self.dictionary.keeps(activations)
        codes.blocks[~kept] = -1
        codes.coordinates[~kept] = 0
        return codes, kept

    def contribution(self, block: int, coordinates: Float[np.ndarray, "*n b"]) -> Float[np.ndarray, "*n d"]:
        """Returns what these codes of a block add to the model's activation."""
        return coordinates @ self.dictionary.frames[block] / self.dictionary.normalization.scale

    @functools.cached_property
    def _token_ids(self) -> dict[str, int]:
        # Where two ids have one text, the first stands for a raw byte, and the model predicts the last.
        return {text: token for token, text in enumerate(self.vocabulary)}

"""What a lens and its results share: the dictionary, its model and its corpus. The last two load on first use."""

import dataclasses
import functools
import os
from typing import Any

import numpy as np
import scipy
from jaxtyping import Bool, Float

from bsf_jax.analysis import Codes, Dictionary, EncodedCorpus, load_codes, load_dictionary
from bsf_jax.analysis.blocks.tokens import main_tokens
from bsf_jax.analysis.encoded import Firing
from bsf_jax.corpus.special_tokens import delimiters_of
from bsf_jax.corpus.tokenizer import Tokenizer
from bsf_jax.encoding.request import Request, check_model, model_of
from bsf_jax.errors import BsfError
from bsf_jax.exchange.hub import locate
from bsf_jax.formats.codes import HEADER, CodesFolder
from bsf_jax.formats.paths import PathLike, to_path
from bsf_jax.formats.site import Delimiters, Site
from bsf_jax.lens import checks
from bsf_jax.lm import NEXT_LOGITS, LanguageModel, Place, Replacement, Tokens


class Resources:
    """A dictionary, with what belongs to it. `Lens` extends this class, and describes its arguments."""

    def __init__(
        self,
        dictionary: PathLike | Dictionary | EncodedCorpus,
        codes: PathLike | EncodedCorpus | None = None,
        model: PathLike | LanguageModel | None = None,
        backend: str = "auto",
        trust_remote_code: bool = False,
    ):
        if isinstance(dictionary, EncodedCorpus):
            codes = codes or dictionary
            dictionary = dictionary.dictionary
        checks.path_or("dictionary", dictionary, Dictionary)
        checks.path_or("codes", codes or "", EncodedCorpus)
        checks.path_or("model", model or "", LanguageModel)
        path = ""
        if not isinstance(dictionary, Dictionary):
            path = os.fspath(locate(dictionary))
            dictionary = load_dictionary(to_path(path))
            codes = codes or _find_codes(path)
        if codes is not None and not isinstance(codes, EncodedCorpus):
            CodesFolder(to_path(codes))  # a wrong path is refused now, and not at some later use
        if isinstance(model, LanguageModel):
            check_model(dictionary.site, model)
        self.dictionary: Dictionary = dictionary
        self._codes = codes
        self._model = model
        self._request = Request(backend=backend, trust_remote_code=trust_remote_code, dictionary=path)

    @functools.cached_property
    def model(self) -> LanguageModel:
        """The language model that the dictionary reads."""
        model = self._model
        if not isinstance(model, LanguageModel):
            model = model_of(self.dictionary.site, dataclasses.replace(self._request, model=os.fspath(model or "")))
        if model.width != self.dictionary.frames.shape[2]:
            raise BsfError(f"{self.dictionary} cannot read {model.repository.name}, whose width is {model.width}.")
        return model

    @functools.cached_property
    def corpus(self) -> EncodedCorpus:
        """The text that `bsf encode` saved, with its codes. The functions of `bsf_jax.analysis` take it."""
        if self._codes is None:
            raise BsfError("This needs encoded text. Run `bsf encode`, and give its folder to Lens as `codes`.")
        corpus = self._codes if isinstance(self._codes, EncodedCorpus) else load_codes(self._codes)
        if corpus.dictionary is not self.dictionary and corpus.dictionary.digest != self.dictionary.digest:
            raise BsfError("The codes were written by another dictionary. Run `bsf encode` with this one.")
        return corpus

    @property
    def has_corpus(self) -> bool:
        """Whether there is encoded text to take examples from."""
        return self._codes is not None

    def has_examples(self, block: int) -> bool:
        """Returns whether there is a corpus, and the block fires in it."""
        return self.has_corpus and self.corpus.uses[block] > 0

    def label(self, block: int, count: int) -> list[str]:
        """Returns a few tokens by which to recognise a block, or none if there is no corpus."""
        return self.main_tokens(self.corpus.firing(block), count) if self.has_corpus else []

    def main_tokens(self, firing: Firing, count: int) -> list[str]:
        """Returns the tokens that account for most of some strong firing in the corpus."""
        labels = self.corpus.labels
        return [labels.pieces[token] for token in main_tokens(labels.ids[firing.rows], firing.norms, count).ids]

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

    def activations(self, tokens: Tokens) -> Float[np.ndarray, "n T d"]:
        """Runs the model as far as the dictionary's site."""
        return np.asarray(self.model.run(tokens, [Place(self.site.layer, self.site.kind)])[0])

    def predict(self, tokens: Tokens, activations: Float[np.ndarray, "n T d"]) -> Float[np.ndarray, "n V"]:
        """Returns the next token's log probabilities, with these activations at the dictionary's site."""
        (logits,) = self.model.run(tokens, [NEXT_LOGITS], [Replacement(self.site.layer, activations, self.site.kind)])
        return scipy.special.log_softmax(logits, axis=1)

    def encode(self, activations: Float[np.ndarray, "N d"]) -> tuple[Codes, Bool[np.ndarray, " N"]]:
        """Returns the codes of some activations, and which of them the mask keeps. No block is active on the others."""
        codes = self.dictionary.encode(activations)
        kept = self.dictionary.keeps(activations)
        codes.blocks[~kept] = -1
        codes.coordinates[~kept] = 0
        return codes, kept

    def contribution(
        self, block: int | np.ndarray, coordinates: Float[np.ndarray, "*n b"]
    ) -> Float[np.ndarray, "*n d"]:
        """Returns what these codes of a block add to the model's activation. m blocks take codes [m, n, b]."""
        return coordinates @ self.dictionary.frames[block] / self.dictionary.normalization.scale

    @functools.cached_property
    def _token_ids(self) -> dict[str, int]:
        # Where two ids have one text, the first stands for a raw byte, and the model predicts the last.
        return {text: token for token, text in enumerate(self.vocabulary)}


def _find_codes(path: str) -> PathLike | None:
    """Returns the folder of codes, with their text, that is at this path or directly inside it."""
    for folder in (to_path(path), to_path(path) / "codes"):
        if (folder / HEADER).exists() and CodesFolder(folder).header["has_text"]:
            return folder
    return None

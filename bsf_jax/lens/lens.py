"""`Lens`: opens a dictionary with its model, checks the user's arguments, and hands the work to the files beside it."""

import dataclasses
import functools
import os
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from bsf_jax.analysis import Dictionary, EncodedCorpus, load_codes, load_dictionary
from bsf_jax.data.models import site_of
from bsf_jax.encoding.request import USUAL_CONTEXT, Request, model_of
from bsf_jax.errors import BsfError
from bsf_jax.exchange.hub import locate
from bsf_jax.formats import codes as codes_format
from bsf_jax.formats.paths import PathLike, to_path
from bsf_jax.formats.site import UNKNOWN_SITE_ADVICE
from bsf_jax.lens import attribution, checks, reading, search, steering, texts
from bsf_jax.lens.attribution import Attribution
from bsf_jax.lens.block import Block, Example
from bsf_jax.lens.reading import Reading
from bsf_jax.lens.resources import Resources
from bsf_jax.lens.search import Matches
from bsf_jax.lens.steering import Change, Sampling, Steering
from bsf_jax.lens.texts import Text
from bsf_jax.lm import LanguageModel

Where = Literal["all", "active"] | int | Sequence[int] | np.ndarray


class Lens:
    """A dictionary with its language model, for research on your own prompts. Every result displays itself in Jupyter.

    It adds BOS, and pads and batches for you. Positions count a text's tokens from 0, without BOS.
    `docs/lens.md` has examples.

    Args:
        dictionary: A workdir, an export, a folder of codes, another tool's folder, or a Hub repository. Or what
            `load_dictionary` or `load_codes` returned.
        codes: What `bsf encode` wrote, which gives blocks their examples. By default, they are looked for in the
            folder `dictionary`, and in its `codes` subfolder.
        model: The dictionary's model, if it has moved. Or a loaded one, so that several lenses share it.
        backend: What runs the model: "auto", "jax" or "torch".
        trust_remote_code: Whether to run code from the model's repository.

    >>> from bsf_jax.analysis import toy_codes
    >>> lens = Lens(toy_codes())
    >>> lens.search(["cat", "dog"]).blocks
    [1]
    >>> sorted(lens.block(1).top_tokens())
    [' cat', ' dog', ' goat', ' horse', ' sheep', ' wolf']
    """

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
        _check_type("dictionary", dictionary, Dictionary)
        _check_type("codes", codes, EncodedCorpus, is_optional=True)
        _check_type("model", model, LanguageModel, is_optional=True)
        path = ""
        if not isinstance(dictionary, Dictionary):
            folder = locate(dictionary)
            path = os.fspath(folder)
            dictionary = load_dictionary(folder)
        if codes is None and path:
            codes = _find_codes(path)
        request = Request(backend=backend, trust_remote_code=trust_remote_code, dictionary=path)
        self._resources = Resources(dictionary, _model_loader(dictionary, model, request), _corpus_loader(codes))

    @property
    def dictionary(self) -> Dictionary:
        """The dictionary."""
        return self._resources.dictionary

    @property
    def model(self) -> LanguageModel:
        """The language model, which is loaded on first use."""
        return self._resources.model

    @property
    def corpus(self) -> EncodedCorpus:
        """The encoded text, which is loaded on first use. The functions of `bsf_jax.analysis` take it."""
        return self._resources.corpus

    @overload
    def read(self, text: Text, context_length: int | None = None) -> Reading: ...  # type: ignore[overload-overlap]

    @overload
    def read(self, text: Sequence[Text], context_length: int | None = None) -> list[Reading]: ...

    def read(self, text: Any, context_length: int | None = None) -> Reading | list[Reading]:
        """Returns which blocks fire on which token of a text, and where inside them.

        Args:
            text: A string, a chat such as `[{"role": "user", "content": "Hi"}]`, or token ids. A list of those is read
                in batches, and gives a list of readings.
            context_length: A longer text is cut into windows of this many positions, each with its own BOS. By
                default it is the length that the dictionary was trained on.
        """
        is_one = texts.is_one_text(text)
        tokenized = texts.tokenize(self._resources, [text] if is_one else text, "text")
        if not tokenized:
            return []
        if context_length is None:
            context_length = self._resources.site.context_length or USUAL_CONTEXT
        context_length = checks.whole_number("context_length", context_length, 2, 2**24)
        readings = reading.read(self._resources, tokenized, context_length)
        return readings[0] if is_one else readings

    def search(self, words: str | Sequence[str], count: int = 10) -> Matches:
        """Returns the blocks that fire on some words in the corpus, and mostly on those.

        Args:
            words: A word or phrase, or a list of them. Whole words match, in the letter case given. Any that the
                corpus lacks are named in the result.
            count: The most blocks to return.
        """
        return search.search(self._resources, words, checks.whole_number("count", count, 1, 10**6))

    def block(self, block: int) -> Block:
        """Returns a block, by its id: its examples, its codes, and the tokens that it promotes."""
        return Block(self._resources.block_id(block), self._resources)

    def attribute(
        self, prompt: Text, target: str | int | None = None, versus: str | int | None = None, measure: int = 32
    ) -> Attribution:
        """Returns how much each block, on each token, adds to the next token's log probability.

        One gradient estimates every effect. The largest are then measured, by really removing each of them.

        Args:
            prompt: A string, a chat or token ids. A chat is read up to where the assistant writes next.
            target: The next token, as its text, such as " April", or its id. By default it is the likeliest one.
            versus: Another token. If given, the difference between the two tokens' logits is attributed.
            measure: How many of the largest effects to measure. Each costs one run of the model's later layers.
        """
        measure = checks.whole_number("measure", measure, 0, 10**6)
        resources = self._resources
        tokens = texts.tokenize_prompt(resources, prompt)
        if target is None:
            target = int(self.model.next_logits(texts.with_opening(resources, tokens.ids)[None]).argmax())
        target_ids = [resources.token_id("target", target)]
        if versus is not None:
            target_ids.append(resources.token_id("versus", versus))
        return attribution.attribute(resources, tokens, target_ids, measure)

    def steer(
        self,
        prompt: Text,
        block: int,
        towards: str | Example | ArrayLike | None = None,
        *,
        direction: ArrayLike | None = None,
        strength: float | None = None,
        at: Where = "all",
        tokens: int = 20,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> Steering:
        """Changes one block's code while the model runs, and continues the prompt with and without the change.

        With neither `towards` nor `direction`, it steers towards the block's strongest example in the corpus. With no
        corpus either, it steers towards the block's first axis, at the length of the prompt's strongest code.

        Args:
            prompt: A string, a chat or token ids.
            block: The block's id.
            towards: The code to move to: b numbers, one of the block's examples, or a text in which the block fires,
                whose strongest code is taken.
            direction: In place of `towards`, b numbers to add to the code, such as the difference of two codes.
            strength: Multiplies the move. At 1, the code reaches `towards`. More overshoots, and a negative moves away.
                By default a move to `towards` overshoots enough to show an effect, and `direction` is added as it is.
            at: Which tokens to change. "all", or "active" for those on which the block fires: both go on into the new
                tokens. Or a position in the prompt, or a list of them, where -1 is the last. Or a boolean mask, with
                an entry for each token of the prompt.
            tokens: The most tokens to generate. With 0, only the next token's probabilities are compared.
            temperature: 0 always takes the likeliest token.
            seed: The seed for sampling.
        """
        block = self._resources.block_id(block)
        if strength is not None:
            strength = checks.finite_number("strength", strength)
        elif direction is not None:
            strength = 1.0
        sampling = _sampling(tokens, temperature, seed)
        if towards is not None and direction is not None:
            raise BsfError("Give towards or direction, not both.")
        tokenized = texts.tokenize_prompt(self._resources, prompt)
        if direction is not None:
            step = checks.code("direction", direction, self.dictionary.frames.shape[1])
            description = f"Block {block} moved by {_written(step)} at strength {{strength:g}}"
            change = Change(description, [block], lambda codes: np.broadcast_to(step, codes.shape), at, strength)
        else:
            goal = self._goal(block, towards, tokenized)
            description = f"Block {block} moved towards {_written(goal)} at strength {{strength:g}}"
            change = Change(description, [block], lambda codes: goal - codes, at, strength)
        return steering.intervene(self._resources, tokenized, change, sampling)

    def ablate(
        self,
        prompt: Text,
        block: int | Sequence[int],
        *,
        at: Where = "all",
        tokens: int = 20,
        temperature: float = 0.0,
        seed: int = 0,
    ) -> Steering:
        """Removes a block's contribution while the model runs, and continues the prompt with and without it.

        `block` is one id, or a list of them. The other arguments are those of `steer`.
        """
        given: Any = block if np.iterable(block) and not isinstance(block, str) else [block]
        blocks = sorted({self._resources.block_id(each) for each in given})
        if not blocks:
            raise BsfError("block is an empty list, so there is nothing to ablate.")
        sampling = _sampling(tokens, temperature, seed)
        description = f"Block {blocks[0]} removed" if len(blocks) == 1 else f"Blocks {reprlib.repr(blocks)} removed"
        change = Change(description, blocks, np.negative, at, is_removal=True)
        return steering.intervene(self._resources, texts.tokenize_prompt(self._resources, prompt), change, sampling)

    def __repr__(self) -> str:
        corpus = "with" if self._resources.has_corpus else "without"
        return f"Lens({self.dictionary}, {corpus} encoded text)"

    def _goal(self, block: int, towards: Any, prompt: texts.Tokens) -> Float[np.ndarray, " b"]:
        """Returns the code that the argument `towards` stands for."""
        size = self.dictionary.frames.shape[1]
        if towards is None:
            if self._resources.has_examples(block):
                return self.block(block).examples(1)[0].code
            return _strongest_norm(self.dictionary, self.read(prompt.ids)) * np.eye(size, dtype=np.float32)[0]
        if isinstance(towards, Example):
            if towards.block != block:
                raise BsfError(f"towards is an example of block {towards.block}, and block {block} is being steered.")
            return towards.code
        if isinstance(towards, str):
            codes = self.read(towards).code(block)
            if not codes.any():
                raise BsfError(
                    f"Block {block} does not fire in {reprlib.repr(towards)}, so that gives no code to go to."
                )
            return codes[np.linalg.norm(codes, axis=1).argmax()]
        return checks.code("towards", towards, size)


def _strongest_norm(dictionary: Dictionary, reading: Reading) -> float:
    """Returns the norm of a text's strongest code. Masked tokens are encoded for this only if there are no others."""
    if reading.kept.any():
        return float(reading.norms.max())
    return float(np.linalg.norm(dictionary.encode(reading.activations).coordinates, axis=-1).max(initial=0))


def _check_type(name: str, value: Any, kind: type, is_optional: bool = False) -> None:
    if not isinstance(value, str | os.PathLike | kind) and not (is_optional and value is None):
        raise BsfError(f"{name} must be a path or a {kind.__name__}, not {type(value).__name__}.")


def _find_codes(path: str) -> PathLike | None:
    """Returns the folder of codes, with their text, that is at this path or directly inside it."""
    for folder in (to_path(path), to_path(path) / "codes"):
        if (folder / codes_format.HEADER).exists() and codes_format.CodesFolder(folder).header["has_text"]:
            return folder
    return None


def _corpus_loader(codes: PathLike | EncodedCorpus | None) -> Callable[[], EncodedCorpus] | None:
    if codes is None:
        return None
    if isinstance(codes, EncodedCorpus):
        return lambda: codes
    codes_format.CodesFolder(to_path(codes))  # a wrong path is refused now, and not at some later use
    return functools.partial(load_codes, codes)


def _model_loader(
    dictionary: Dictionary, model: PathLike | LanguageModel | None, request: Request
) -> Callable[[], LanguageModel]:
    if isinstance(model, LanguageModel):
        site = dictionary.site
        if site is None:
            raise BsfError(f"The dictionary does not say where in a model it reads. {UNKNOWN_SITE_ADVICE}")
        model.check_site(site.layer, 1)
        found = site_of(model, site.layer, 0, site.kind)
        if not site.matches(found):
            raise BsfError(f"The dictionary reads {site.describe()}, and model is {found.describe()}.")
        return lambda: model
    return functools.partial(model_of, dictionary.site, dataclasses.replace(request, model=os.fspath(model or "")))


def _sampling(tokens: Any, temperature: Any, seed: Any) -> Sampling:
    if checks.finite_number("temperature", temperature) < 0:
        raise BsfError(f"temperature must be 0 or more, not {temperature}.")
    tokens = checks.whole_number("tokens", tokens, 0, 2**20)
    return Sampling(tokens, float(temperature), checks.whole_number("seed", seed, 0, 2**32 - 1))


def _written(code: Float[np.ndarray, " b"]) -> str:
    return f"({', '.join(f'{value:.3g}' for value in code)})"

"""`Lens`: checks the user's arguments, and hands the work to the files beside it."""

import reprlib
from collections.abc import Sequence
from typing import Any, Literal, overload

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike

from bsf_jax.encoding.request import USUAL_CONTEXT
from bsf_jax.errors import BsfError
from bsf_jax.lens import attribution, checks, reading, search, steering, texts
from bsf_jax.lens.attribution import Attribution
from bsf_jax.lens.block import Block, Example
from bsf_jax.lens.reading import Reading
from bsf_jax.lens.resources import Resources
from bsf_jax.lens.search import Matches
from bsf_jax.lens.steering import Change, Sampling, Steering
from bsf_jax.lens.texts import Text

Where = Literal["all", "active"] | int | Sequence[int] | np.ndarray


class Lens(Resources):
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
        tokenized = texts.tokenize(self, [text] if is_one else text, "text")
        if not tokenized:
            return []
        if context_length is None:
            context_length = self.site.context_length or USUAL_CONTEXT
        context_length = checks.whole_number("context_length", context_length, 2, 2**24)
        readings = reading.read(self, tokenized, context_length)
        return readings[0] if is_one else readings

    def search(self, words: str | Sequence[str], count: int = 10) -> Matches:
        """Returns the blocks that fire on some words in the corpus, and mostly on those.

        Args:
            words: A word or phrase, or a list of them. Whole words match, in the letter case given. Any that the
                corpus lacks are named in the result.
            count: The most blocks to return.
        """
        return search.search(self, words, checks.whole_number("count", count))

    def block(self, block: int) -> Block:
        """Returns a block, by its id: its examples, its codes, and the tokens that it promotes."""
        return Block(self.block_id(block), self)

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
        measure = checks.whole_number("measure", measure, least=0)
        tokens = texts.tokenize_prompt(self, prompt)
        if target is None:
            target = int(self.model.next_logits(texts.as_batch(self, [tokens.ids]).ids).argmax())
        target_ids = [self.token_id("target", target)]
        if versus is not None:
            target_ids.append(self.token_id("versus", versus))
        return attribution.attribute(self, tokens, target_ids, measure)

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
                By default a move to `towards` is long enough to show an effect, and `direction` is added as it is.
            at: Which tokens to change. "all", or "active" for those on which the block fires: both go on into the new
                tokens. Or a position in the prompt, or a list of them, where -1 is the last. Or a boolean mask, with
                an entry for each token of the prompt.
            tokens: The most tokens to generate. With 0, only the next token's probabilities are compared.
            temperature: 0 always takes the likeliest token.
            seed: The seed for sampling.
        """
        block = self.block_id(block)
        if strength is not None:
            strength = checks.finite_number("strength", strength)
        sampling = _sampling(tokens, temperature, seed)
        if towards is not None and direction is not None:
            raise BsfError("Give towards or direction, not both.")
        tokenized = texts.tokenize_prompt(self, prompt)
        if direction is not None:
            step = checks.code("direction", direction, self.dictionary.frames.shape[1])
            move = steering.block_move(self, [block], at, lambda codes: np.broadcast_to(step, codes.shape))
            change = Change(f"Block {block} moved by {_written(step)}", move, at, 1.0 if strength is None else strength)
        else:
            goal = self._goal(block, towards, tokenized)
            move = steering.block_move(self, [block], at, lambda codes: goal - codes)
            change = Change(f"Block {block} moved towards {_written(goal)}", move, at, strength)
        return steering.intervene(self, tokenized, change, sampling)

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
        blocks = sorted({self.block_id(each) for each in given})
        if not blocks:
            raise BsfError("block is an empty list, so there is nothing to ablate.")
        sampling = _sampling(tokens, temperature, seed)
        description = f"Block {blocks[0]} removed" if len(blocks) == 1 else f"Blocks {reprlib.repr(blocks)} removed"
        change = Change(description, steering.block_move(self, blocks, at, np.negative), at, is_removal=True)
        return steering.intervene(self, texts.tokenize_prompt(self, prompt), change, sampling)

    def __repr__(self) -> str:
        corpus = "with" if self.has_corpus else "without"
        return f"Lens({self.dictionary}, {corpus} encoded text)"

    def _goal(self, block: int, towards: Any, prompt: texts.TextTokens) -> Float[np.ndarray, " b"]:
        """Returns the code that the argument `towards` stands for."""
        size = self.dictionary.frames.shape[1]
        if towards is None:
            if self.has_examples(block):
                return self.block(block).examples(1)[0].code
            found = self.read(prompt.ids)
            # If every token is masked, there are no codes to take a norm from, so the mask is ignored.
            norms = found.norms if found.kept.any() else self.dictionary.encode(found.activations).norms
            return norms.max(initial=0) * np.eye(size, dtype=np.float32)[0]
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


def _sampling(tokens: Any, temperature: Any, seed: Any) -> Sampling:
    if checks.finite_number("temperature", temperature) < 0:
        raise BsfError(f"temperature must be 0 or more, not {temperature}.")
    tokens = checks.whole_number("tokens", tokens, 0, 2**20)
    return Sampling(tokens, float(temperature), checks.whole_number("seed", seed, 0, 2**32 - 1))


def _written(code: Float[np.ndarray, " b"]) -> str:
    return f"({', '.join(f'{value:.3g}' for value in code)})"

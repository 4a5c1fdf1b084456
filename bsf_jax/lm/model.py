"""`LanguageModel`: what both back ends offer, and the checks of its arguments.

There are two primitives. `run` reads and edits several places in one pass, and `pull_back` carries a gradient back to
several places. The other methods that run the model are short forms of these two, except `generate`.

Shapes: n sequences, T positions, d the model's width.
"""

import abc
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.special
from jaxtyping import ArrayLike, Float, Int

from bsf_jax.errors import BsfError
from bsf_jax.lm.architectures import ARCHITECTURES
from bsf_jax.lm.fingerprint import fingerprint
from bsf_jax.lm.reads_and_edits import (
    LOGITS,
    NEXT_LOGITS,
    SITES,
    AnyEdit,
    Cotangent,
    Edit,
    Mask,
    Output,
    PulledBack,
    Read,
    Replacement,
    Tokens,
)
from bsf_jax.lm.repository import Repository
from bsf_jax.place import Place

_PREDICTING_CLASSES = ("CausalLM", "LMHead", "DoubleHeads", "ConditionalGeneration")


class Gradient(NamedTuple):
    """The result of `LanguageModel.gradient`, as float32 NumPy arrays."""

    activations: Float[np.ndarray, "n T d"]
    gradient: Float[np.ndarray, "n T d"]  # of each sequence's log probability, with respect to its activations
    log_probability: Float[np.ndarray, " n"]  # with several targets, the weighted sum


class LanguageModel(abc.ABC):
    """A Hugging Face model whose activations can be read and changed. `lm.load` returns one.

    Attributes:
        backend: `jax` or `torch`.
        dtype: The type of its matmuls, `float32` or `bfloat16`.
        width: d, the width of the residual stream.
        num_layers: The number of layers.
        vocabulary_size: The number of token ids. 0 for a vision model.
        repository: Its files, with the tokenizer.
        fingerprint: Takes a layer, and returns a digest of the model up to it, which only its copies share.
    """

    backend: str

    def __init__(self, repository: Repository, dtype: str):
        if dtype not in ("auto", "float32", "bfloat16"):
            raise BsfError(f"The model's dtype must be auto, float32 or bfloat16, not {dtype!r}.")
        if dtype == "auto":
            dtype = "bfloat16" if self._has_accelerator() else "float32"
        self.repository = repository
        self.dtype = dtype
        self.config = repository.config.get_text_config()  # in a multimodal model, only a part of the whole
        if not hasattr(self.config, "hidden_size") or not hasattr(self.config, "num_hidden_layers"):
            raise BsfError(f"{repository.name} is not a transformer: its config has no width or no number of layers.")
        self.width: int = self.config.hidden_size
        self.num_layers: int = self.config.num_hidden_layers
        self.vocabulary_size: int = getattr(self.config, "vocab_size", 0)
        self.fingerprint = functools.cache(functools.partial(fingerprint, repository))

    def run(self, tokens: Tokens, reads: Sequence[Read], edits: Sequence[AnyEdit] = ()) -> list[Float[Any, "n ..."]]:
        """Returns an array in float32 for each read, from one pass. Layers after the last read are not run.

        Unless `NEXT_LOGITS` is read, the JAX back end returns device arrays, sharded by row, and does not wait for
        them. Otherwise the results are NumPy arrays.

        Args:
            tokens: The sequences. No BOS is added. With edits or logits, each row must hold one window.
            reads: Places, `LOGITS` or `NEXT_LOGITS`. A place that is also edited is read after its edits.
            edits: Those at one place are made in the order given.
        """
        found = self._run(self._checked(tokens, reads, edits), set(reads), edits)
        return [found[read] for read in reads]

    def pull_back(
        self,
        tokens: Tokens,
        cotangents: Mapping[Read, Cotangent],
        reads: Sequence[Place],
        edits: Sequence[AnyEdit] = (),
    ) -> PulledBack:
        """Returns the gradient of a score at each place in `reads`, from one pass forward and one pass back.

        Args:
            tokens: The sequences, one in each row. No BOS is added.
            cotangents: The gradient of the score at each place or output on which it depends directly. Each is an
                array, or a function that takes the model's values there and returns that array.
            reads: Where the gradient is wanted.
            edits: As for `run`. The gradient passes through an edit unchanged, as if the edit had added a constant.
        """
        if not cotangents or not reads:
            raise BsfError("pull_back needs at least one cotangent, and at least one place to read.")
        tokens = self._checked(tokens, [*reads, *cotangents], edits, may_be_packed=False)
        return self._pull_back(tokens, cotangents, set(reads), edits)

    def activations(
        self, token_ids: Int[ArrayLike, "n T"], layer: int, mask: Mask = None, site: str = "residual"
    ) -> Float[Any, "n T d"]:
        """Returns the activations at one site, in float32. Later layers are not run.

        Args:
            token_ids: The sequences. No BOS is added.
            layer: The layer, counted from zero.
            mask: False for padding, which may be on either side.
            site: `residual`, `mlp` or `attention`.
        """
        return self.run(Tokens.from_mask(token_ids, mask), [Place(layer, site)])[0]

    def residual(self, token_ids: Int[ArrayLike, "n T"], layer: int, mask: Mask = None) -> Float[Any, "n T d"]:
        """Returns the residual stream that leaves a layer. The arguments are those of `activations`."""
        return self.activations(token_ids, layer, mask)

    def residuals(
        self, token_ids: Int[ArrayLike, "n T"], layers: Sequence[int], mask: Mask = None
    ) -> list[Float[Any, "n T d"]]:
        """Returns `residual` for several layers, from one pass."""
        return self.run(Tokens.from_mask(token_ids, mask), [Place(layer) for layer in layers])

    def packed_activations(
        self,
        token_ids: Int[ArrayLike, "n T"],
        positions: Int[ArrayLike, "n T"],
        layers: Sequence[int],
        site: str = "residual",
    ) -> list[Float[Any, "n T d"]]:
        """Returns each layer's activations for rows that hold several windows end to end. See `Tokens`."""
        return self.run(Tokens(np.asarray(token_ids), np.asarray(positions)), [Place(layer, site) for layer in layers])

    def logits(
        self,
        token_ids: Int[ArrayLike, "n T"],
        mask: Mask = None,
        replace: tuple[int, ArrayLike] | None = None,
        site: str = "residual",
    ) -> Float[Any, "n T vocabulary"]:
        """Returns the logits for the token after each position.

        Args:
            token_ids: The sequences. No BOS is added.
            mask: False for padding, which may be on either side.
            replace: A layer, and activations [n, T, d] that take the place of the model's own there.
            site: The site that `replace` is for.
        """
        edits = [Replacement(*replace, site)] if replace else []
        return self.run(Tokens.from_mask(token_ids, mask), [LOGITS], edits)[0]

    def next_logits(
        self,
        token_ids: Int[ArrayLike, "n T"],
        mask: Mask = None,
        replace: tuple[int, ArrayLike] | None = None,
        site: str = "residual",
    ) -> Float[np.ndarray, "n vocabulary"]:
        """Returns the logits for the token after each sequence's last. The arguments are those of `logits`."""
        edits = [Replacement(*replace, site)] if replace else []
        return self.run(Tokens.from_mask(token_ids, mask), [NEXT_LOGITS], edits)[0]

    def gradient(
        self,
        token_ids: Int[ArrayLike, "n T"],
        targets: Int[ArrayLike, "n *m"],
        layer: int,
        mask: Mask = None,
        site: str = "residual",
        at: Float[ArrayLike, "n T d"] | None = None,
        weights: Float[ArrayLike, "n *m"] = 1.0,
    ) -> Gradient:
        """Returns the activations at a site, and the gradient there of a next token's log probability.

        Args:
            token_ids: The sequences. No BOS is added.
            targets: For each sequence, the id of a token that might follow its last token, or the ids of m such.
            layer: The layer, counted from zero.
            mask: False for padding, which may be on either side.
            site: `residual`, `mlp` or `attention`.
            at: Activations that take the place of the model's own. The gradient is then taken at these.
            weights: The log probabilities of a sequence's targets are summed with these weights. With two targets,
                (1, -1) gives a difference of logits.
        """
        tokens = Tokens.from_mask(token_ids, mask)
        count = len(tokens.ids)
        shape = np.shape(targets)
        if shape[:1] != (count,) or len(shape) > 2:
            raise BsfError(f"targets must have shape [{count}] or [{count}, m], a row for each sequence, not {shape}.")
        if np.shape(weights) not in ((), shape[1:], shape):
            raise BsfError(f"weights must have the shape of targets, {shape}, not {np.shape(weights)}.")
        by_token = np.zeros((count, self.vocabulary_size), np.float32)
        target_ids = self._checked_ids(np.reshape(targets, (count, -1)))
        np.add.at(by_token, (np.arange(count)[:, None], target_ids), np.broadcast_to(weights, shape).reshape(count, -1))

        def cotangent(logits: Float[np.ndarray, "n vocabulary"]) -> Float[np.ndarray, "n vocabulary"]:
            return by_token - by_token.sum(1, keepdims=True) * scipy.special.softmax(logits, axis=1)

        place = Place(layer, site)
        edits = [] if at is None else [Replacement(layer, at, site)]
        values, gradients = self.pull_back(tokens, {NEXT_LOGITS: cotangent}, [place], edits)
        log_probabilities = scipy.special.log_softmax(values[NEXT_LOGITS], axis=1)
        return Gradient(values[place], gradients[place], (by_token * log_probabilities).sum(1, where=by_token != 0))

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        tokens: int,
        edit: Edit | None = None,
        temperature: float = 0,
        seed: int = 0,
    ) -> list[list[int]]:
        """Continues each prompt, and returns the new token ids. A continuation ends before any EOS token.

        Args:
            prompts: Token ids. The prompts may differ in length.
            tokens: The most tokens to add to each.
            edit: Called once for the prompts, which are padded on the left, and then once for each new token.
            temperature: 0 always takes the likeliest token.
            seed: The seed for sampling.
        """
        if not len(prompts) or not all(map(len, prompts)):
            raise BsfError("Generation needs at least one prompt, and no prompt may be empty.")
        if tokens < 1 or temperature < 0:
            raise BsfError(f"Generation needs tokens >= 1 and temperature >= 0, not {tokens} and {temperature}.")
        longest = max(map(len, prompts))
        self.check_site(0, longest + tokens)
        ids = [np.pad(np.asarray(prompt), (longest - len(prompt), 0)) for prompt in prompts]
        mask = np.array([np.arange(longest) >= longest - len(prompt) for prompt in prompts])
        edits = [edit] if edit else []
        padded = self._checked(Tokens.from_mask(np.array(ids), mask), [NEXT_LOGITS], edits)
        continued = self._generate(padded, tokens, edits, temperature, seed)
        has_ended = np.isin(continued, self.end_tokens).cumsum(1) > 0
        return [row[~ended].tolist() for row, ended in zip(continued, has_ended, strict=True)]

    def unembedding(self) -> Float[np.ndarray, "vocabulary d"]:
        """Returns the matrix of the logit lens, in float32: `unembedding() @ v` is what adding v does to the logits.

        The final norm's gain is folded in, and so is its centring if it is a LayerNorm. Its division by the
        residual's length is not, so the result is right up to a positive factor. The JAX back end reads no layer.
        """
        self._check_has_head()
        rows, gain, centres = self._head_and_final_norm()
        folded = rows.astype(np.float32)
        folded *= gain
        if centres:
            folded -= folded.mean(1, keepdims=True)
        return folded

    def check_site(self, layer: int, context_length: int, site: str = "residual") -> None:
        """Raises a `BsfError` unless the model has this layer and site, and takes windows of this length."""
        if site not in SITES:
            raise BsfError(f"The site must be residual, mlp or attention, not {site!r}.")
        name = self.repository.name
        longest = getattr(self.config, "max_position_embeddings", None) or math.inf
        if not 0 <= layer < self.num_layers:
            raise BsfError(f"Layer {layer} is out of range: {name} has layers 0 to {self.num_layers - 1}.")
        if context_length > longest:
            raise BsfError(f"A context of {context_length} tokens is too long: {name} takes at most {longest}.")

    @property
    def predicts(self) -> bool:
        """Whether its logits predict the next token. They do not if it has no head for tokens, or sees later tokens."""
        sees_later_tokens = any(
            not getattr(config, "is_causal", True)
            or getattr(config, "use_bidirectional_attention", None) in (True, "all")
            for config in (self.config, self.repository.config)
        )
        return self._has_head and not sees_later_tokens

    @functools.cached_property
    def end_tokens(self) -> list[int]:
        """The tokens that end a generation. A chat model may name the end of a turn only in its generation config."""
        named = [getattr(config, "eos_token_id", None) for config in (self.config, self.repository.config)]
        named.append(self.repository.generation_config.get("eos_token_id"))
        return sorted({int(token) for ids in named if ids is not None for token in np.atleast_1d(ids)})

    @abc.abstractmethod
    def cost(self, layer: int, devices: int, context_length: int = 128) -> tuple[int, int]:
        """Returns the bytes of weights on each of a host's devices, and the operations a token, up to this layer."""

    @abc.abstractmethod
    def working_bytes(self, positions_per_device: int, context_length: int) -> int:
        """Estimates the memory that a pass needs on each device beside the weights, for rows of `context_length`."""

    # A back end implements these. Their arguments have been checked.

    @abc.abstractmethod
    def _run(self, tokens: Tokens, reads: Collection[Read], edits: Sequence[AnyEdit]) -> dict[Read, Any]: ...

    @abc.abstractmethod
    def _pull_back(
        self, tokens: Tokens, cotangents: Mapping[Read, Cotangent], reads: Collection[Place], edits: Sequence[AnyEdit]
    ) -> PulledBack: ...

    @abc.abstractmethod
    def _generate(
        self, prompts: Tokens, count: int, edits: Sequence[Edit], temperature: float, seed: int
    ) -> Int[np.ndarray, "n new"]: ...

    @abc.abstractmethod
    def _head_and_final_norm(self) -> tuple[Float[np.ndarray, "vocabulary d"], Float[np.ndarray, " d"], bool]:
        """Returns the output matrix, the final norm's gain, and whether that norm subtracts the mean."""

    @property
    def _has_head(self) -> bool:
        """Whether it was saved with a head for tokens. An encoder, a classifier or a reward model was not."""
        config = self.repository.config
        if config.architectures:
            return any(part in name for name in config.architectures for part in _PREDICTING_CLASSES)
        # The config does not say which class it was saved from. The architectures of JAX are all decoders.
        known = ARCHITECTURES.get(self.config.model_type)
        return known is not None and bool(config.tie_word_embeddings or self.repository.full_name(known.head))

    def _check_has_head(self) -> None:
        if not self._has_head:
            raise BsfError(f"{self.repository.name} does not predict the next token: it has no head for tokens.")

    def _has_accelerator(self) -> bool:
        return jax.default_backend() != "cpu"

    def _checked(
        self, tokens: Tokens, reads: Sequence[Read], edits: Sequence[AnyEdit], may_be_packed: bool = True
    ) -> Tokens:
        """Checks the arguments of a pass, and returns the tokens as int32 arrays."""
        if not reads:
            raise BsfError("A pass needs at least one place to read.")
        reads_logits = any(isinstance(read, Output) for read in reads)
        if reads_logits:
            self._check_has_head()
        tokens = Tokens(self._checked_ids(tokens.ids), np.asarray(tokens.positions, np.int32))
        tokens.check_positions()
        if tokens.is_packed and (edits or reads_logits or not may_be_packed):
            raise BsfError("Edits, logits and gradients need one window in each row, and a row has several.")
        longest = tokens.positions.max() + 1
        for read in [*reads, *(edit.place for edit in edits)]:
            layer, site = read if isinstance(read, Place) else Place(0)
            self.check_site(layer, longest, site)
        shape = (*tokens.ids.shape, self.width)
        for edit in edits:
            if isinstance(edit, Replacement) and np.shape(edit.activations) != shape:
                raise BsfError(f"The activations must have shape {shape}, not {np.shape(edit.activations)}.")
        return tokens

    def _checked_ids(self, token_ids: ArrayLike) -> Int[np.ndarray, "n T"]:
        ids = np.asarray(token_ids)
        if not self.vocabulary_size:
            raise BsfError(f"{self.repository.name} does not read text.")
        if ids.ndim != 2 or not ids.size or not np.issubdtype(ids.dtype, np.integer):
            raise BsfError(f"Token ids must be integers of shape [sequences, positions], not {ids.dtype} {ids.shape}.")
        if ids.min() < 0 or ids.max() >= self.vocabulary_size:  # JAX would clamp them in silence
            raise BsfError(f"Token ids must lie between 0 and {self.vocabulary_size - 1}.")
        return ids.astype(np.int32)

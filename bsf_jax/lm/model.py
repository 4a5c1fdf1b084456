"""`LanguageModel`: what both back ends offer, and the checks of its arguments.

Shapes: n sequences, T positions, d the model's width.

A site is a place in a layer: `residual` is the residual stream that leaves the layer, before any final norm. `mlp` and
`attention` are what that sublayer adds to the residual stream, after any norm on its output.
"""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from bsf_jax.errors import BsfError
from bsf_jax.lm.architectures import ARCHITECTURES
from bsf_jax.lm.fingerprint import fingerprint
from bsf_jax.lm.repository import Repository

Mask = Bool[ArrayLike, "n T"] | None  # false for padding, on either side
_PREDICTING_CLASSES = ("CausalLM", "LMHead", "DoubleHeads", "ConditionalGeneration")


class Place(NamedTuple):
    """A site in one layer. Layers are counted from zero."""

    layer: int
    site: str = "residual"


class Tokens(NamedTuple):
    """Rows of token ids. A row may hold several windows end to end, and no window sees another."""

    ids: Int[np.ndarray, "n T"]
    positions: Int[np.ndarray, "n T"]  # counts from 0 in each window, and is -1 for padding


class Edit(NamedTuple):
    """A change to the activations at one site, made while the model runs.

    Attributes:
        layer: The layer, counted from zero.
        function: Takes the activations [n, T, d] and the token ids [n, T], and returns the new activations.
        site: `residual`, `mlp` or `attention`.
    """

    layer: int
    function: Callable[[np.ndarray, np.ndarray], ArrayLike]
    site: str = "residual"

    def apply(self, activations: Float[np.ndarray, "n T d"], ids: Int[np.ndarray, "n T"]) -> Float[np.ndarray, "n T d"]:
        """Calls the function, and checks the shape of its result."""
        edited = np.asarray(self.function(activations, ids), np.float32)
        if edited.shape != activations.shape:
            raise BsfError(f"The edit's function must return shape {activations.shape}, not {edited.shape}.")
        return edited


class Replacement(NamedTuple):
    """Activations that take the place of the model's own at one site."""

    layer: int
    site: str
    activations: Float[np.ndarray, "n T d"]


class Targets(NamedTuple):
    """For each sequence, some next tokens, and the weights with which their log probabilities are summed."""

    ids: Int[Any, "n m"]
    weights: Float[Any, "n m"]


class Gradient(NamedTuple):
    """The result of `LanguageModel.gradient`, as float32 NumPy arrays."""

    activations: Float[np.ndarray, "n T d"]
    gradient: Float[np.ndarray, "n T d"]  # of each sequence's log probability, with respect to its activations
    log_probability: Float[np.ndarray, " n"]  # with several targets, the weighted sum


class Prompts(NamedTuple):
    """Token ids that have been checked, and their mask."""

    ids: Int[np.ndarray, "n T"]
    mask: Bool[np.ndarray, "n T"]

    @property
    def positions(self) -> Int[np.ndarray, "n T"]:
        """Each token's position, counted from its sequence's first token. Padding gets -1."""
        return np.where(self.mask, self.mask.cumsum(1) - 1, -1).astype(np.int32)

    @property
    def last(self) -> Int[np.ndarray, " n"]:
        """The column of each sequence's last token."""
        return self.positions.argmax(1).astype(np.int32)


class LanguageModel(abc.ABC):
    """A Hugging Face model whose activations can be read and changed. `lm.load` returns one.

    Attributes:
        backend: `jax` or `torch`.
        dtype: The type of its matmuls, `float32` or `bfloat16`.
        width: d, the width of the residual stream.
        num_layers: The number of layers.
        vocabulary_size: The number of token ids. 0 for a vision model.
        repository: Its files, with the tokenizer.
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
        self._fingerprints: dict[int, str] = {}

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
        tokens = self._checked(token_ids, mask, [layer], site)
        return self._activations(tokens, [layer], site)[0]

    def residual(self, token_ids: Int[ArrayLike, "n T"], layer: int, mask: Mask = None) -> Float[Any, "n T d"]:
        """Returns the residual stream that leaves a layer. The arguments are those of `activations`."""
        return self.activations(token_ids, layer, mask)

    def residuals(
        self, token_ids: Int[ArrayLike, "n T"], layers: Sequence[int], mask: Mask = None
    ) -> list[Float[Any, "n T d"]]:
        """Returns `residual` for several layers, from one pass."""
        return self._activations(self._checked(token_ids, mask, layers), layers, "residual")

    def packed_activations(
        self,
        token_ids: Int[ArrayLike, "n T"],
        positions: Int[ArrayLike, "n T"],
        layers: Sequence[int],
        site: str = "residual",
    ) -> list[Float[Any, "n T d"]]:
        """Returns each layer's activations for rows that hold several windows end to end. No window sees another.

        The JAX back end returns device arrays, sharded by row, and does not wait for them. The PyTorch back end
        returns NumPy arrays.

        Args:
            token_ids: The rows.
            positions: Counts from 0 in each window, and is -1 for the padding at a row's end.
            layers: The layers, counted from zero.
            site: `residual`, `mlp` or `attention`.
        """
        tokens = Tokens(np.asarray(token_ids), np.asarray(positions))
        return self.run(tokens, [Place(layer, site) for layer in layers])

    def run(self, tokens: Tokens, reads: Sequence[Place]) -> list[Float[Any, "n T d"]]:
        """Returns the activations at each place, from one pass."""
        ids = self._checked_ids(tokens.ids)
        positions = np.asarray(tokens.positions, np.int32)
        if positions.shape != ids.shape:
            raise BsfError(f"The positions have shape {positions.shape}, and the token ids have {ids.shape}.")
        previous = np.pad(positions[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
        if not (np.isin(positions, (-1, 0)) | (positions == previous + 1)).all():
            raise BsfError("Positions must count up from 0 in each window, and be -1 for padding.")
        for layer, site in reads:
            self.check_site(layer, positions.max() + 1, site)
        found = {}
        for site in {place.site for place in reads}:
            places = [place for place in reads if place.site == site]
            arrays = self._packed_activations(ids, positions, [place.layer for place in places], site)
            found |= dict(zip(places, arrays, strict=True))
        return [found[place] for place in reads]

    def packed_residuals(
        self, token_ids: Int[ArrayLike, "n T"], positions: Int[ArrayLike, "n T"], layers: Sequence[int]
    ) -> list[Float[Any, "n T d"]]:
        """Returns `packed_activations` at the residual site."""
        return self.packed_activations(token_ids, positions, layers)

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
        self._check_has_head()
        tokens = self._checked(token_ids, mask, [0], site)
        return self._logits(tokens, self._checked_replacement(replace, site, tokens))

    def next_logits(
        self,
        token_ids: Int[ArrayLike, "n T"],
        mask: Mask = None,
        replace: tuple[int, ArrayLike] | None = None,
        site: str = "residual",
    ) -> Float[np.ndarray, "n vocabulary"]:
        """Returns the logits for the token after each sequence's last. The arguments are those of `logits`."""
        self._check_has_head()
        tokens = self._checked(token_ids, mask, [0], site)
        return self._next_logits(tokens, self._checked_replacement(replace, site, tokens))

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
        self._check_has_head()
        tokens = self._checked(token_ids, mask, [layer], site)
        count = len(tokens.ids)
        shape = np.shape(targets)
        if shape[:1] != (count,) or len(shape) > 2:
            raise BsfError(f"targets must have shape [{count}] or [{count}, m], a row for each sequence, not {shape}.")
        if np.shape(weights) not in ((), shape[1:], shape):
            raise BsfError(f"weights must have the shape of targets, {shape}, not {np.shape(weights)}.")
        target_ids = self._checked_ids(np.reshape(targets, (count, -1)))
        target_weights = np.broadcast_to(weights, shape).astype(np.float32).reshape(count, -1)
        activations = None if at is None else self._checked_activations(at, tokens)
        return self._gradient(tokens, Targets(target_ids, target_weights), layer, site, activations)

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
        self._check_has_head()
        if not len(prompts) or not all(map(len, prompts)):
            raise BsfError("Generation needs at least one prompt, and no prompt may be empty.")
        if tokens < 1 or temperature < 0:
            raise BsfError(f"Generation needs tokens >= 1 and temperature >= 0, not {tokens} and {temperature}.")
        longest = max(map(len, prompts))
        self.check_site(0, longest + tokens)
        if edit:
            self.check_site(edit.layer, longest + tokens, edit.site)
        ids = [np.pad(np.asarray(prompt), (longest - len(prompt), 0)) for prompt in prompts]
        mask = np.array([np.arange(longest) >= longest - len(prompt) for prompt in prompts])
        continued = self._generate(self._checked(np.array(ids), mask, [0]), tokens, edit, temperature, seed)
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

    def fingerprint(self, layer: int) -> str:
        """Returns a digest of the model up to this layer, which its copies share and its fine-tunes do not."""
        if layer not in self._fingerprints:
            self._fingerprints[layer] = fingerprint(self.repository, layer)
        return self._fingerprints[layer]

    def check_site(self, layer: int, context_length: int, site: str = "residual") -> None:
        """Raises a `BsfError` unless the model has this layer and site, and takes windows of this length."""
        if site not in ("residual", "mlp", "attention"):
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
    def _activations(self, tokens: Prompts, layers: Sequence[int], site: str) -> list[Any]: ...

    @abc.abstractmethod
    def _packed_activations(
        self, ids: np.ndarray, positions: np.ndarray, layers: Sequence[int], site: str
    ) -> list[Any]: ...

    @abc.abstractmethod
    def _logits(self, tokens: Prompts, replacement: Replacement | None) -> Any: ...

    @abc.abstractmethod
    def _next_logits(self, tokens: Prompts, replacement: Replacement | None) -> np.ndarray: ...

    @abc.abstractmethod
    def _gradient(
        self, tokens: Prompts, targets: Targets, layer: int, site: str, at: np.ndarray | None
    ) -> Gradient: ...

    @abc.abstractmethod
    def _generate(
        self, prompts: Prompts, tokens: int, edit: Edit | None, temperature: float, seed: int
    ) -> np.ndarray: ...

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

    def _checked(self, token_ids: ArrayLike, mask: Mask, layers: Sequence[int], site: str = "residual") -> Prompts:
        ids = self._checked_ids(token_ids)
        if mask is not None and np.shape(mask) != ids.shape:
            raise BsfError(f"The mask has shape {np.shape(mask)}, and the token ids have {ids.shape}.")
        for layer in layers:
            self.check_site(layer, ids.shape[1], site)
        return Prompts(ids, np.ones(ids.shape, bool) if mask is None else np.asarray(mask, bool))

    def _checked_ids(self, token_ids: ArrayLike) -> Int[np.ndarray, "n T"]:
        ids = np.asarray(token_ids)
        if not self.vocabulary_size:
            raise BsfError(f"{self.repository.name} does not read text.")
        if ids.ndim != 2 or not ids.size or not np.issubdtype(ids.dtype, np.integer):
            raise BsfError(f"Token ids must be integers of shape [sequences, positions], not {ids.dtype} {ids.shape}.")
        if ids.min() < 0 or ids.max() >= self.vocabulary_size:  # JAX would clamp them in silence
            raise BsfError(f"Token ids must lie between 0 and {self.vocabulary_size - 1}.")
        return ids.astype(np.int32)

    def _checked_replacement(
        self, replace: tuple[int, ArrayLike] | None, site: str, tokens: Prompts
    ) -> Replacement | None:
        if replace is None:
            return None
        layer, activations = replace
        self.check_site(layer, 1, site)
        return Replacement(layer, site, self._checked_activations(activations, tokens))

    def _checked_activations(self, activations: ArrayLike, tokens: Prompts) -> Float[np.ndarray, "n T d"]:
        shape = (*tokens.ids.shape, self.width)
        if np.shape(activations) != shape:
            raise BsfError(f"The activations must have shape {shape}, not {np.shape(activations)}.")
        return np.asarray(activations, np.float32)

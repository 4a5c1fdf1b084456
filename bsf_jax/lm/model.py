"""What every back end offers, and the checks that they share."""

import abc
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from bsf_jax.errors import BsfError
from bsf_jax.lm.fingerprint import fingerprint
from bsf_jax.lm.repository import Repository

Mask = Bool[ArrayLike, "n T"] | None  # false for padding, on either side


class Edit(NamedTuple):
    """`function(residual [n, T, d], token_ids [n, T])` returns what leaves `layer` in the residual's place."""

    layer: int
    function: Callable[[np.ndarray, np.ndarray], ArrayLike]


class Tokens(NamedTuple):
    ids: Int[np.ndarray, "n T"]
    mask: Bool[np.ndarray, "n T"]

    @property
    def positions(self) -> Int[np.ndarray, "n T"]:
        """Counted from a sequence's first token, whatever padding comes before it. Padding gets -1."""
        return np.where(self.mask, self.mask.cumsum(1) - 1, -1).astype(np.int32)


class LanguageModel(abc.ABC):
    backend: str
    stands_for: tuple[str, str] | None = None  # the name and revision of the model that it is a copy of

    def __init__(self, repository: Repository, dtype: str, config: Any):
        """`config` is that of the stack of blocks, which in a multimodal model is a part of the whole."""
        if dtype not in ("auto", "float32", "bfloat16"):
            raise BsfError(f"The model's dtype must be auto, float32 or bfloat16, not {dtype!r}.")
        if dtype == "auto":
            dtype = "bfloat16" if self._has_accelerator() else "float32"
        self.repository, self.dtype, self.config = repository, dtype, config
        if not hasattr(config, "hidden_size") or not hasattr(config, "num_hidden_layers"):
            raise BsfError(f"{repository.name} is no stack of blocks on one residual stream.")
        self._fingerprints: dict[int, str] = {}
        self.width: int = config.hidden_size
        self.num_layers: int = config.num_hidden_layers
        self.vocabulary_size: int = getattr(config, "vocab_size", 0)

    def fingerprint(self, layer: int) -> str:
        """Returns a digest of the model up to this layer, which its copies share and its fine-tunes do not."""
        if layer not in self._fingerprints:
            self._fingerprints[layer] = fingerprint(self.repository, layer)
        return self._fingerprints[layer]

    def check_site(self, layer: int, context_length: int) -> None:
        name, longest = self.repository.name, getattr(self.config, "max_position_embeddings", None) or math.inf
        if not 0 <= layer < self.num_layers:
            raise BsfError(f"Layer {layer} is out of range: {name} has layers 0 to {self.num_layers - 1}.")
        if context_length > longest:
            raise BsfError(f"A context of {context_length} is too long: {name} takes {longest}.")

    def residual(self, token_ids: Int[ArrayLike, "n T"], layer: int, mask: Mask = None) -> Float[Any, "n T d"]:
        """The residual stream leaving block `layer`, counted from zero, before any final norm."""
        return self.residuals(token_ids, [layer], mask)[0]

    def residuals(self, token_ids: Int[ArrayLike, "n T"], layers: Sequence[int], mask: Mask = None) -> list[Any]:
        """Those of several layers, from one pass."""
        return self._residuals(self._checked(token_ids, mask, layers), layers)

    def packed_residuals(
        self, token_ids: Int[ArrayLike, "n T"], positions: Int[ArrayLike, "n T"], layers: Sequence[int]
    ) -> list[Float[Any, "n T d"]]:
        """Returns each layer's residuals for rows that hold several windows end to end. No window sees another.

        `positions` counts from 0 in each window, and is -1 for the padding at a row's end. The JAX back end returns
        device arrays, sharded by row, and does not wait for them. The PyTorch back end returns NumPy arrays.
        """
        ids = self._checked_ids(token_ids)
        positions = np.asarray(positions, np.int32)
        if positions.shape != ids.shape:
            raise BsfError(f"The positions have shape {positions.shape}, and the token ids have {ids.shape}.")
        previous = np.pad(positions[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
        if not (np.isin(positions, (-1, 0)) | (positions == previous + 1)).all():
            raise BsfError("Positions must count up from 0 in each window, and be -1 for padding.")
        for layer in layers:
            self.check_site(layer, positions.max() + 1)
        return self._packed_residuals(ids, positions, layers)

    def logits(
        self, token_ids: Int[ArrayLike, "n T"], mask: Mask = None, replace: tuple[int, ArrayLike] | None = None
    ) -> Float[Any, "n T vocabulary"]:
        """`replace` is a layer, and the residual that leaves it in place of the model's own."""
        tokens = self._checked(token_ids, mask, [replace[0] if replace else 0])
        if replace and np.shape(replace[1]) != (*tokens.ids.shape, self.width):
            raise BsfError(
                f"The residual must have shape {(*tokens.ids.shape, self.width)}, not {np.shape(replace[1])}."
            )
        return self._logits(tokens, replace and (replace[0], np.asarray(replace[1], np.float32)))

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        tokens: int,
        edit: Edit | None = None,
        temperature: float = 0,
        seed: int = 0,
    ) -> list[list[int]]:
        """Up to `tokens` more for each prompt, ending before EOS. `edit` sees the prompts, and then each new token."""
        if tokens < 1 or temperature < 0 or not len(prompts) or not all(map(len, prompts)):
            raise BsfError(
                "Generation needs prompts that are not empty, a token or more, and a temperature of 0 or more."
            )
        longest = max(map(len, prompts))
        self.check_site(edit.layer if edit else 0, longest + tokens)
        ids = [np.pad(np.asarray(prompt), (longest - len(prompt), 0)) for prompt in prompts]
        mask = np.array([np.arange(longest) >= longest - len(prompt) for prompt in prompts])
        continued = self._generate(self._checked(np.array(ids), mask, [0]), tokens, edit, temperature, seed)
        has_ended = np.isin(continued, self.end_tokens).cumsum(1) > 0
        return [row[~ended].tolist() for row, ended in zip(continued, has_ended, strict=True)]

    @property
    def predicts(self) -> bool:
        """Whether it gives logits for the next token."""
        return True

    @functools.cached_property
    def end_tokens(self) -> list[int]:
        """The tokens that end a generation. A chat model may name the end of a turn only in its generation config."""
        named = [getattr(config, "eos_token_id", None) for config in (self.config, self.repository.config)]
        named.append(self.repository.generation_config.get("eos_token_id"))
        return sorted({int(token) for ids in named if ids is not None for token in np.atleast_1d(ids)})

    @abc.abstractmethod
    def cost(self, layer: int, devices: int, context_length: int = 128) -> tuple[int, int]:
        """Up to this layer: the bytes of the weights on each of a host's devices, and the operations for each token."""

    @abc.abstractmethod
    def working_bytes(self, positions_per_device: int, context_length: int) -> int:
        """Estimates the memory that a pass needs on each device beside the weights, for rows of `context_length`."""

    @abc.abstractmethod
    def _residuals(self, tokens: Tokens, layers: Sequence[int]) -> list[Any]: ...

    @abc.abstractmethod
    def _packed_residuals(self, ids: np.ndarray, positions: np.ndarray, layers: Sequence[int]) -> list[Any]: ...

    @abc.abstractmethod
    def _logits(self, tokens: Tokens, replace: tuple[int, np.ndarray] | None) -> Any: ...

    @abc.abstractmethod
    def _generate(
        self, prompts: Tokens, tokens: int, edit: Edit | None, temperature: float, seed: int
    ) -> np.ndarray: ...

    def _has_accelerator(self) -> bool:
        return jax.default_backend() != "cpu"

    def _checked(self, token_ids: ArrayLike, mask: Mask, layers: Sequence[int]) -> Tokens:
        ids = self._checked_ids(token_ids)
        if mask is not None and np.shape(mask) != ids.shape:
            raise BsfError(f"The mask has shape {np.shape(mask)}, and the token ids have {ids.shape}.")
        for layer in layers:
            self.check_site(layer, ids.shape[1])
        return Tokens(ids, np.ones(ids.shape, bool) if mask is None else np.asarray(mask, bool))

    def _checked_ids(self, token_ids: ArrayLike) -> Int[np.ndarray, "n T"]:
        ids = np.asarray(token_ids)
        if not self.vocabulary_size:
            raise BsfError(f"{self.repository.name} does not read text.")
        if ids.ndim != 2 or not ids.size or not np.issubdtype(ids.dtype, np.integer):
            raise BsfError(f"Token ids must be integers of shape [sequences, positions], not {ids.dtype} {ids.shape}.")
        if ids.min() < 0 or ids.max() >= self.vocabulary_size:  # JAX would clamp them in silence
            raise BsfError(f"Token ids must lie between 0 and {self.vocabulary_size - 1}.")
        return ids.astype(np.int32)

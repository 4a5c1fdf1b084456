"""A language model on this host's devices. Each holds a share of every weight, and takes a share of the sequences."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int

from bsf_jax.lm import decoder
from bsf_jax.lm.families import FAMILIES, affine, architecture_of
from bsf_jax.lm.model import Edit, LanguageModel, Tokens
from bsf_jax.lm.repository import Repository
from bsf_jax.mesh import in_turn

_AXIS = "devices"


class JaxModel(LanguageModel):
    """A layer is read from its file when it is first run."""

    backend = "jax"

    def __init__(self, repository: Repository, dtype: str):
        self.architecture = architecture_of(repository.config)
        super().__init__(repository, dtype, repository.config.get_text_config())
        self._family, self._mesh = FAMILIES[self.config.model_type], Mesh(np.array(jax.local_devices()), (_AXIS,))
        self._by_sequence = NamedSharding(self._mesh, PartitionSpec(_AXIS))
        self._layers: dict[int, decoder.Layer] = {}

    def cost(self, layer: int, devices: int) -> tuple[int, int]:
        sizes = self.architecture
        attention = 2 * (sizes.num_heads + sizes.num_key_heads) * sizes.head_width
        one_layer = sizes.width * (attention + (2 + sizes.is_gated) * sizes.mlp_width)
        embedded = self.vocabulary_size + (self.config.max_position_embeddings if self._family.positions else 0)
        held = ((layer + 1) * one_layer + embedded * sizes.width) // devices + one_layer * (devices > 1)
        return held * jnp.dtype(self.dtype).itemsize, 2 * (layer + 1) * one_layer

    def _residuals(self, tokens: Tokens, layers: Sequence[int]) -> list[Any]:
        return self._packed_residuals(tokens.ids, tokens.positions, layers)

    def _packed_residuals(self, ids: np.ndarray, positions: np.ndarray, layers: Sequence[int]) -> list[Any]:
        found = {}
        places = self._spread(positions)
        residual = self._embed(self._spread(ids), places)
        for index in range(max(layers) + 1):
            residual = self._apply(index, residual, places)[0]
            if index in layers:
                found[index] = _first(len(ids), residual)
        return [found[layer] for layer in layers]

    def _logits(self, tokens: Tokens, replace: tuple[int, np.ndarray] | None) -> Any:
        positions = self._spread(tokens.positions)
        residual = self._spread(replace[1]) if replace else self._embed(self._spread(tokens.ids), positions)
        for index in range(replace[0] + 1 if replace else 0, self.num_layers):
            residual = self._apply(index, residual, positions)[0]
        return _first(len(tokens.ids), self._unembed(residual))

    def _generate(self, prompts: Tokens, tokens: int, edit: Edit | None, temperature: float, seed: int) -> np.ndarray:
        (count, length), ids, positions = prompts.ids.shape, prompts.ids, prompts.positions
        caches: list[Any] = [self._empty_cache(count, length + tokens) for _ in range(self.num_layers)]
        rng, continued = np.random.default_rng(seed), np.empty((count, 0), np.int32)
        while continued.shape[1] < tokens and not np.isin(continued, self.end_tokens).any(1).all():
            places = self._spread(positions)
            residual = self._embed(self._spread(ids), places)
            for index in range(self.num_layers):
                residual, caches[index] = self._apply(index, residual, places, caches[index])
                if edit and index == edit.layer:
                    residual = self._spread(np.asarray(edit.function(np.array(residual)[:count], ids), np.float32))
            logits = np.asarray(self._unembed(residual[:, -1:]))[:count]
            noise = temperature * rng.gumbel(size=logits.shape) if temperature else 0
            ids, positions = (logits + noise).argmax(-1).astype(np.int32), positions[:, -1:] + 1
            continued = np.concatenate([continued, ids], axis=1)
        return continued

    def _empty_cache(self, count: int, length: int) -> decoder.Cache:
        shape = count, self.architecture.num_key_heads, length, self.architecture.head_width
        keys, values = (self._spread(np.zeros(shape, np.float32)) for _ in range(2))
        return decoder.Cache(keys, values, self._spread(np.full((count, length), -1, np.int32)), jnp.int32(0))

    def _embed(self, ids: Int[Array, "n T"], positions: Int[Array, "n T"]) -> Float[Array, "n T d"]:
        embedding = self._embedding
        with in_turn():
            return decoder.embed(embedding, ids, positions, self.architecture, self._by_sequence)

    def _apply(
        self, index: int, residual: Array, positions: Array, cache: decoder.Cache | None = None
    ) -> tuple[Float[Array, "n T d"], decoder.Cache | None]:
        if index not in self._layers:
            self._layers[index] = self._load(self._family.layer(self._tensor, self.config, index))
        options = self.architecture, self.architecture.attention[index], NamedSharding(self._mesh, PartitionSpec())
        with in_turn():
            return decoder.apply_layer(self._layers[index], residual, positions, cache, *options)

    def _unembed(self, residual: Float[Array, "n T d"]) -> Float[Array, "n T vocabulary"]:
        return decoder.unembed(*self._head, residual, self.architecture)

    @functools.cached_property
    def _embedding(self) -> decoder.Embedding:
        names = filter(None, (self._family.tokens, self._family.positions))
        return self._load(decoder.Embedding(*map(self._tensor, names)))

    @functools.cached_property
    def _head(self) -> tuple[decoder.Affine, Float[Array, "vocabulary d"]]:
        norm = self._load(affine(self._tensor, self._family.final_norm, self.architecture.centres_norms))
        if self.repository.config.tie_word_embeddings and not self.repository.full_name(self._family.head):
            return norm, self._embedding.tokens
        return norm, self._load(
            self.repository.tensor(self.repository.full_name(self._family.head) or self._family.head)
        )

    @functools.cached_property
    def _prefix(self) -> str:
        """Such as `transformer.`. It also tells the text's layers from those of a vision tower."""
        return (self.repository.full_name(self._family.tokens) or "").removesuffix(self._family.tokens)

    def _tensor(self, name: str) -> Any:
        return self.repository.tensor(self._prefix + name)

    def _load(self, weights: Any) -> Any:
        def to_devices(weight: np.ndarray) -> Array:
            divides = weight.ndim == 2 and weight.shape[1] % self._mesh.size == 0
            sharding = NamedSharding(self._mesh, PartitionSpec(None, _AXIS) if divides else PartitionSpec())
            return jax.device_put(weight.astype(jnp.dtype(self.dtype), copy=False), sharding)

        return jax.tree.map(to_devices, weights)

    def _spread(self, array: np.ndarray) -> Array:
        """Adds sequences until every device has as many."""
        padding = [(0, -len(array) % self._mesh.size)] + [(0, 0)] * (array.ndim - 1)
        return jax.device_put(np.pad(array, padding), self._by_sequence)


def _first(count: int, array: Array) -> Array:
    with in_turn():
        return array if len(array) == count else array[:count]

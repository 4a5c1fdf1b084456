"""A language model on this host's devices. Each holds a share of every weight, and takes a share of the sequences."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int
from tqdm import tqdm

from bsf_jax.lm import decoder, footprint
from bsf_jax.lm.architectures import FAMILIES, affine, architecture_of
from bsf_jax.lm.attention import Attention, fused_if_possible
from bsf_jax.lm.model import Edit, LanguageModel, Tokens
from bsf_jax.lm.parts import Affine
from bsf_jax.lm.repository import Repository
from bsf_jax.lm.weights import check_nothing_alters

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

    def cost(self, layer: int, devices: int, context_length: int = 128) -> tuple[int, int]:
        used = self.architecture.attention[: layer + 1]
        weights = [footprint.layer_weights(self.architecture, attention) for attention in used]
        embedded = self.vocabulary_size + (self.config.max_position_embeddings if self._family.positions else 0)
        held = (sum(weights) + embedded * self.width) // devices
        if devices > 1:  # the layer that runs is gathered whole
            held += max(weights)
        operations = sum(footprint.layer_operations(self.architecture, attention, context_length) for attention in used)
        return held * jnp.dtype(self.dtype).itemsize, operations

    def working_bytes(self, positions_per_device: int, context_length: int) -> int:
        itemsize = jnp.dtype(self.dtype).itemsize
        return positions_per_device * max(
            footprint.layer_working_bytes(self.architecture, attention, context_length, itemsize)
            for attention in self.architecture.attention
        )

    def _residuals(self, tokens: Tokens, layers: Sequence[int]) -> list[Any]:
        return self._packed_residuals(tokens.ids, tokens.positions, layers)

    def _packed_residuals(self, ids: np.ndarray, positions: np.ndarray, layers: Sequence[int]) -> list[Any]:
        found = {}
        places = self._spread(positions)
        residual = self._embed(self._spread(ids), places)
        for index in self._loaded(range(max(layers) + 1)):
            residual = self._apply(index, residual, places)[0]
            if index in layers:
                found[index] = _first(len(ids), residual)
        return [found[layer] for layer in layers]

    def _logits(self, tokens: Tokens, replace: tuple[int, np.ndarray] | None) -> Any:
        positions = self._spread(tokens.positions)
        residual = self._spread(replace[1]) if replace else self._embed(self._spread(tokens.ids), positions)
        for index in self._loaded(range(replace[0] + 1 if replace else 0, self.num_layers)):
            residual = self._apply(index, residual, positions)[0]
        return _first(len(tokens.ids), self._unembed(residual))

    def _generate(self, prompts: Tokens, tokens: int, edit: Edit | None, temperature: float, seed: int) -> np.ndarray:
        (count, length), ids, positions = prompts.ids.shape, prompts.ids, prompts.positions
        caches: list[Any] = [
            jax.tree.map(self._spread, attention.empty_cache(count, length + tokens, jnp.dtype(self.dtype)))
            for attention in self.architecture.attention
        ]
        rng, continued = np.random.default_rng(seed), np.empty((count, 0), np.int32)
        while continued.shape[1] < tokens and not np.isin(continued, self.end_tokens).any(1).all():
            places = self._spread(positions)
            residual = self._embed(self._spread(ids), places)
            for index in self._loaded(range(self.num_layers)):
                residual, caches[index] = self._apply(index, residual, places, caches[index])
                if edit and index == edit.layer:
                    residual = self._spread(np.asarray(edit.function(np.array(residual)[:count], ids), np.float32))
            logits = np.asarray(self._unembed(residual[:, -1:]))[:count]
            noise = temperature * rng.gumbel(size=logits.shape) if temperature else 0
            ids, positions = (logits + noise).argmax(-1).astype(np.int32), positions[:, -1:] + 1
            continued = np.concatenate([continued, ids], axis=1)
        return continued

    def _loaded(self, indices: range) -> range:
        """Returns the indices, once those layers are on the devices. The host holds one layer at a time."""
        if missing := [index for index in indices if index not in self._layers]:
            for index in tqdm(missing, desc="Loading the model", unit="layer", delay=10, leave=False):
                self._layers[index] = self._load(self._family.layer(self._tensor, self.config, index), axis=0)
        return indices

    def _embed(self, ids: Int[Array, "n T"], positions: Int[Array, "n T"]) -> Float[Array, "n T d"]:
        embedding = self._embedding
        return decoder.embed(embedding, ids, positions, self.architecture, self._by_sequence)

    def _apply(
        self, index: int, residual: Array, positions: Array, cache: decoder.Cache | None = None
    ) -> tuple[Float[Array, "n T d"], decoder.Cache | None]:
        attention = self.architecture.attention[index]
        if isinstance(attention, Attention) and self._mesh.devices[0].platform == "gpu" and self.dtype == "bfloat16":
            attention = fused_if_possible(attention)
        options = self.architecture, attention, self._by_sequence
        return decoder.apply_layer(self._layers[index], residual, positions, cache, *options)

    def _unembed(self, residual: Float[Array, "n T d"]) -> Float[Array, "n T vocabulary"]:
        return decoder.unembed(*self._head, residual, self.architecture)

    @functools.cached_property
    def _embedding(self) -> decoder.Embedding:
        names = filter(None, (self._family.tokens, self._family.positions))
        return self._load(decoder.Embedding(*map(self._tensor, names)), axis=1)

    @functools.cached_property
    def _head(self) -> tuple[Affine, Float[Array, "vocabulary d"]]:
        norm = self._load(affine(self._tensor, self._family.final_norm, self.architecture.norm.centres), axis=0)
        name = self.repository.full_name(self._family.head)
        if not name and self.repository.config.tie_word_embeddings:
            return norm, self._embedding.tokens
        return norm, self._load(self.repository.tensor(name or self._family.head), axis=1)

    @functools.cached_property
    def _prefix(self) -> str:
        """Such as `transformer.`. It also tells the text's layers from those of a vision tower."""
        names = self.repository.tensor_names
        check_nothing_alters(self.repository.name, names, names)
        return (self.repository.full_name(self._family.tokens) or "").removesuffix(self._family.tokens)

    def _tensor(self, name: str) -> Any:
        return self.repository.tensor(self._prefix + name)

    def _load(self, weights: Any, axis: int) -> Any:
        """Sends weights to the devices as they are stored, and casts them there. Matrices are sharded along `axis`."""

        def to_devices(weight: np.ndarray) -> Array:
            dtype, sharding = placement(weight.shape, self.dtype, self._mesh, axis)
            sent = jax.device_put(weight, sharding)
            return sent.astype(dtype)

        # Without the wait, the host would read on, and hold every layer that is not yet sent.
        return jax.block_until_ready(jax.tree.map(to_devices, weights))

    def _spread(self, array: np.ndarray) -> Array:
        """Adds sequences until every device has as many."""
        padding = [(0, -len(array) % self._mesh.size)] + [(0, 0)] * (array.ndim - 1)
        return jax.device_put(np.pad(array, padding), self._by_sequence)


def placement(shape: tuple[int, ...], dtype: str, mesh: Any, axis: int) -> tuple[str, NamedSharding]:
    """Returns a weight's type and sharding on the devices. All but matrices are small, and stay whole in float32."""
    if len(shape) != 2:
        return "float32", NamedSharding(mesh, PartitionSpec())
    axes = [None, None]
    if shape[axis] % mesh.size == 0:
        axes[axis] = mesh.axis_names[0]
    return dtype, NamedSharding(mesh, PartitionSpec(*axes))


def _first(count: int, array: Array) -> Array:
    return array if len(array) == count else array[:count]

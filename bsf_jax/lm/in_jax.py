"""The JAX back end. Each of this host's devices holds a share of every weight, and takes a share of the sequences."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int
from tqdm import tqdm

from bsf_jax.kernels.tiling import round_up
from bsf_jax.lm import decoder, footprint
from bsf_jax.lm.architectures import ARCHITECTURES, affine, decoder_spec
from bsf_jax.lm.attention import Attention, fused_if_possible
from bsf_jax.lm.linear_attention import LinearAttention
from bsf_jax.lm.model import Edit, Gradient, LanguageModel, Prompts, Replacement, Targets
from bsf_jax.lm.parts import Affine
from bsf_jax.lm.repository import Repository
from bsf_jax.lm.weights import check_nothing_alters

_AXIS = "devices"
_SHORTEST_PADDED_PROMPT = 16


class JaxModel(LanguageModel):
    """A language model that runs in JAX. A layer is read from its file when it is first run."""

    backend = "jax"

    def __init__(self, repository: Repository, dtype: str):
        self.spec = decoder_spec(repository.config)
        super().__init__(repository, dtype)
        self._architecture = ARCHITECTURES[self.config.model_type]
        self._mesh = Mesh(np.array(jax.local_devices()), (_AXIS,))
        self._by_row = NamedSharding(self._mesh, PartitionSpec(_AXIS))
        self._layers: dict[int, decoder.Layer] = {}

    def cost(self, layer: int, devices: int, context_length: int = 128) -> tuple[int, int]:
        """See `LanguageModel.cost`."""
        used = self.spec.attention[: layer + 1]
        weights = [footprint.layer_weights(self.spec, attention) for attention in used]
        embedded = self.vocabulary_size + (self.config.max_position_embeddings if self._architecture.positions else 0)
        held = (sum(weights) + embedded * self.width) // devices
        if devices > 1:  # the layer that runs is gathered whole
            held += max(weights)
        operations = sum(footprint.layer_operations(self.spec, attention, context_length) for attention in used)
        return held * jnp.dtype(self.dtype).itemsize, operations

    def working_bytes(self, positions_per_device: int, context_length: int) -> int:
        """See `LanguageModel.working_bytes`."""
        itemsize = jnp.dtype(self.dtype).itemsize
        return positions_per_device * max(
            footprint.layer_working_bytes(self.spec, attention, context_length, itemsize)
            for attention in self.spec.attention
        )

    def _activations(self, tokens: Prompts, layers: Sequence[int], site: str) -> list[Any]:
        return self._packed_activations(tokens.ids, tokens.positions, layers, site)

    def _packed_activations(
        self, ids: np.ndarray, positions: np.ndarray, layers: Sequence[int], site: str
    ) -> list[Any]:
        found = {}
        sharded_positions = self._shard(positions)
        residual = self._embed(ids, sharded_positions)
        for index in self._loaded(range(max(layers) + 1)):
            if index not in layers:
                residual, _ = self._apply(index, residual, sharded_positions)
                continue
            found[index], finish, _ = self._pause(index, site, residual, sharded_positions)
            if index < max(layers):
                residual = finish(found[index])
        return [_first_rows(len(ids), found[layer]) for layer in layers]

    def _logits(self, tokens: Prompts, replacement: Replacement | None) -> Any:
        residual = self._last_residual(tokens, replacement)
        return _first_rows(len(tokens.ids), decoder.unembed(*self._head, residual, self.spec))

    def _next_logits(self, tokens: Prompts, replacement: Replacement | None) -> np.ndarray:
        padded = Prompts(_pad_prompts(tokens.ids), _pad_prompts(tokens.mask))
        if replacement:
            replacement = replacement._replace(activations=_pad_prompts(replacement.activations))
        residual = self._last_residual(padded, replacement)
        logits = decoder.unembed_last(*self._head, residual, self._shard(tokens.last), self.spec)
        return np.array(logits)[: len(tokens.ids)]

    def _last_residual(self, tokens: Prompts, replacement: Replacement | None) -> Float[Array, "n T d"]:
        """Returns the residual stream that leaves the last layer."""
        positions = self._shard(tokens.positions)
        if replacement is None:
            return self._run(range(self.num_layers), self._embed(tokens.ids, positions), positions)
        layer, site, activations = replacement
        residual = self._shard(activations)
        if site != "residual":  # the rest of the stream is needed too, so the earlier layers must run
            entering = self._run(range(layer), self._embed(tokens.ids, positions), positions)
            _, finish, _ = self._pause(layer, site, entering, positions)
            residual = finish(residual)
        return self._run(range(layer + 1, self.num_layers), residual, positions)

    def _gradient(self, tokens: Prompts, targets: Targets, layer: int, site: str, at: np.ndarray | None) -> Gradient:
        count, length = tokens.ids.shape
        padded = Prompts(_pad_prompts(tokens.ids), _pad_prompts(tokens.mask))
        positions = self._shard(padded.positions)

        entering = self._run(range(layer), self._embed(padded.ids, positions), positions)
        activations, finish, _ = self._pause(layer, site, entering, positions)
        if at is not None:
            activations = self._shard(_pad_prompts(at))
        residual = finish(activations)
        inputs = {}
        for index in self._loaded(range(layer + 1, self.num_layers)):
            inputs[index] = residual
            residual, _ = self._apply(index, residual, positions)

        # Going back a layer at a time lets all layers of one kind share a program, however deep the model is.
        gradient, log_probability = decoder.unembed_last_gradient(
            *self._head, residual, self._shard(tokens.last), *map(self._shard, targets), self.spec
        )
        for index in reversed(inputs):
            options = self.spec, self.spec.attention[index], self._by_row
            gradient = decoder.apply_layer_gradient(self._layers[index], inputs[index], positions, gradient, *options)
        if site == "attention":  # at the other sites, the activations go straight into the layer's output
            paused = decoder.Paused(activations, entering)
            gradient = decoder.finish_layer_gradient(
                self._layers[layer], paused, gradient, self.spec, site, self._by_row
            )
        return Gradient(
            np.array(activations)[:count, :length],
            np.array(gradient)[:count, :length],
            np.array(log_probability)[:count],
        )

    def _generate(self, prompts: Prompts, tokens: int, edit: Edit | None, temperature: float, seed: int) -> np.ndarray:
        count, length = prompts.ids.shape
        # The prompts and the caches take few sizes, so that a new prompt seldom needs a new program.
        padding = _padded_length(length) - length
        room = _padded_length(padding + length + tokens)
        caches: list[Any] = [
            jax.tree.map(self._shard, attention.empty_cache(count, room, jnp.dtype(self.dtype)))
            for attention in self.spec.attention
        ]
        rng = np.random.default_rng(seed)
        ids = np.pad(prompts.ids, [(0, 0), (padding, 0)])
        positions = np.pad(prompts.positions, [(0, 0), (padding, 0)], constant_values=-1)
        continued = np.empty((count, 0), np.int32)
        while continued.shape[1] < tokens and not np.isin(continued, self.end_tokens).any(1).all():
            logits = self._decode_step(ids, positions, caches, edit, padding)
            padding = 0
            noise = temperature * rng.gumbel(size=logits.shape) if temperature else 0
            ids = (logits + noise).argmax(-1).astype(np.int32)
            positions = positions[:, -1:] + 1
            continued = np.concatenate([continued, ids], axis=1)
        return continued

    def _decode_step(
        self, ids: np.ndarray, positions: np.ndarray, caches: list[Any], edit: Edit | None, padding: int
    ) -> Float[np.ndarray, "n 1 vocabulary"]:
        """Returns the logits after the last of these tokens, and adds the tokens to `caches`.

        The edit does not see the first `padding` columns.
        """
        sharded_positions = self._shard(positions)
        residual = self._embed(ids, sharded_positions)
        for index in self._loaded(range(self.num_layers)):
            if edit and index == edit.layer:
                found, finish, caches[index] = self._pause(index, edit.site, residual, sharded_positions, caches[index])
                edited = np.array(found)[: len(ids)]
                edited[:, padding:] = edit.apply(edited[:, padding:], ids[:, padding:])
                residual = finish(self._shard(edited))
            else:
                residual, caches[index] = self._apply(index, residual, sharded_positions, caches[index])
        return np.asarray(decoder.unembed(*self._head, residual[:, -1:], self.spec))[: len(ids)]

    def _head_and_final_norm(self) -> tuple[np.ndarray, np.ndarray, bool]:
        norm = self.spec.norm
        gain = self._tensor(f"{self._architecture.final_norm}.weight").astype(np.float32) + norm.offset
        rows = self.repository.tensor(self._head_name) if self._head_name else self._tensor(self._architecture.tokens)
        return rows, gain, norm.centres

    def _embed(self, ids: Int[np.ndarray, "n T"], positions: Int[Array, "n T"]) -> Float[Array, "n T d"]:
        return decoder.embed(self._embedding, self._shard(ids), positions, self.spec, self._by_row)

    def _run(self, indices: range, residual: Array, positions: Array) -> Float[Array, "n T d"]:
        """Runs some layers, one after another."""
        for index in self._loaded(indices):
            residual, _ = self._apply(index, residual, positions)
        return residual

    def _apply(
        self, index: int, residual: Array, positions: Array, cache: decoder.Cache | None = None
    ) -> tuple[Float[Array, "n T d"], decoder.Cache | None]:
        options = self.spec, self._attention(index), self._by_row
        return decoder.apply_layer(self._layers[index], residual, positions, cache, *options)

    def _pause(
        self, index: int, site: str, residual: Array, positions: Array, cache: decoder.Cache | None = None
    ) -> tuple[Float[Array, "n T d"], Callable[[Array], Array], decoder.Cache | None]:
        """Runs a layer up to a site.

        Returns the activations there, a function that takes activations on to the layer's output, and the cache.
        """
        self._loaded(range(index, index + 1))
        if site == "residual":
            leaving, cache = self._apply(index, residual, positions, cache)
            return leaving, lambda activations: activations, cache
        layer = self._layers[index]
        options = self.spec, self._attention(index), site, self._by_row
        paused, cache = decoder.start_layer(layer, residual, positions, cache, *options)

        def finish(activations: Array) -> Array:
            changed = paused._replace(activations=activations)
            return decoder.finish_layer(layer, changed, self.spec, site, self._by_row)

        return paused.activations, finish, cache

    def _attention(self, index: int) -> Attention | LinearAttention:
        attention = self.spec.attention[index]
        if isinstance(attention, Attention) and self._mesh.devices[0].platform == "gpu" and self.dtype == "bfloat16":
            return fused_if_possible(attention)
        return attention

    def _loaded(self, indices: range) -> range:
        """Puts these layers on the devices, and returns the indices. The host holds one layer at a time."""
        if missing := [index for index in indices if index not in self._layers]:
            for index in tqdm(missing, desc="Loading the model", unit="layer", delay=10, leave=False):
                self._layers[index] = self._to_devices(
                    self._architecture.layer(self._tensor, self.config, index), axis=0
                )
        return indices

    @functools.cached_property
    def _embedding(self) -> decoder.Embedding:
        tokens = self._tensor(self._architecture.tokens)
        positions = self._tensor(self._architecture.positions) if self._architecture.positions else None
        return self._to_devices(decoder.Embedding(tokens, positions), axis=1)

    @functools.cached_property
    def _head(self) -> tuple[Affine, Float[Array, "vocabulary d"]]:
        """The final norm's weights and the output matrix, on the devices."""
        has_bias = self.spec.norm.centres
        norm = self._to_devices(affine(self._tensor, self._architecture.final_norm, has_bias), axis=0)
        if not self._head_name:
            return norm, self._embedding.tokens
        return norm, self._to_devices(self.repository.tensor(self._head_name), axis=1)

    @functools.cached_property
    def _head_name(self) -> str | None:
        """The stored name of the output matrix, or None if the token embedding serves as that."""
        name = self.repository.full_name(self._architecture.head)
        if not name and self.repository.config.tie_word_embeddings:
            return None
        return name or self._architecture.head

    @functools.cached_property
    def _prefix(self) -> str:
        """What the names of the text's weights start with, such as `transformer.`. A vision tower's have another."""
        names = self.repository.tensor_names
        check_nothing_alters(self.repository.name, names, names)
        return (self.repository.full_name(self._architecture.tokens) or "").removesuffix(self._architecture.tokens)

    def _tensor(self, name: str) -> Any:
        return self.repository.tensor(self._prefix + name)

    def _to_devices(self, weights: Any, axis: int) -> Any:
        """Sends weights to the devices as they are stored, and casts them there. Matrices are sharded along `axis`."""

        def send(weight: np.ndarray) -> Array:
            dtype, sharding = placement(weight.shape, self.dtype, self._mesh, axis)
            return jax.device_put(weight, sharding).astype(dtype)

        # Without the wait, the host would read on, and hold every layer that is not yet sent.
        return jax.block_until_ready(jax.tree.map(send, weights))

    def _shard(self, array: np.ndarray) -> Array:
        """Shares an array's rows among the devices, and adds rows of zeros until every device has as many."""
        padding = [(0, -len(array) % self._mesh.size)] + [(0, 0)] * (array.ndim - 1)
        return jax.device_put(np.pad(array, padding), self._by_row)


def placement(shape: tuple[int, ...], dtype: str, mesh: Any, axis: int) -> tuple[str, NamedSharding]:
    """Returns a weight's type and sharding on the devices. All but matrices are small, and stay whole in float32."""
    if len(shape) != 2:
        return "float32", NamedSharding(mesh, PartitionSpec())
    axes = [None, None]
    if shape[axis] % mesh.size == 0:
        axes[axis] = mesh.axis_names[0]
    return dtype, NamedSharding(mesh, PartitionSpec(*axes))


def _pad_prompts(array: np.ndarray) -> np.ndarray:
    """Pads [n, T, ...] on the right to one of few lengths, so that a new prompt seldom needs a new program."""
    length = array.shape[1]
    return np.pad(array, [(0, 0), (0, _padded_length(length) - length)] + [(0, 0)] * (array.ndim - 2))


def _padded_length(length: int) -> int:
    """Returns the next power of two, or for a long prompt the next multiple of 256."""
    return min(max(_SHORTEST_PADDED_PROMPT, 2 ** (length - 1).bit_length()), round_up(length, 256))


def _first_rows(count: int, array: Array) -> Array:
    return array if len(array) == count else array[:count]

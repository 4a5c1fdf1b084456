"""The JAX back end. Each of this host's devices holds a share of every weight, and takes a share of the sequences."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Float, Int
from tqdm import tqdm

from bsf_jax.kernels.tiling import round_up
from bsf_jax.lm import decoder, footprint
from bsf_jax.lm.architectures import ARCHITECTURES, affine, decoder_spec
from bsf_jax.lm.attention import Attention, fused_if_possible
from bsf_jax.lm.model import LanguageModel
from bsf_jax.lm.reads_and_edits import (
    NEXT_LOGITS,
    SITES,
    AnyEdit,
    Cotangent,
    Edit,
    Output,
    PulledBack,
    Read,
    Replacement,
    Tokens,
    cotangent_at,
    depth,
)
from bsf_jax.lm.repository import Repository
from bsf_jax.lm.weights import check_nothing_alters
from bsf_jax.place import Place

_AXIS = "devices"
_SHORTEST_PADDED_PROMPT = 16
_StepBack = Callable[[decoder.State], decoder.State]  # carries a gradient back through one stage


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

    def _run(self, tokens: Tokens, reads: Collection[Read], edits: Sequence[AnyEdit]) -> dict[Read, Any]:
        are_prompts = NEXT_LOGITS in reads  # prompts come in all lengths, and a harvest's rows in only one
        rows = _Rows(tokens, self._by_row, is_padded=are_prompts)
        found = self._forward(rows, reads, edits)
        return {read: rows.fetch(found[read]) if are_prompts else rows.trim(found[read]) for read in reads}

    def _pull_back(
        self, tokens: Tokens, cotangents: Mapping[Read, Cotangent], reads: Collection[Place], edits: Sequence[AnyEdit]
    ) -> PulledBack:
        rows = _Rows(tokens, self._by_row, is_padded=True)
        steps_back: dict[Place, _StepBack] = {}
        found = self._forward(rows, {*reads, *cotangents}, edits, steps_back=steps_back)
        values = {read: rows.fetch(found[read]) for read in (*reads, *cotangents)}

        given: dict[Place, Array] = {}
        for read, cotangent in cotangents.items():
            place = self._place_of(read)
            array = rows.send(cotangent_at(values[read], cotangent))
            if isinstance(read, Output):
                array = decoder.unembed_gradient(self.spec, self._head, found[place], rows.columns(read), array)
            given[place] = given.get(place, 0) + array

        places = sorted({*reads, *given, *steps_back}, key=depth, reverse=True)
        zeros = jnp.zeros_like(found[places[0]])
        gradient = decoder.State(zeros, None if places[0].site == "residual" else zeros)
        gradients = {}
        for place in places:
            gradient = gradient._replace(activations=gradient.activations + given.get(place, zeros))
            if place in reads:
                gradients[place] = rows.fetch(gradient.activations)
            if len(gradients) == len(reads):
                break
            gradient = steps_back[place](gradient)
        return PulledBack(values, gradients)

    def _generate(
        self, prompts: Tokens, count: int, edits: Sequence[Edit], temperature: float, seed: int
    ) -> Int[np.ndarray, "n new"]:
        rows = _Rows(prompts, self._by_row, is_padded=True)
        room = _padded_length(rows.ids.shape[1] + count)
        caches = {
            index: jax.tree.map(rows.shard, attention.empty_cache(len(prompts.ids), room, jnp.dtype(self.dtype)))
            for index, attention in enumerate(self.spec.attention)
        }
        rng = np.random.default_rng(seed)
        continued = np.empty((len(prompts.ids), 0), np.int32)
        while continued.shape[1] < count and not np.isin(continued, self.end_tokens).any(1).all():
            logits = rows.fetch(self._forward(rows, [NEXT_LOGITS], edits, caches)[NEXT_LOGITS])
            noise = temperature * rng.gumbel(size=logits.shape) if temperature else 0
            ids = (logits + noise).argmax(-1, keepdims=True).astype(np.int32)
            rows = _Rows(Tokens(ids, rows.tokens.positions[:, -1:] + 1), self._by_row, is_padded=False)
            continued = np.concatenate([continued, ids], axis=1)
        return continued

    def _forward(
        self,
        rows: "_Rows",
        reads: Collection[Read],
        edits: Sequence[AnyEdit],
        caches: dict[int, decoder.Cache | None] | None = None,
        steps_back: dict[Place, _StepBack] | None = None,
    ) -> dict[Read, Array]:
        """Runs the model as far as the last read, and returns the values at the reads, on the devices.

        It pauses after each layer, and at each site that is read or edited.

        Args:
            rows: The tokens.
            reads: With an output among them, the last layer's residual stream is returned too.
            edits: The edits.
            caches: Each layer's cache, to which the tokens are added.
            steps_back: For each pause after the first read, it is given the step back to the pause before.
        """
        places = {self._place_of(read) for read in reads}
        last = max(places, key=depth)
        every_pause = {*places, *(edit.place for edit in edits), *map(Place, range(last.layer))}
        pauses = sorted((place for place in every_pause if depth(place) <= depth(last)), key=depth)

        if start := _replaced_before(min(places, key=depth), edits):  # the layers up to there need not run
            previous = start.place
            state = decoder.State(rows.send(start.activations))
            pauses = pauses[pauses.index(previous) :]
        else:
            previous = Place(-1)
            state = decoder.State(decoder.embed(self._embedding, rows.ids, rows.positions, self.spec, self._by_row))
        self._load(range(previous.layer + 1, last.layer + 1))

        caches = caches or {}
        found: dict[Read, Array] = {}
        for place in pauses:
            if place != previous:
                layer = self._layers[place.layer]
                first = SITES.index(previous.site) + 1 if previous.layer == place.layer else 0
                sites = SITES[first : SITES.index(place.site) + 1]
                stage = decoder.Stage(self.spec, self.spec.attention[place.layer], self._by_row, sites)
                if found and steps_back is not None:
                    steps_back[place] = functools.partial(decoder.advance_gradient, stage, layer, state, rows.positions)
                cache = caches.get(place.layer)
                state, caches[place.layer] = decoder.advance(self._fused(stage), layer, state, rows.positions, cache)
            for edit in edits:
                if edit.place == place:
                    state = state._replace(activations=rows.edited(state.activations, edit))
            if place in places:
                found[place] = state.activations
            previous = place
        for read in reads:
            if isinstance(read, Output):
                found[read] = decoder.unembed(self.spec, self._head, state.activations, rows.columns(read))
        return found

    def _place_of(self, read: Read) -> Place:
        """An output is computed from the residual stream that leaves the last layer."""
        return Place(self.num_layers - 1) if isinstance(read, Output) else read

    def _head_and_final_norm(self) -> tuple[np.ndarray, np.ndarray, bool]:
        norm = self.spec.norm
        gain = self._tensor(f"{self._architecture.final_norm}.weight").astype(np.float32) + norm.offset
        rows = self.repository.tensor(self._head_name or self._prefix + self._architecture.tokens).read()
        return rows, gain, norm.centres

    def _fused(self, stage: decoder.Stage) -> decoder.Stage:
        """Returns the stage with cuDNN's attention, where that can run."""
        is_on_gpu = self._mesh.devices[0].platform == "gpu"
        if isinstance(stage.attention, Attention) and is_on_gpu and self.dtype == "bfloat16":
            return stage._replace(attention=fused_if_possible(stage.attention))
        return stage

    def _load(self, indices: range) -> None:
        """Puts these layers on the devices. The host holds one layer at a time."""
        if missing := [index for index in indices if index not in self._layers]:
            for index in tqdm(missing, desc="Loading the model", unit="layer", delay=10, leave=False):
                weights = self._architecture.layer(self._tensor, self.config, index)
                self._layers[index] = self._to_devices(weights, axis=0)

    @functools.cached_property
    def _embedding(self) -> decoder.Embedding:
        tokens = self._tensor(self._architecture.tokens)
        positions = self._tensor(self._architecture.positions) if self._architecture.positions else None
        return self._to_devices(decoder.Embedding(tokens, positions), axis=1)

    @functools.cached_property
    def _head(self) -> decoder.Head:
        has_bias = self.spec.norm.centres
        norm = self._to_devices(affine(self._tensor, self._architecture.final_norm, has_bias), axis=0)
        if not self._head_name:
            return decoder.Head(norm, self._embedding.tokens)
        return decoder.Head(norm, self._to_devices(self.repository.tensor(self._head_name).read(), axis=1))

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
        return self.repository.tensor(self._prefix + name).read()

    def _to_devices(self, weights: Any, axis: int) -> Any:
        """Sends weights to the devices as they are stored, and casts them there. Matrices are sharded along `axis`."""

        def send(weight: np.ndarray) -> Array:
            dtype, sharding = placement(weight.shape, self.dtype, self._mesh, axis)
            return jax.device_put(weight, sharding).astype(dtype)

        # Without the wait, the host would read on, and hold every layer that is not yet sent.
        return jax.block_until_ready(jax.tree.map(send, weights))


class _Rows:
    """The tokens of one pass, on the devices. It moves other arrays of that pass between the host and the devices.

    Rows of zeros are added until every device has as many. If `is_padded`, columns are added on the left up to one of
    few lengths, so that a new prompt seldom needs a new program. The host sees neither.
    """

    def __init__(self, tokens: Tokens, by_row: NamedSharding, is_padded: bool):
        self.tokens = tokens
        self._by_row = by_row
        self._count, length = tokens.ids.shape
        self._padding = _padded_length(length) - length if is_padded else 0
        self.ids = self.shard(np.pad(tokens.ids, [(0, 0), (self._padding, 0)]))
        self.positions = self.shard(np.pad(tokens.positions, [(0, 0), (self._padding, 0)], constant_values=-1))

    def columns(self, output: Output) -> Int[Array, " n"] | None:
        """Returns the column of each row at which an output is computed, or None for all columns."""
        return self.shard(self.tokens.last + self._padding) if output is NEXT_LOGITS else None

    def edited(self, activations: Float[Array, "n T d"], edit: AnyEdit) -> Float[Array, "n T d"]:
        """Returns the activations after an edit."""
        if isinstance(edit, Replacement):
            return self.send(edit.activations)
        return self.send(edit.apply(self.fetch(activations), self.tokens.ids))

    def send(self, values: Float[ArrayLike, "n *T width"]) -> Array:
        """Puts activations, logits or their gradients on the devices."""
        array = np.asarray(values, np.float32)
        return self.shard(np.pad(array, [(0, 0), (self._padding, 0), (0, 0)]) if array.ndim == 3 else array)

    def fetch(self, values: Float[Array, "n *T width"]) -> np.ndarray:
        """The inverse of `send`."""
        array = np.array(values)[: self._count]
        return array[:, self._padding :] if array.ndim == 3 else array

    def trim(self, array: Array) -> Array:
        """Drops the added rows, and leaves the others on the devices."""
        return array if len(array) == self._count else array[: self._count]

    def shard(self, array: np.ndarray) -> Array:
        """Shares an array's rows among the devices."""
        padding = [(0, -len(array) % self._by_row.mesh.size)] + [(0, 0)] * (array.ndim - 1)
        return jax.device_put(np.pad(array, padding), self._by_row)


def placement(shape: tuple[int, ...], dtype: str, mesh: Any, axis: int) -> tuple[str, NamedSharding]:
    """Returns a weight's type and sharding on the devices. All but matrices are small, and stay whole in float32."""
    if len(shape) != 2:
        return "float32", NamedSharding(mesh, PartitionSpec())
    axes = [None, None]
    if shape[axis] % mesh.size == 0:
        axes[axis] = mesh.axis_names[0]
    return dtype, NamedSharding(mesh, PartitionSpec(*axes))


def _replaced_before(place: Place, edits: Sequence[AnyEdit]) -> Replacement | None:
    """Returns the last replacement of the whole residual stream up to this place, if there is one."""
    replacements = [edit for edit in edits if isinstance(edit, Replacement) and edit.site == "residual"]
    earlier = [edit for edit in replacements if depth(edit.place) <= depth(place)]
    return max(earlier, key=lambda edit: edit.layer, default=None)


def _padded_length(length: int) -> int:
    """Returns the next power of two, or for a long prompt the next multiple of 256."""
    return min(max(_SHORTEST_PADDED_PROMPT, 2 ** (length - 1).bit_length()), round_up(length, 256))

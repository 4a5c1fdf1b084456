"""A language model on this host's devices."""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Float, Int

from bsf_jax.errors import BsfError
from bsf_jax.lm import decoder, gpt2
from bsf_jax.lm.repository import Repository

_FAMILIES = {"gpt2": gpt2}


class LanguageModel:
    """Every local device holds the layers that were asked for, and takes a share of the sequences."""

    def __init__(self, repository: Repository, dtype: str):
        if dtype not in ("float32", "bfloat16"):
            raise BsfError(f"The model's dtype must be float32 or bfloat16, not {dtype!r}.")
        model_type = repository.config.model_type
        if model_type not in _FAMILIES:
            raise BsfError(f"{repository.name} is a {model_type} model. Supported families: {', '.join(_FAMILIES)}.")
        self.repository = repository
        self.dtype = dtype
        self._family = _FAMILIES[model_type]
        self.architecture: decoder.Architecture = self._family.architecture(repository.config)
        self._mesh = Mesh(np.array(jax.local_devices()), ("sequences",))
        self._layers: dict[int, decoder.Layer] = {}

    def check_site(self, layer: int, context_length: int) -> None:
        name, architecture = self.repository.name, self.architecture
        if not 0 <= layer < architecture.num_layers:
            raise BsfError(f"Layer {layer} is out of range: {name} has layers 0 to {architecture.num_layers - 1}.")
        if context_length > architecture.max_positions:
            raise BsfError(f"A context of {context_length} is too long: {name} takes {architecture.max_positions}.")

    def cost(self, layer: int) -> tuple[int, int]:
        """Up to this layer: the bytes of the weights on each device, and the matmuls' operations for each token."""
        sizes = self.architecture
        weights = (layer + 1) * sizes.width * (4 * sizes.width + 2 * sizes.mlp_width)
        embeddings = (sizes.vocabulary_size + sizes.max_positions) * sizes.width
        return (weights + embeddings) * jnp.dtype(self.dtype).itemsize, 2 * weights

    def residual(self, token_ids: Int[ArrayLike, "n T"], layer: int) -> Float[Array, "n T d"]:
        """The residual stream leaving block `layer`, counted from zero, before any final norm. Pad on the right."""
        ids = self._checked(np.asarray(token_ids))
        self.check_site(layer, ids.shape[1])
        padded = np.pad(ids, ((0, -len(ids) % self._mesh.size), (0, 0)))
        sharded = jax.device_put(padded, NamedSharding(self._mesh, PartitionSpec("sequences")))
        residual = decoder.embed(self._embedding, sharded)
        for index, scale in enumerate(self.architecture.attention_scales[: layer + 1]):
            if index not in self._layers:
                self._layers[index] = self._family.layer(self._load, index)
            residual = decoder.apply_layer(self._layers[index], residual, self.architecture, scale)
        return residual if len(padded) == len(ids) else residual[: len(ids)]

    def _checked(self, ids: np.ndarray) -> Int[np.ndarray, "n T"]:
        if ids.ndim != 2 or not ids.size or not np.issubdtype(ids.dtype, np.integer):
            raise BsfError(f"Token ids must be integers of shape [sequences, positions], not {ids.dtype} {ids.shape}.")
        if ids.min() < 0 or ids.max() >= self.architecture.vocabulary_size:  # JAX would clamp them in silence
            raise BsfError(f"Token ids must lie between 0 and {self.architecture.vocabulary_size - 1}.")
        return ids.astype(np.int32)

    @functools.cached_property
    def _embedding(self) -> decoder.Embedding:
        return self._family.embedding(self._load)

    def _load(self, name: str) -> Array:
        weight = self.repository.tensor(name).astype(jnp.dtype(self.dtype), copy=False)
        return jax.device_put(weight, NamedSharding(self._mesh, PartitionSpec()))


def load(name: str | os.PathLike[str], revision: str | None = None, dtype: str = "float32") -> LanguageModel:
    """Opens a Hugging Face model by its name on the Hub or its local folder. `dtype` is that of its matmuls."""
    return LanguageModel(Repository(os.fspath(name), revision), dtype)

"""Applies an exported dictionary on this host's devices, sharded by block."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jaxtyping import Array, Float

from bsf_jax.codes import Codes
from bsf_jax.config import default_config
from bsf_jax.devices.mesh import BY_TOKEN, DATA, MODEL, local_mesh
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.kernels.choice import Hardware, Kernels, Sizes, choose
from bsf_jax.kernels.trials import verified
from bsf_jax.kinds import KINDS
from bsf_jax.model import class_of
from bsf_jax.model.dictionary import ShardedDictionary, shortlist_length
from bsf_jax.model.operations import Operations

_REQUESTS = {"select": "auto", "energy": "auto", "decode": "auto", "update": "xla", "dtype": "auto"}
_FIRST_GUESS_AT_K = 16  # a thresholded dictionary does not say how many blocks its tokens use


class MeshEncoder:
    """Gives the codes of `analysis.Dictionary.encode`, through the class that trains the dictionary's kind."""

    def __init__(self, record: DictionaryRecord, batch_size: int = 4096):
        num_blocks, size, width = record.frames.shape
        self._record = record
        self._mesh = local_mesh(num_blocks)
        self._batch_size = -(-batch_size // self._mesh.shape[DATA]) * self._mesh.shape[DATA]
        self._sizes = Sizes(num_blocks, size, width, record.k or _FIRST_GUESS_AT_K, KINDS[record.kind])
        self._operations = Operations(self._mesh, self._checked_kernels())
        shapes = self._without_weights(self._sizes)
        # A file holds no offset, since its mean includes that.
        params = {name: np.zeros(shape.shape, np.float32) for name, shape in shapes.parameters.items()}
        params |= class_of(record.kind).parameters_from(record.tensors)
        specs = shapes.partition_specs
        self._params = {name: jax.device_put(params[name], NamedSharding(self._mesh, specs[name])) for name in specs}
        self._compiled = jax.jit(self._encode, static_argnums=0)

    def __call__(self, x: Float[np.ndarray, "N d"]) -> Codes:
        """Returns the codes of raw activations."""
        starts = range(0, max(1, len(x)), self._batch_size)
        return Codes.join([self._encode_batch(x[start : start + self._batch_size]) for start in starts])

    def _checked_kernels(self) -> Kernels:
        """Returns the kernels that training would take, less any that fails its trial on this device."""
        hardware = Hardware.of(self._mesh.local_devices[0])
        sizes = self._sizes._replace(k=shortlist_length(self._sizes.k)).of_one_shard(self._mesh.shape[MODEL])
        kernels = choose(_REQUESTS, hardware, sizes)
        if kernels.decode in ("dense", "pallas"):  # those serve only training
            kernels = choose(_REQUESTS | {"decode": "sparse"}, hardware, sizes)
        return verified(kernels, _REQUESTS, sizes, tokens=self._batch_size // self._mesh.shape[DATA])

    def _encode_batch(self, x: Float[np.ndarray, "N d"]) -> Codes:
        padded = np.pad(x, ((0, self._batch_size - len(x)), (0, 0)))
        batch = jax.device_put(padded, NamedSharding(self._mesh, BY_TOKEN))
        codes = Codes(*(np.asarray(array)[: len(x)] for array in self._compiled(self._sizes, self._params, batch)))
        if self._record.k:
            return codes
        is_full = (codes.blocks[:, -1] >= 0).any()
        if is_full and codes.blocks.shape[1] < self._sizes.num_blocks:  # more blocks may pass their thresholds
            self._sizes = self._sizes._replace(k=2 * self._sizes.k)
            return self._encode_batch(x)
        return codes.trimmed()

    def _encode(self, sizes: Sizes, params: dict[str, Array], raw: Float[Array, "B d"]) -> Codes:
        dictionary = nnx.merge(nnx.graphdef(self._without_weights(sizes)), params)
        return dictionary.encode(self._record.normalization.apply(raw.astype(jnp.float32)))

    def _without_weights(self, sizes: Sizes) -> ShardedDictionary:
        dictionary_class = class_of(self._record.kind)
        return nnx.eval_shape(lambda: dictionary_class(sizes, self._operations, default_config(), rngs=nnx.Rngs(0)))

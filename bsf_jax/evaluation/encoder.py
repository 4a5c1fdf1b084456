"""Applies a dictionary on this host's devices, sharded by block."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Float

from bsf_jax.analysis.dictionary import widened
from bsf_jax.formats.codes import Codes
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.kernels.choice import Kernels
from bsf_jax.kernels.reconstruct.xla import project
from bsf_jax.mesh import BY_BLOCK, BY_TOKEN, DATA, MODEL, in_turn, local_mesh, on_each_shard
from bsf_jax.model.selection import least_energy, select

_FIRST_SLOTS = 64
_LEAST_THRESHOLD = 1e-12  # energies are in units of the threshold, and a ReLU's is zero


class MeshEncoder:
    """Gives the codes that `Dictionary.encode` gives, in float32 on every platform."""

    def __init__(self, record: DictionaryRecord, batch_size: int = 4096):
        self._record, self._mesh = record, local_mesh(len(record.frames))
        self._batch_size = -(-batch_size // self._mesh.shape[DATA]) * self._mesh.shape[DATA]
        self._kernels = Kernels(decode="sparse", platform=self._mesh.local_devices[0].platform)
        self._slots = record.k or min(_FIRST_SLOTS, len(record.frames))
        bias = np.zeros(record.frames.shape[:2], np.float32) if record.bias is None else record.bias
        unit = np.ones_like(record.gain) if record.threshold is None else record.threshold.clip(_LEAST_THRESHOLD)
        terms = record.encoder_rows * record.gain[:, None, None], bias, 1 / unit
        self._terms = jax.device_put(terms, NamedSharding(self._mesh, BY_BLOCK))
        self._compiled = jax.jit(self._encode, static_argnames="slots")

    def __call__(self, x: Float[np.ndarray, "N d"]) -> Codes:
        parts = [
            self._batch(x[start : start + self._batch_size]) for start in range(0, max(1, len(x)), self._batch_size)
        ]
        return Codes(*map(np.concatenate, zip(*(widened(part, self._slots) for part in parts), strict=True)))

    def _batch(self, x: Float[np.ndarray, "N d"]) -> Codes:
        padded = np.pad(x, ((0, self._batch_size - len(x)), (0, 0)))
        batch = jax.device_put(padded, NamedSharding(self._mesh, BY_TOKEN))
        with in_turn():
            found = self._compiled(self._terms, batch, self._slots)
        codes = Codes(*(np.asarray(array)[: len(x)] for array in found))
        if self._record.k:
            return codes
        if self._slots < len(self._record.frames) and (codes.blocks[:, -1] >= 0).any():  # more may be active
            self._slots = min(2 * self._slots, len(self._record.frames))
            return self._batch(x)
        order = np.argsort(-codes.norms, axis=1, kind="stable")
        return Codes(
            np.take_along_axis(codes.blocks, order, 1), np.take_along_axis(codes.coordinates, order[..., None], 1)
        )

    def _encode(self, terms: tuple[Array, ...], raw: Float[Array, "B d"], slots: int) -> tuple[Array, Array]:
        on_shard = on_each_shard(functools.partial(self._on_shard, slots), self._mesh, (BY_BLOCK, BY_TOKEN), BY_TOKEN)
        return on_shard(terms, self._record.normalization.apply(raw.astype(jnp.float32)))

    def _on_shard(self, slots: int, terms: tuple[Array, ...], x: Float[Array, "B d"]) -> tuple[Array, Array]:
        (rows, bias, gain), kind = terms, self._record.traits
        encode = self._kernels.encoder(rows, jnp.broadcast_to(gain[:, None], bias.shape), bias, kind.is_rectified)
        blocks, energies, mine = select(self._kernels, self._mesh, encode, rows.shape, x, slots)
        coordinates = project(rows, mine, x) + bias.at[mine].get(mode="fill", fill_value=0)
        if self._mesh.shape[MODEL] > 1:
            coordinates = jax.lax.psum(coordinates, MODEL)
        is_active = energies > least_energy(kind)
        return jnp.where(is_active, blocks, -1), coordinates * is_active[..., None]

"""Applies a dictionary on this host's devices, sharded by block."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Float

from bsf_jax.analysis.dictionary import shrunk, widened
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.token_codes import Codes
from bsf_jax.kernels.allocator import keep_freed_memory
from bsf_jax.kernels.choice import Hardware, Kernels, Sizes, choose
from bsf_jax.kernels.reconstruct.xla import project
from bsf_jax.kernels.trials import failure_of, verified
from bsf_jax.mesh import BY_BLOCK, BY_TOKEN, DATA, MODEL, local_mesh, on_each_shard
from bsf_jax.model.selection import select

_REQUESTS = {"select": "auto", "energy": "auto", "decode": "sparse", "update": "xla", "dtype": "auto"}
_FIRST_CANDIDATES = 64  # where thresholds decide
_LEAST_THRESHOLD = 1e-12  # energies are in units of the threshold, and a ReLU's is zero


class MeshEncoder:
    """Gives the codes of `Dictionary.encode`.

    It shortlists more than k blocks in bfloat16, then ranks the shortlist in float32.
    """

    def __init__(self, record: DictionaryRecord, batch_size: int = 4096):
        self._record, self._mesh = record, local_mesh(len(record.frames))
        self._batch_size = -(-batch_size // self._mesh.shape[DATA]) * self._mesh.shape[DATA]
        hardware = Hardware.of(self._mesh.local_devices[0])
        if hardware.platform == "cpu":
            keep_freed_memory()
        self._candidates = min(record.k + 3 + record.k // 8 if record.k else _FIRST_CANDIDATES, len(record.frames))
        self._kernels = self._checked_kernels(hardware)
        bias = np.zeros(record.frames.shape[:2], np.float32) if record.bias is None else record.bias
        unit = np.ones_like(record.gain) if record.threshold is None else record.threshold.clip(_LEAST_THRESHOLD)
        terms = record.encoder_rows * record.gain[:, None, None], bias, 1 / unit
        self._terms = jax.device_put(terms, NamedSharding(self._mesh, BY_BLOCK))
        self._compiled = jax.jit(self._encode, static_argnames="count")

    def __call__(self, x: Float[np.ndarray, "N d"]) -> Codes:
        starts = range(0, max(1, len(x)), self._batch_size)
        parts = [self._batch(x[start : start + self._batch_size]) for start in starts]
        slots = max(part.blocks.shape[1] for part in parts)
        return Codes(*map(np.concatenate, zip(*(widened(part, slots) for part in parts), strict=True)))

    def _checked_kernels(self, hardware: Hardware) -> Kernels:
        """Those that training would take, less any that fails its trial on this device."""
        num_blocks, size, width = self._record.frames.shape
        share = num_blocks // self._mesh.shape[MODEL]
        sizes = Sizes(share, size, width, min(self._candidates, share), self._record.traits.is_tied)
        kernels = choose(_REQUESTS, hardware, sizes)
        if hardware.has_avx512_bf16:  # even for a small dictionary, since float32 has the last word
            kernels = dataclasses.replace(kernels, energy="bfloat16")
        tokens = self._batch_size // self._mesh.shape[DATA]
        return verified(kernels, _REQUESTS, functools.partial(failure_of, sizes=sizes, tokens=tokens))

    def _batch(self, x: Float[np.ndarray, "N d"]) -> Codes:
        record, padded = self._record, np.pad(x, ((0, self._batch_size - len(x)), (0, 0)))
        batch = jax.device_put(padded, NamedSharding(self._mesh, BY_TOKEN))
        found = self._compiled(self._terms, batch, self._candidates)
        blocks, coordinates = (np.asarray(array)[: len(x)] for array in found)
        strengths = coordinates[..., 0] if record.traits.is_rectified else Codes(blocks, coordinates).norms
        is_active = strengths > (0 if record.traits.is_rectified else -1)
        if record.threshold is not None:
            is_active = strengths > record.threshold[blocks]
            if self._candidates < len(record.frames) and is_active[:, -4:].any():  # more may be
                self._candidates = min(2 * self._candidates, len(record.frames))
                return self._batch(x)
        order = np.argsort(np.where(is_active, -strengths, 1), axis=1, kind="stable")
        chosen = np.arange(len(x))[:, None], order[:, : record.k or max(1, is_active.sum(1).max(initial=0))]
        codes = Codes(np.where(is_active, blocks, -1)[chosen], (coordinates * is_active[..., None])[chosen])
        return shrunk(record, codes) if record.traits.is_shrunk else codes

    def _encode(self, terms: tuple[Array, ...], raw: Float[Array, "B d"], count: int) -> tuple[Array, Array]:
        on_shard = on_each_shard(functools.partial(self._on_shard, count), self._mesh, (BY_BLOCK, BY_TOKEN), BY_TOKEN)
        return on_shard(terms, self._record.normalization.apply(raw.astype(jnp.float32)))

    def _on_shard(self, count: int, terms: tuple[Array, ...], x: Float[Array, "B d"]) -> tuple[Array, Array]:
        (rows, bias, gain), kind = terms, self._record.traits
        encode = self._kernels.encoder(rows, jnp.broadcast_to(gain[:, None], bias.shape), bias, kind.is_rectified)
        blocks, _, mine = select(self._kernels, self._mesh, encode, rows.shape, x, count)
        coordinates = project(rows, mine, x) + bias.at[mine].get(mode="fill", fill_value=0)
        return blocks, jax.lax.psum(coordinates, MODEL) if self._mesh.shape[MODEL] > 1 else coordinates

"""Which back end runs each operation. Every such decision is made here, from the shape and the hardware."""

import dataclasses
import functools
import importlib
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from bsf_jax.errors import BsfError
from bsf_jax.kernels.energy import xla as energy_xla
from bsf_jax.kernels.reconstruct import dense, sparse
from bsf_jax.kernels.tiling import LANES, pad_to_multiple
from bsf_jax.kernels.top_k import reference as top_k_reference
from bsf_jax.kinds import KINDS, Kind

OPERATIONS = ("select", "energy", "decode", "update")
OLDEST_JAX_FOR_GPU = (0, 11, 2)
_SHARED_MEMORY_BYTES = 220 * 1024
# The G/k at which gathers overtake four more matmuls: measured on CPU, and taken from the roofline for H100.
_SPARSE_FROM = {"cpu": 16, "gpu": 256}
_NUMBA_FROM_FLOATS = 2**16  # a smaller dictionary gains too little to pay for loading Numba
_ROUNDED_FROM_FLOATS = 2**21  # and a smaller one than this, too little to give up float32 for
_CPU_FACTS = Path("/proc/cpuinfo")


class Hardware(NamedTuple):
    """What the choice of kernels needs to know about a device."""

    platform: str  # cpu, gpu or tpu
    compute_capability: str = ""  # NVIDIA's, such as "9.0" for H100
    fastest_products: str = "float32"  # of a CPU: float32, int16 or bfloat16

    @classmethod
    def of(cls, device: Any) -> "Hardware":
        """Describes a JAX device."""
        if device.platform != "cpu":
            return cls(device.platform, getattr(device, "compute_capability", ""))
        flags = _CPU_FACTS.read_text().split() if _CPU_FACTS.exists() else []
        if "amx_bf16" in flags:
            return cls("cpu", fastest_products="bfloat16")
        return cls("cpu", fastest_products="int16" if "avx2" in flags else "float32")


class Sizes(NamedTuple):
    """A dictionary's G, b, d and k, and its kind."""

    num_blocks: int
    block_size: int
    width: int
    k: int
    kind: Kind = KINDS["grassmannian"]

    @property
    def frames_shape(self) -> tuple[int, int, int]:
        """The shape of the frames: G, b and d."""
        return self.num_blocks, self.block_size, self.width

    @property
    def ranked_rows(self) -> int:
        """How many of a block's rows count towards its score."""
        return min(self.kind.rule.rows or self.block_size, self.block_size)

    @property
    def floats(self) -> int:
        """How many numbers the frames hold, with the encoder if there is one."""
        return math.prod(self.frames_shape) * (1 if self.kind.is_tied else 2)

    def of_one_shard(self, shards: int) -> "Sizes":
        """Returns the sizes that a device sees, when the blocks are divided among `shards` devices."""
        num_blocks = self.num_blocks // shards
        return self._replace(num_blocks=num_blocks, k=min(self.k, num_blocks))


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The back end of each operation. The defaults are the references, which run anywhere."""

    select: str = "xla"
    energy: str = "xla"
    decode: str = "dense"
    update: str = "xla"
    dtype: str = "float32"
    platform: str = "cpu"
    interpret: Any = None  # a Pallas interpreter's parameters, to run the platform's kernels on CPU

    def __str__(self) -> str:
        return ", ".join(f"{name} {getattr(self, name)}" for name in (*OPERATIONS, "dtype"))

    def top_k(self, energies: Float[Array, "B G"], k: int) -> Int[Array, "B k"]:
        """Returns the places of each row's k largest energies, largest first. Ties go to the lower place."""
        if self.select == "pallas":
            return self._pallas("top_k", "top_k")(energies, k)
        if self.select == "numba":
            return _back_end("top_k", "numba").top_k(energies, k)
        if self.platform == "gpu":
            return top_k_reference.top_k_on_gpu(energies, k)
        return top_k_reference.top_k(energies, k)

    def best_blocks(
        self,
        rows: Float[Array, "G b d"],
        gains: Float[Array, "G r"],
        bias: Float[Array, "G b"] | None,
        is_rectified: bool,
        x: Float[Array, "B d"],
        k: int,
    ) -> tuple[Int[Array, "B k"], Float[Array, "B k"]]:
        """Returns each token's k blocks of largest energy, and their energies. Only a block's first r rows count."""
        if self.energy == "numba":
            return _back_end("energy", "numba").best_blocks(rows, gains, bias, is_rectified, x, k)
        energies_of = self.scorer(rows[:, : gains.shape[1]], gains, bias, is_rectified)

        def best_of(x: Array) -> tuple[Array, Array]:
            energies = energies_of(x)
            blocks = self.top_k(energies, k)
            return blocks, jnp.take_along_axis(energies, blocks, axis=1)

        pieces = -(-len(x) // self.selection_tokens(len(x), gains.size))
        if pieces == 1:
            return best_of(x)
        blocks, energies = jax.lax.map(best_of, pad_to_multiple(x, 0, pieces).reshape(pieces, -1, x.shape[1]))
        return blocks.reshape(-1, k)[: len(x)], energies.reshape(-1, k)[: len(x)]

    def scorer(
        self,
        rows: Float[Array, "G b d"],
        gains: Float[Array, "G b"],
        bias: Float[Array, "G b"] | None = None,
        is_rectified: bool = False,
    ) -> Callable[[Float[Array, "B d"]], Float[Array, "B G"]]:
        """Returns a function that gives every block's energy, |gains * (rows x + bias)|^2, for some tokens."""
        if self.energy == "pallas":
            packed = _back_end("energy", self.platform).pack(rows, gains, self.dtype)
            return functools.partial(self._pallas("energy", "energies"), packed, is_rectified=is_rectified)
        gains = gains.T
        if self.energy == "bfloat16":
            codes_of = energy_xla.in_bfloat16(rows)
            gains = jax.lax.optimization_barrier(gains)  # transposed once, and not again for every token
        elif self.platform == "cpu" and self.decode != "dense":
            codes_of = energy_xla.in_place(rows, self.dtype)
        else:
            codes_of = energy_xla.reference(rows, self.dtype)
        return lambda x: energy_xla.sum_of_squares(codes_of(x), gains, bias, is_rectified)

    def reconstruct(
        self, frames: Array, gain: Array, blocks: Array, x: Array, emphasis: Array | None = None
    ) -> Float[Array, "B d"]:
        """Returns the sum of gain_g D_g^T D_g x over each token's blocks."""
        blocks, emphasis = self._empty_slots_last(blocks, emphasis)
        return self._decoder("reconstruct")(frames, gain, blocks, x, emphasis)

    def reconstruct_untied(
        self, encoder: Array, bias: Array, frames: Array, blocks: Array, gates: Array, x: Array
    ) -> Float[Array, "B d"]:
        """Returns the sum of gate * D_g^T (E_g x + bias_g) over each token's blocks."""
        blocks, gates = self._empty_slots_last(blocks, gates)
        return self._decoder("reconstruct_untied")(encoder, bias, frames, blocks, gates, x)

    def selection_tokens(self, tokens: int, latents: int) -> int:
        """Returns how many tokens to select blocks for at a time. On CPU, their codes should stay in the cache."""
        if self.platform != "cpu" or self.decode == "dense":  # dense decoding reuses the codes of the whole batch
            return tokens
        return min(tokens, max(256, 2**22 // latents))

    @property
    def update_frames(self) -> Callable[..., tuple[Array, ...]]:
        """The optimiser's whole step for the frames, in one pass. The `xla` back end has no such kernel."""
        if self.update == "numba":
            return _back_end("update", "numba").update_frames
        return self._pallas("update", "update_frames")

    @property
    def plain_sparse_ops(self) -> sparse.SparseOps:
        """The sparse operations that take any slot being empty, unlike the Pallas ones."""
        back_end = _back_end("reconstruct", "numba" if self.decode == "numba" else "xla")
        return sparse.SparseOps(back_end.project, back_end.combine, back_end.accumulate)

    def _empty_slots_last(self, blocks: Int[Array, "B k"], by_slot: Any) -> tuple[Int[Array, "B k"], Any]:
        """Sorts the slots for the Pallas kernels, which stop at a token's first empty one."""
        if self.decode != "pallas":
            return blocks, by_slot
        order = jnp.argsort(blocks)
        return jax.tree.map(lambda values: jnp.take_along_axis(values, order, axis=1), (blocks, by_slot))

    def _decoder(self, function: str) -> Callable[..., Array]:
        if self.decode == "dense":
            return functools.partial(getattr(dense, function), self.dtype)
        if self.decode == "pallas":
            ops = sparse.SparseOps(*(self._pallas("reconstruct", name) for name in sparse.SparseOps._fields))
        else:
            ops = self.plain_sparse_ops
        return functools.partial(getattr(sparse, function), ops, jnp.dtype(self.dtype))

    def _pallas(self, operation: str, name: str) -> Callable[..., Any]:
        kernel = getattr(_back_end(operation, self.platform), name)
        return functools.partial(kernel, interpret=self.interpret) if self.interpret else kernel


def _back_end(operation: str, name: str) -> Any:
    # Imported on use: Pallas and Numba are slow to import, and old releases of JAX lack what the GPU kernels need.
    return importlib.import_module(f"bsf_jax.kernels.{operation}.{name}")


def choose(requests: Mapping[str, str], hardware: Hardware, sizes: Sizes) -> Kernels:
    """Returns the kernels for the `kernels` section of a config. A back end that is named is used, or refused."""
    dtype = requests["dtype"]
    if dtype == "auto":
        dtype = "float32" if hardware.platform == "cpu" else "bfloat16"
    can_use_numba = hardware.platform == "cpu" and dtype == "float32"
    named = {operation: requests[operation] for operation in OPERATIONS if requests[operation] != "auto"}
    unmet = {operation: _unmet_need(operation, hardware, sizes, dtype) for operation in OPERATIONS}
    for operation, back_end in named.items():
        if back_end == "pallas" and unmet[operation]:
            raise BsfError(f"kernels.{operation}=pallas cannot run here: it needs {unmet[operation]}.")
        if back_end == "numba" and not can_use_numba:
            raise BsfError(f"kernels.{operation}=numba cannot run here: it needs a CPU, and float32.")

    best = {operation: "xla" if need else "pallas" for operation, need in unmet.items()}
    if can_use_numba and sizes.floats >= _NUMBA_FROM_FLOATS:
        best |= dict.fromkeys(("select", "decode", "update"), "numba")
    elif sizes.num_blocks < sizes.k * _SPARSE_FROM.get(hardware.platform, math.inf):
        best["decode"] = "dense"
    elif hardware.platform == "cpu":
        best["decode"] = "sparse"
    elif unmet["decode"]:
        best["decode"] = "dense"

    if named.get("decode", best["decode"]) == "dense":
        best["energy"] = "xla"  # it shares the decoder's matmul
    elif requests["dtype"] != "float32" and sizes.floats >= _ROUNDED_FROM_FLOATS:
        if hardware.fastest_products == "bfloat16":
            best["energy"] = "bfloat16"
        elif hardware.fastest_products == "int16" and can_use_numba:
            best["energy"] = "numba"
    return Kernels(**best | named, dtype=dtype, platform=hardware.platform)


def _unmet_need(operation: str, hardware: Hardware, sizes: Sizes, dtype: str) -> str | None:
    """Returns the first thing that the operation's Pallas kernel needs and does not have."""
    if hardware.platform == "tpu" and operation == "select":
        return None
    is_hopper = hardware.compute_capability == "9.0"
    is_blackwell = hardware.compute_capability.startswith("10.")
    devices = "a Hopper or Blackwell GPU, or a TPU" if operation == "select" else "a Hopper or Blackwell GPU"
    needs = {
        devices: is_hopper or is_blackwell,
        "jax 0.11.2 or later, and so Python 3.12": jax.__version_info__ >= OLDEST_JAX_FOR_GPU,
    }
    if operation == "energy":
        needs["a Hopper GPU"] = is_hopper
        needs["bfloat16"] = dtype == "bfloat16"
        needs["blocks of at most 8"] = sizes.ranked_rows <= 8
        needs["a Grassmannian dictionary"] = sizes.kind.is_tied
    if operation == "update":
        needs["a width of at most 8192 that divides by 128"] = sizes.width <= 8192 and sizes.width % LANES == 0
        # The factorisation is spelt out, and for blocks of 16 it takes minutes to compile.
        fits = 4 * sizes.block_size * sizes.width <= _SHARED_MEMORY_BYTES
        needs["blocks of at most 8, which fit in shared memory"] = sizes.block_size <= 8 and fits
    return next((need for need, is_met in needs.items() if not is_met), None)

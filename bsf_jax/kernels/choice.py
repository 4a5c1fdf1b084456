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
from bsf_jax.kernels.energy import cpu as energy_cpu
from bsf_jax.kernels.energy import reference as energy_reference
from bsf_jax.kernels.reconstruct import dense, sparse, xla
from bsf_jax.kernels.tiling import LANES
from bsf_jax.kernels.top_k import reference as top_k_reference
from bsf_jax.kinds import KINDS, Kind

OPERATIONS = ("select", "energy", "decode", "update")
OLDEST_JAX_FOR_GPU = (0, 11, 2)
_SHARED_MEMORY_BYTES = 220 * 1024
# The G/k at which gathers overtake four more matmuls: measured on CPU, and taken from the roofline for H100.
_SPARSE_FROM = {"cpu": 16, "gpu": 256}
_ROUNDED_FROM_FLOATS = 2**22  # a smaller dictionary gains too little to give up float32 for
_CPU_FACTS = Path("/proc/cpuinfo")


class Hardware(NamedTuple):
    """What the choice of kernels needs to know about a device."""

    platform: str  # cpu, gpu or tpu
    compute_capability: str = ""  # NVIDIA's, such as "9.0" for H100
    has_avx512_bf16: bool = False

    @classmethod
    def of(cls, device: Any) -> "Hardware":
        """Describes a JAX device."""
        has_avx512_bf16 = device.platform == "cpu" and _CPU_FACTS.exists() and "avx512_bf16" in _CPU_FACTS.read_text()
        return cls(device.platform, getattr(device, "compute_capability", ""), has_avx512_bf16)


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
        return 1 if self.kind.is_anchored else self.block_size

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
            return self.pallas("top_k", "top_k")(energies, k)
        if self.platform == "gpu":
            return top_k_reference.top_k_on_gpu(energies, k)
        return top_k_reference.top_k(energies, k)

    def scorer(
        self,
        rows: Float[Array, "G b d"],
        gains: Float[Array, "G b"],
        bias: Float[Array, "G b"] | None = None,
        is_rectified: bool = False,
    ) -> Callable[[Float[Array, "B d"]], Float[Array, "B G"]]:
        """Returns a function that gives every block's energy, |gains * (rows x + bias)|^2, for some tokens."""
        if self.energy == "pallas":
            packed = self._back_end("energy").pack(rows, gains, self.dtype)
            return functools.partial(self.pallas("energy", "energies"), packed, is_rectified=is_rectified)
        options: dict[str, Any] = {"bias": bias, "is_rectified": is_rectified}
        if self.energy == "bfloat16":
            return functools.partial(energy_cpu.energies, energy_cpu.pack(rows, gains), **options)
        # Dense decoding takes the reference, because the two then share one matmul.
        if self.platform == "cpu" and self.decode != "dense":
            return functools.partial(energy_cpu.unpacked_energies, rows.astype(self.dtype), gains, **options)
        return functools.partial(energy_reference.energies, energy_reference.pack(rows, gains, self.dtype), **options)

    def reconstruct(self, frames: Array, gain: Array, blocks: Array, x: Array) -> Float[Array, "B d"]:
        """Returns the sum of gain_g D_g^T D_g x over each token's blocks."""
        return self._decoder("reconstruct")(frames, gain, blocks, x)

    def reconstruct_untied(
        self, encoder: Array, bias: Array, frames: Array, blocks: Array, gates: Array, x: Array
    ) -> Float[Array, "B d"]:
        """Returns the sum of gate * D_g^T (E_g x + bias_g) over each token's blocks."""
        return self._decoder("reconstruct_untied")(encoder, bias, frames, blocks, gates, x)

    def selection_tokens(self, tokens: int, latents: int) -> int:
        """Returns how many tokens to select blocks for at a time. On CPU, their codes should stay in the cache."""
        if self.platform != "cpu" or self.decode == "dense":  # dense decoding reuses the codes of the whole batch
            return tokens
        return min(tokens, max(256, 2**22 // latents))

    def pallas(self, operation: str, name: str) -> Callable[..., Any]:
        """Returns a function of this platform's Pallas back end for an operation."""
        kernel = getattr(self._back_end(operation), name)
        return functools.partial(kernel, interpret=self.interpret) if self.interpret else kernel

    def _decoder(self, function: str) -> Callable[..., Array]:
        if self.decode == "dense":
            return functools.partial(getattr(dense, function), self.dtype)
        names = sparse.SparseOps._fields
        ops = [self.pallas("reconstruct", name) if self.decode == "pallas" else getattr(xla, name) for name in names]
        return functools.partial(getattr(sparse, function), sparse.SparseOps(*ops), jnp.dtype(self.dtype))

    def _back_end(self, operation: str) -> Any:
        # Imported on use: Pallas is slow to import, and old releases lack what the GPU kernels need.
        return importlib.import_module(f"bsf_jax.kernels.{operation}.{self.platform}")


def choose(requests: Mapping[str, str], hardware: Hardware, sizes: Sizes) -> Kernels:
    """Returns the kernels for the `kernels` section of a config. A back end that is named is used, or refused."""
    dtype = requests["dtype"]
    if dtype == "auto":
        dtype = "float32" if hardware.platform == "cpu" else "bfloat16"
    unmet = {operation: _unmet_need(operation, hardware, sizes, dtype) for operation in OPERATIONS}
    for operation, need in unmet.items():
        if need and requests[operation] == "pallas":
            raise BsfError(f"kernels.{operation}=pallas cannot run here: it needs {need}.")

    best = {operation: "xla" if need else "pallas" for operation, need in unmet.items()}
    if sizes.num_blocks < sizes.k * _SPARSE_FROM.get(hardware.platform, math.inf):
        best["decode"] = "dense"
    elif hardware.platform == "cpu":
        best["decode"] = "sparse"
    elif unmet["decode"]:
        best["decode"] = "dense"
    named = {operation: requests[operation] for operation in OPERATIONS if requests[operation] != "auto"}
    if named.get("decode", best["decode"]) == "dense":
        best["energy"] = "xla"  # it shares the decoder's matmul
    elif hardware.has_avx512_bf16 and requests["dtype"] != "float32" and sizes.floats >= _ROUNDED_FROM_FLOATS:
        best["energy"] = "bfloat16"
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

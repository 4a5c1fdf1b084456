"""Which back end runs each operation. Every such decision is made here, from the shape and the hardware."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from bsf_jax.errors import BsfError
from bsf_jax.kernels.energy import cpu as energy_cpu
from bsf_jax.kernels.energy import reference as energy_reference
from bsf_jax.kernels.reconstruct import dense, sparse, xla
from bsf_jax.kernels.tiling import LANES
from bsf_jax.kernels.top_k import reference as top_k_reference

OPERATIONS = ("select", "energy", "decode", "update")
OLDEST_JAX_FOR_GPU = (0, 11, 2)
_SHARED_MEMORY_BYTES = 220 * 1024
# The G/k at which gathers overtake four more matmuls: measured on CPU, and taken from the roofline for H100.
_SPARSE_FROM = {"cpu": 16, "gpu": 256}
_ROUNDED_FROM_FLOATS = 2**22  # a smaller dictionary gains too little to give up float32 for
_CPU_FACTS = Path("/proc/cpuinfo")


class Hardware(NamedTuple):
    platform: str  # cpu, gpu or tpu
    compute_capability: str = ""  # NVIDIA's, such as "9.0" for H100
    has_avx512_bf16: bool = False

    @classmethod
    def of(cls, device: Any) -> "Hardware":
        has_avx512_bf16 = device.platform == "cpu" and _CPU_FACTS.exists() and "avx512_bf16" in _CPU_FACTS.read_text()
        return cls(device.platform, getattr(device, "compute_capability", ""), has_avx512_bf16)


class Sizes(NamedTuple):
    num_blocks: int
    block_size: int
    width: int
    k: int
    is_tied: bool = True

    @property
    def floats(self) -> int:
        """In the frames, and in the encoder if there is one."""
        return self.num_blocks * self.block_size * self.width * (1 if self.is_tied else 2)


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The defaults are the references, which run anywhere."""

    select: str = "xla"
    energy: str = "xla"
    decode: str = "dense"
    update: str = "xla"
    dtype: str = "float32"
    platform: str = "cpu"
    interpret: Any = None  # a Pallas interpreter's parameters, to run the platform's kernels on CPU

    def __str__(self) -> str:
        return ", ".join(f"{name} {getattr(self, name)}" for name in (*OPERATIONS, "dtype"))

    def top_k(self, energies: Array, k: int) -> Array:
        if self.select == "pallas":
            return self.pallas("top_k", "top_k")(energies, k)
        return (top_k_reference.top_k_on_gpu if self.platform == "gpu" else top_k_reference.top_k)(energies, k)

    def encoder(
        self, rows: Array, gains: Array, bias: Array | None = None, is_rectified: bool = False
    ) -> Callable[[Array], Array]:
        """A function from tokens to energies."""
        if self.energy == "pallas":
            packed = self._back_end("energy").pack(rows, gains, self.dtype)
            return functools.partial(self.pallas("energy", "energies"), packed)
        shift: dict[str, Any] = {"bias": bias, "is_rectified": is_rectified}
        if self.energy == "bfloat16":
            return functools.partial(energy_cpu.energies, energy_cpu.pack(rows, gains), **shift)
        if self.platform == "cpu" and self.decode != "dense":  # which shares the reference's matmul
            return functools.partial(energy_cpu.unpacked_energies, rows.astype(self.dtype), gains, **shift)
        return functools.partial(energy_reference.energies, energy_reference.pack(rows, gains, self.dtype), **shift)

    def reconstruct(self, frames: Array, gain: Array, blocks: Array, x: Array) -> Array:
        return self._decoder("reconstruct")(frames, gain, blocks, x)

    def reconstruct_untied(
        self, encoder: Array, bias: Array, frames: Array, blocks: Array, gates: Array, x: Array
    ) -> Array:
        return self._decoder("reconstruct_untied")(encoder, bias, frames, blocks, gates, x)

    def selection_tokens(self, tokens: int, latents: int) -> int:
        """How many tokens to select for at a time. On CPU, their codes should stay in the cache."""
        if self.platform != "cpu" or self.decode == "dense":  # which reuses the codes of the whole batch
            return tokens
        return min(tokens, max(256, 2**22 // latents))

    def pallas(self, operation: str, name: str) -> Callable[..., Any]:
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
    """Fills in each "auto". A back end that was named is used, or refused with the reason."""
    dtype = requests["dtype"]
    if dtype == "auto":
        dtype = "float32" if hardware.platform == "cpu" else "bfloat16"
    is_sparse = sizes.num_blocks >= sizes.k * _SPARSE_FROM.get(hardware.platform, float("inf"))
    chosen = {}
    for operation in OPERATIONS:
        request, obstacle = requests[operation], _obstacle(operation, hardware, sizes, dtype)
        if request == "pallas" and obstacle:
            raise BsfError(f"kernels.{operation}=pallas cannot run here: it needs {obstacle}.")
        if request != "auto":
            chosen[operation] = request
        elif operation != "decode":
            chosen[operation] = "xla" if obstacle else "pallas"
        elif hardware.platform == "cpu":
            chosen[operation] = "sparse" if is_sparse else "dense"
        else:
            chosen[operation] = "pallas" if is_sparse and not obstacle else "dense"
    if chosen["decode"] == "dense" and requests["energy"] == "auto":
        chosen["energy"] = "xla"  # it shares the decoder's matmul
    elif requests["energy"] == "auto" and requests["dtype"] != "float32" and hardware.has_avx512_bf16:
        chosen["energy"] = "bfloat16" if sizes.floats >= _ROUNDED_FROM_FLOATS else "xla"
    return Kernels(**chosen, dtype=dtype, platform=hardware.platform)


def _obstacle(operation: str, hardware: Hardware, sizes: Sizes, dtype: str) -> str | None:
    """What the operation's Pallas kernel needs and does not have."""
    if hardware.platform == "tpu" and operation == "select":
        return None
    size, width = sizes.block_size, sizes.width
    is_hopper = hardware.compute_capability == "9.0"
    needs = {
        "a Hopper or Blackwell GPU" + ", or a TPU" * (operation == "select"): is_hopper
        or hardware.compute_capability.startswith("10."),
        "jax 0.11.2 or later, and so Python 3.12": jax.__version_info__ >= OLDEST_JAX_FOR_GPU,
    }
    if operation == "energy":
        needs |= {"a Hopper GPU": is_hopper, "bfloat16": dtype == "bfloat16", "blocks of at most 8": size <= 8}
        needs["a Grassmannian dictionary"] = sizes.is_tied
    if operation == "update":
        needs["a width of at most 8192 that divides by 128"] = width <= 8192 and width % LANES == 0
        # The factorisation is spelt out, and for blocks of 16 it takes minutes to compile.
        needs["blocks of at most 8, which fit in shared memory"] = (
            size <= 8 and 4 * size * width <= _SHARED_MEMORY_BYTES
        )
    return next((need for need, is_met in needs.items() if not is_met), None)

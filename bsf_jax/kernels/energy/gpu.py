"""The encoder matmul for Hopper, fused with the sum of squares: the [B, G*b] codes never leave the registers."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from bsf_jax.kernels.tiling import largest_tile, pad_to_multiple

_MAX_COLUMNS = 256  # of one wgmma
_CACHE_LINE = 32  # floats: energies are stored in whole lines
_ROWS = 64  # of one wgmma
_COMPUTE_WARPGROUPS = 2  # they share each tile of the dictionary, which halves its reads from L2
_DEPTH = 64  # 128 bytes, the widest swizzle
_STAGES = 4  # of 48 KiB each, in 227 KiB of shared memory
_TOKEN_TILES_IN_L2 = 16


def pack(frames: Float[Array, "G b d"], gains: Float[Array, "G b"], dtype: Any) -> Float[Array, "tiles b blocks d"]:
    """Scales the rows, and lays them out in tiles.

    In a tile, all the blocks' first rows come first, so that the sum over a block's rows adds whole registers.
    """
    _, size, _ = frames.shape
    blocks = _MAX_COLUMNS // size // _CACHE_LINE * _CACHE_LINE
    scaled = (frames * gains[..., None]).astype(dtype)
    padded = pad_to_multiple(pad_to_multiple(scaled, 0, blocks), 2, _DEPTH)
    return padded.reshape(-1, blocks, *padded.shape[1:]).swapaxes(1, 2)


def energies(
    packed: Float[Array, "tiles b blocks d"], x: Float[Array, "B d"], is_rectified: bool = False, interpret: Any = None
) -> Array:
    """Returns each block's energy for each token. Blocks that only pad a tile get zeros."""
    tiles, size, blocks, width = packed.shape
    tokens = _ROWS * _COMPUTE_WARPGROUPS
    padded = pad_to_multiple(pad_to_multiple(x.astype(packed.dtype), 0, tokens), 1, _DEPTH)
    steps = width // _DEPTH
    # Programs that run together take one band of tokens and few dictionary tiles, so that both stay in L2.
    band = largest_tile(len(padded) // tokens, _TOKEN_TILES_IN_L2)
    swizzled = plgpu.TilingTransform((8, _DEPTH)), plgpu.SwizzleTransform(128)

    def body(x_ref: Any, packed_ref: Any, energies_ref: Any) -> None:
        program = jax.lax.axis_index("program")
        first_row = jax.lax.axis_index("warpgroup") * _ROWS
        tile = jax.lax.rem(jax.lax.div(program, band), tiles)
        token_tile = jax.lax.div(program, band * tiles) * band + jax.lax.rem(program, band)

        def multiply(_: Any, x_smem: Any, packed_smem: Any, codes_ref: Any) -> Any:
            plgpu.wgmma(codes_ref, x_smem.at[pl.ds(first_row, _ROWS)], packed_smem.transpose((1, 0)))
            plgpu.wgmma_wait(0)
            return codes_ref

        def square(pipeline: Any) -> None:
            def scoped(codes_ref: Any) -> None:
                pipeline(codes_ref)
                codes = jnp.maximum(codes_ref[...], 0) if is_rectified else codes_ref[...]
                squares = codes**2
                parts = [squares[:, row * blocks : (row + 1) * blocks] for row in range(size)]
                rows = pl.ds(token_tile * tokens + first_row, _ROWS)
                columns = pl.ds(tile * blocks, blocks)
                energies_ref[rows, columns] = sum(parts[1:], parts[0])

            pl.run_scoped(scoped, plgpu.ACC((_ROWS, size * blocks), jnp.float32))

        plgpu.emit_pipeline_warp_specialized(
            multiply,
            grid=(steps,),
            in_specs=[
                plgpu.BlockSpec((tokens, _DEPTH), lambda step: (token_tile, step), transforms=swizzled),
                plgpu.BlockSpec((size * blocks, _DEPTH), lambda step: (tile, step), transforms=swizzled),
            ],
            compute_context=square,
            max_concurrent_steps=_STAGES,
            memory_registers=40,
            num_compute_wgs=_COMPUTE_WARPGROUPS,
            wg_axis="warpgroup",
        )(x_ref, packed_ref)

    return plgpu.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((len(padded), tiles * blocks), jnp.float32),
        grid=(tiles * len(padded) // tokens,),
        grid_names=("program",),
        num_threads=_COMPUTE_WARPGROUPS + 1,
        thread_name="warpgroup",
        interpret=interpret,
    )(padded, packed.reshape(-1, width))[: len(x)]

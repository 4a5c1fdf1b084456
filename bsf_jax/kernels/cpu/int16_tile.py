"""The innermost tile of a matmul in 16-bit integers, which x86 multiplies twice as fast as float32.

It is written in LLVM's vector types, because the compiler does not keep the sums of a plain loop in registers.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# A row's sums fill two vector registers, so the tile takes 12 of the 16 that AVX2 has.
TILE_ROWS = 6
TILE_TOKENS = 32 if binding.get_host_cpu_features().get("avx512bw") else 16

_INT32 = ir.IntType(32)
_SUMS = ir.VectorType(_INT32, TILE_TOKENS)  # a sum for each token, or a pair of int16
_HALVES = ir.VectorType(ir.IntType(16), 2 * TILE_TOKENS)
_PRODUCTS = ir.VectorType(_INT32, 2 * TILE_TOKENS)


@intrinsic
def multiply_tile(typing_context: Any, rows: Any, tokens: Any, sums: Any, tile: Any) -> Any:
    """Writes `rows[:TILE_ROWS] @ tokens` into the first rows of `sums`, as their tile of columns with this number.

    An element of either operand is an int32 that holds two neighbouring int16. The arrays are contiguous, and have
    the shapes [rows, d/2], [d/2, TILE_TOKENS] and [rows, tiles * TILE_TOKENS].
    """

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        rows, tokens, sums = (context.make_array(signature.args[i])(context, builder, values[i]) for i in range(3))
        pairs = builder.extract_value(rows.shape, 1)
        totals = [cgutils.alloca_once_value(builder, _SUMS(None)) for _ in range(TILE_ROWS)]
        with cgutils.for_range(builder, pairs) as loop:
            of_tokens = builder.load(_vector_at(builder, tokens, loop.index), align=4)
            for row, total in enumerate(totals):
                place = builder.add(builder.mul(pairs, pairs.type(row)), loop.index)
                of_row = _repeat(builder, builder.load(builder.gep(rows.data, [place])))
                builder.store(builder.add(builder.load(total), _multiply_pairs(builder, of_tokens, of_row)), total)
        tiles = builder.udiv(builder.extract_value(sums.shape, 1), pairs.type(TILE_TOKENS))
        for row, total in enumerate(totals):
            place = builder.add(builder.mul(tiles, pairs.type(row)), values[3])
            builder.store(builder.load(total), _vector_at(builder, sums, place), align=4)

    return types.void(rows, tokens, sums, types.intp), generate


def _vector_at(builder: ir.IRBuilder, array: Any, index: ir.Value) -> ir.Value:
    return builder.gep(builder.bitcast(array.data, _SUMS.as_pointer()), [index])


def _repeat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    in_first_lane = builder.insert_element(_SUMS(None), value, _INT32(0))
    return builder.shuffle_vector(in_first_lane, in_first_lane, _SUMS(None))


def _multiply_pairs(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    """Returns the inner product of the two int16 in each lane. LLVM knows this pattern as one instruction."""
    products = builder.mul(*(builder.sext(builder.bitcast(each, _HALVES), _PRODUCTS) for each in (left, right)))
    even = builder.shuffle_vector(products, products, _SUMS(list(range(0, 2 * TILE_TOKENS, 2))))
    odd = builder.shuffle_vector(products, products, _SUMS(list(range(1, 2 * TILE_TOKENS, 2))))
    return builder.add(even, odd)

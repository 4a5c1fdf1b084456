"""The encoder matmul, reduced to each block's energy: the sum over its rows of (gain * row . x)^2.

A back end has two functions. `pack` lays the dictionary out for its matmul, once a step.
`energies(packed, x)` then serves any number of tokens, and may append columns of zeros for blocks that pad a tile.
The Numba back end differs: it never writes the energies out, and returns each token's best blocks.
"""

"""The encoder matmul, reduced to each block's energy |gain_g D_g x|^2.

A back end has two functions. `pack(frames, gain, dtype)` lays the dictionary out for its matmul, once a step.
`energies(packed, x)` then serves any number of tokens, and may append columns of zeros for blocks that pad a tile.
"""

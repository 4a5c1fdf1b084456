"""The encoder matmul, reduced to each block's energy: the sum over its rows of (gain * row . x)^2.

The dictionary is laid out for its matmul once a step, and then serves any number of tokens. The GPU kernel may append
columns of zeros for blocks that pad a tile. The Numba back end never writes the energies out, and returns each token's
best blocks.
"""

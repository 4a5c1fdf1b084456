"""Train and study Block-Sparse Featurizers.

Shape letters, in every annotation: B tokens of a batch, N tokens of any number, d model width, G blocks,
b block size, k active blocks, n sequences, T positions in a sequence.
"""

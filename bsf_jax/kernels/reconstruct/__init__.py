"""The sum of gain_g D_g^T D_g x over each token's chosen blocks, and its gradient.

Each row of `blocks` is in ascending order. An id of G marks an empty slot: its block lies on another device.
"""

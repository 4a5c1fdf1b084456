"""The sum of gain_g D_g^T D_g x over each token's chosen blocks, and its gradient.

An untied dictionary sums gate * D_g^T (E_g x + bias_g) instead, with a gate for each slot.
In `blocks`, an id of G marks an empty slot, whose block lies on another device. Empty slots come last in their row.
"""

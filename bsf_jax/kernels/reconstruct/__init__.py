"""The sum of gain_g D_g^T D_g x over each token's chosen blocks, and its gradient.

With `emphasis`, the gradient that a slot gives to its block's rows after the first is multiplied by the slot's number.
An untied dictionary sums gate * D_g^T (E_g x + bias_g) instead, with a gate for each slot.
In `blocks`, an id of G marks an empty slot, whose block lies on another device. For Pallas, empty slots come last.
"""

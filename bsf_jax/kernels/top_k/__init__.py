"""Exact top-k of each row of energies: largest first, NaN above inf, ties to the lower position."""

"""What the Numba back ends share: a way to call them from XLA on every core, and loops over vectors."""

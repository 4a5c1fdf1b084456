"""What the Numba back ends share: a way to call them from XLA on every core, and loops over vectors.

Numba compiles a kernel again only when the kernel's own file changes. After editing a file here, delete the `.nbi`
files in the back ends' `__pycache__`.
"""

"""Import `Codes` from `bsf_jax.codes`."""

from bsf_jax.codes import Codes

__all__ = ["Codes"]

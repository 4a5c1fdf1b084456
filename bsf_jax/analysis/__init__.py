"""Studies exported dictionaries, with NumPy alone."""

from bsf_jax.analysis.dictionary import Dictionary, load_dictionary
from bsf_jax.analysis.tokens import BlockTokens, top_tokens
from bsf_jax.formats.codes import Codes

__all__ = ["BlockTokens", "Codes", "Dictionary", "load_dictionary", "top_tokens"]

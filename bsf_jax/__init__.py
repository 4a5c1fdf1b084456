"""Train and study Block-Sparse Featurizers (BSFs): sparse dictionaries whose features are small subspaces.

`docs/code-map.md` says what each folder holds, and `docs/glossary.md` defines the words.

The shapes in type annotations use these letters:

    d   the width of the language model        B   the tokens of one training batch
    G   the number of blocks                   N   any number of tokens
    b   the dimensions of one block            n   sequences, or other items
    k   the active blocks of one token         T   the positions of one sequence
                                               V   the size of the vocabulary
"""

from typing import TYPE_CHECKING

import lazy_loader

if TYPE_CHECKING:
    from bsf_jax.lens import Lens as Lens

# `Lens` is imported on first use. It needs JAX and transformers, which take seconds to import.
__getattr__, _, __all__ = lazy_loader.attach(__name__, submod_attrs={"lens": ["Lens"]})

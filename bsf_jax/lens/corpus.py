"""What the encoded corpus says about a block: the tokens by which it is recognised."""

from bsf_jax.analysis import EncodedCorpus
from bsf_jax.analysis.blocks.tokens import main_tokens
from bsf_jax.analysis.encoded import Firing
from bsf_jax.lens.resources import Resources


def leading_tokens(corpus: EncodedCorpus, firing: Firing, count: int) -> list[str]:
    """Returns the tokens that account for most of a block's strong firing."""
    ids = main_tokens(corpus.labels.ids[firing.rows], firing.norms, count).ids
    return [corpus.labels.pieces[token] for token in ids]


def label_of(resources: Resources, block: int, count: int = 3) -> list[str]:
    """Returns a few tokens by which to recognise a block, or none if there is no corpus."""
    if not resources.has_corpus:
        return []
    return leading_tokens(resources.corpus, resources.corpus.firing(block), count)

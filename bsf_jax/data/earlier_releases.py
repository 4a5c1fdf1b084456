"""What runs and dictionaries of earlier releases did not record of their data, and how it is worked out.

`corpus/earlier_releases.py` reads text as those releases did.
"""

import logging
from typing import TYPE_CHECKING

from ml_collections import ConfigDict

from bsf_jax.data.held_out import last_cut
from bsf_jax.data.sources import Source, Split, whole
from bsf_jax.formats.site import Site

if TYPE_CHECKING:
    from bsf_jax.lm import LanguageModel

_log = logging.getLogger(__name__)


def unrecorded_training_part(config: ConfigDict, source: Source) -> Split:
    """Returns the part that a run of version 0.1 trains on. It held out the last documents, however long they were."""
    if config.eval.path or not config.eval.tokens:
        return whole(source)
    return Split.from_record(source, (0, last_cut(source.chunk_edges, source.cuts(), config.eval.tokens)))


def may_be_a_copy(earlier: Site, found: Site, model: "LanguageModel") -> bool:
    """Returns whether a model in a folder may be the one of which version 0.1 recorded only the Hub's commit."""
    if earlier.fingerprint or earlier.is_local or not found.is_local:
        return False
    if model.repository.commit:
        return model.repository.commit == earlier.revision
    _log.warning(f"Taking {found.model} for a copy of {earlier.model}. Nothing was recorded by which to check that.")
    return True

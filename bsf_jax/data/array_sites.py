"""Says where users' arrays were taken: from a run's config, from a dictionary, or from the name of their tensor."""

import copy
import dataclasses
import logging
from pathlib import Path

from ml_collections import ConfigDict

from bsf_jax.data.sources import Source
from bsf_jax.errors import BsfError
from bsf_jax.formats.site import Site
from bsf_jax.readers.arrays import Arrays

_log = logging.getLogger(__name__)


def declared_site(arrays: Arrays, data: ConfigDict, earlier: Site | None) -> Site | None:
    """Returns the site that a config's `data` section and the tensors' names give, or None if they give none.

    `earlier` is the site that the run recorded, if it has begun.
    """
    layer, kind = arrays.place or (data.layer, data.site)
    if data.layer not in (-1, layer) or data.site not in ("residual", kind):
        raise BsfError(
            f"data.layer is {data.layer} and data.site is {data.site}, but the name of the tensor in "
            f"{arrays.paths[0]} says layer {layer} and the {kind} site."
        )
    if layer < 0:
        if data.model or kind != "residual":
            raise BsfError("To say where the arrays were taken, set data.layer too.")
        return None
    folder = Path(data.model).expanduser()
    model = str(folder.resolve()) if data.model and folder.is_dir() else data.model
    site = Site(model, data.revision, layer, arrays.sequence_length or data.context_length, data.dtype, kind=kind)
    if earlier and earlier.model:  # `data.model` may now be the folder of a copy
        site = dataclasses.replace(site, model=earlier.model, revision=earlier.revision)
    return dataclasses.replace(site, delimiters=earlier.delimiters) if earlier else site


def at_site(source: Source, site: Site | None, data: ConfigDict) -> Source:
    """Returns users' arrays as a source of this site, unless their tensor's name says another layer or kind.

    With token ids and a model, they are read as text. `data` is the section of a config that names that model.
    Any other source is returned as it is.
    """
    if not (site and (arrays := source.arrays)):
        return source
    layer, kind = arrays.place or (site.layer, site.kind)
    site = dataclasses.replace(site, layer=layer, kind=kind)
    if arrays.has_token_ids and data.model:
        # transformers takes seconds to import, which other arrays need not wait for.
        from bsf_jax.data.token_arrays import TokenArrays

        return TokenArrays(source, site, data)
    if arrays.has_token_ids:
        _log.info("The arrays have token ids. To see them as text, name their model with data.model or --model.")
    located = copy.copy(source)
    located.site = site
    located.identity = source.identity | site.identity()
    return located

"""Says where users' arrays were taken: from a run's config, from a dictionary, or from the name of their tensor."""

import copy
import dataclasses
import logging
from pathlib import Path

from ml_collections import ConfigDict

from bsf_jax.data.sources import ArraySource, Source, TextSource
from bsf_jax.data.token_arrays import TokenArrays
from bsf_jax.errors import BsfError
from bsf_jax.formats.site import UNRECORDED, Site
from bsf_jax.readers.arrays import Arrays

_log = logging.getLogger(__name__)


def declared_site(arrays: Arrays, data: ConfigDict) -> Site | None:
    """Returns the site that a config's `data` section and the tensors' names give, or None if they give none."""
    layer = data.layer
    kind = data.site
    if arrays.place:
        if layer not in (-1, arrays.place[0]) or kind not in ("residual", arrays.place[1]):
            raise BsfError(
                f"data.layer is {layer} and data.site is {kind}, but the name of the tensor in {arrays.paths[0]} "
                f"says layer {arrays.place[0]} and the {arrays.place[1]} site."
            )
        layer, kind = arrays.place
    if layer < 0:
        if data.model or kind != "residual":
            raise BsfError("To say where the arrays were taken, set data.layer too.")
        return None
    folder = Path(data.model).expanduser()
    model = str(folder.resolve()) if data.model and folder.is_dir() else data.model
    return Site(model, data.revision, layer, arrays.sequence_length or data.context_length, data.dtype, kind=kind)


def site_like(arrays: Arrays, site: Site) -> Site:
    """Returns the site of arrays that are used with a dictionary or a run of this site. Only their name can differ."""
    layer, kind = arrays.place or (site.layer, site.kind)
    return dataclasses.replace(site, layer=layer, kind=kind)


def at_site(source: ArraySource, site: Site, data: ConfigDict) -> Source:
    """Returns the arrays as a source of this site. With token ids and a model, they are read as text.

    `data` is the section of a config that says where the model's tokenizer is.
    """
    if source.arrays.has_token_ids and data.model:
        return TextSource(_as_documents(source, site, data))
    if source.arrays.has_token_ids:
        _log.info("The arrays have token ids. To see them as text, name their model with data.model or --model.")
    located = copy.copy(source)
    located.site = site
    located.identity = source.identity | site.identity()
    return located


def _as_documents(source: ArraySource, site: Site, data: ConfigDict) -> TokenArrays:
    # transformers takes seconds to import, which other arrays need not wait for.
    from bsf_jax.corpus.earlier_releases import EarlierTokenizer
    from bsf_jax.corpus.special_tokens import delimiters_of
    from bsf_jax.corpus.tokenizer import Tokenizer
    from bsf_jax.lm.repository import Repository

    repository = Repository(data.model, data.revision or None, data.trust_remote_code)
    config = repository.config.get_text_config()
    if source.width != config.hidden_size or site.layer >= config.num_hidden_layers:
        raise BsfError(
            f"The arrays have width {source.width} and are said to be of layer {site.layer}, but {data.model} has "
            f"width {config.hidden_size} and layers 0 to {config.num_hidden_layers - 1}."
        )
    delimiters = delimiters_of(repository, site.delimiters)
    site = dataclasses.replace(site, context_length=data.context_length)
    if site.delimiters == UNRECORDED:
        return TokenArrays(source, site, repository, EarlierTokenizer(repository), delimiters)
    tokenizer = Tokenizer(repository)
    if source.arrays.sequence_length:  # the sequences show what the model read
        token_ids, is_token = source.arrays.token_ids(0)
        delimiters = tokenizer.special.delimiters_around(
            [ids[mask] for ids, mask in zip(token_ids, is_token, strict=True)]
        )
        if delimiters != tokenizer.special.delimiters:
            _log.info("The sequences lack the model's usual delimiters, such as BOS. So the model is run without them.")
    return TokenArrays(source, dataclasses.replace(site, delimiters=delimiters), repository, tokenizer, delimiters)

"""Reads a dictionary, whichever tool wrote it, and writes one for another tool. Files' names tell the tools apart."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from bsf_jax.errors import BsfError
from bsf_jax.exchange import dictionary_learning, gemma_scope, paper, saelens, saelens_export, sparsify
from bsf_jax.exchange.model_names import hub_name
from bsf_jax.formats import paths
from bsf_jax.formats.dictionary import DictionaryRecord, dictionary_files, find_export, read_dictionary
from bsf_jax.formats.normalization import Normalization
from bsf_jax.formats.site import Site, unknown_site

# The name of each tool's file of weights, and the function that reads the dictionary from that file's path.
_READERS: dict[str, Callable[[Path], DictionaryRecord]] = {
    saelens_export.WEIGHTS: saelens.read,
    "sae.safetensors": sparsify.read,
    "ae.pt": dictionary_learning.read,
    "params.npz": gemma_scope.read,
    "params.safetensors": gemma_scope.read,
}
# Each choice of `bsf export --format`, and the function that gives a dictionary's files in that format.
FORMATS = {"bsf": dictionary_files, "saelens": saelens_export.saelens_files}


def read_any(
    path: Path, k: int | None = None, block_size: int | None = None, normalization: Normalization | None = None
) -> DictionaryRecord:
    """Reads a dictionary from its folder or one of its files, from a workdir, or from a folder of codes.

    Any other file is taken for a state dict of the paper's. Only those need the other arguments.
    """
    if not path.exists():
        raise BsfError(f"{path} does not exist.")
    export = find_export(path)
    weights = None if export else _find_weights(path)
    is_the_papers = path.is_file() and not export and not weights
    if not is_the_papers and (k or block_size or normalization):
        raise BsfError(f"--k, --block-size, --data and --raw are for the paper's state dicts, and {path} is not one.")
    try:
        if is_the_papers:
            record = paper.read(path, k, block_size, normalization)
        elif weights:
            record = _READERS[_usual_name(weights)](weights)
        else:
            record = read_dictionary(export or path)  # with no export, it says what the folder lacks
    except KeyError as error:
        raise BsfError(f"The dictionary in {path} has no {error}.") from None
    record.check(f"The dictionary in {path}")
    return record


def placed(record: DictionaryRecord, model: str | None, layer: int | None, kind: str | None) -> DictionaryRecord:
    """Returns the dictionary with what the user says of its site, which adds to what its files say, or replaces it."""
    site = record.site
    if site is None:
        if not (model or layer is not None or kind):
            return record
        # A layer has several arrays of the same width, so its number alone does not say which one is read.
        if layer is None or not kind:
            raise unknown_site()
        site = Site("", "", layer, 0, kind=kind)
    if kind not in (None, site.kind):
        raise BsfError(f"--site is {kind}, but the dictionary says that it reads {site.describe()}.")
    if layer is not None:
        site = dataclasses.replace(site, layer=layer)
    if model:
        site = dataclasses.replace(site, model=model if Path(model).is_dir() else hub_name(model), revision="")
    return dataclasses.replace(record, site=site)


def _find_weights(path: Path) -> Path | None:
    """Returns another tool's file of weights: the path itself, or a file in that folder."""
    if path.is_file():
        return path if _usual_name(path) in _READERS else None
    names = paths.names_in(path)
    return next((path / name for name in _READERS if name in names), None)


def _usual_name(file: Path) -> str:
    """Returns a file's name in `_READERS`. dictionary_learning's checkpoints have their step in their names."""
    return "ae.pt" if dictionary_learning.CHECKPOINT.fullmatch(file.name) else file.name

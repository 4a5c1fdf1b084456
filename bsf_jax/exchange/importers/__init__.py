"""Reads a dictionary, whichever tool wrote it. The tool is recognised by the names of the files."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

from bsf_jax.errors import BsfError
from bsf_jax.exchange.importers import dictionary_learning, gemma_scope, paper, saelens, sparsify
from bsf_jax.exchange.importers.common import Hints, with_centred_input
from bsf_jax.exchange.importers.model_names import hub_name
from bsf_jax.exchange.importers.places import site_at
from bsf_jax.formats import paths
from bsf_jax.formats.dictionary import (
    HEADER,
    TENSORS,
    TRAINED_ON,
    DictionaryRecord,
    find_export,
    read_dictionary,
    write_dictionary,
)
from bsf_jax.formats.site import Site

__all__ = ["UNKNOWN_SITE_ADVICE", "Hints", "lacks_owner", "read_any", "write_as", "written_names"]

UNKNOWN_SITE_ADVICE = (
    "`bsf import` it with --model, --layer and --site: --site=residual for the stream that leaves the layer, or mlp or "
    "attention for what that sublayer adds to the stream. If it reads anything else, apply it to arrays, with --data."
)

# The name of a file that marks a format, and the function that reads the dictionary from that file's path.
_READERS: dict[str, Callable[[Path], DictionaryRecord]] = {
    HEADER: lambda path: read_dictionary(path.parent),
    saelens.WEIGHTS: saelens.read,
    sparsify.WEIGHTS: sparsify.read,
    dictionary_learning.WEIGHTS: dictionary_learning.read,
    **dict.fromkeys(gemma_scope.WEIGHTS, gemma_scope.read),
}


def read_any(path: Path, hints: Hints = Hints()) -> DictionaryRecord:  # noqa: B008
    """Reads a dictionary in any format that we know.

    Args:
        path: A dictionary's folder or one of its files, a workdir, a folder of codes, or a state dict of the paper's.
        hints: What the user adds to what the files say.
    """
    if not path.exists():
        raise BsfError(f"{path} does not exist.")
    marker = _find_marker(path)
    is_the_papers = path.is_file() and marker is None
    if not is_the_papers and (hints.k or hints.block_size or hints.normalization):
        raise BsfError(f"--k, --block-size, --data and --raw are for the paper's state dicts, and {path} is not one.")
    try:
        if is_the_papers:
            record = paper.read(path, hints)
        elif marker:
            record = _READERS[_usual_name(marker)](marker)
        else:
            record = read_dictionary(path)  # which says what the folder lacks
    except KeyError as error:
        raise BsfError(f"The dictionary in {path} has no {error}.") from None
    record.check(f"The dictionary in {path}")
    record = dataclasses.replace(record, site=_site_with_hints(path, record.site, hints))
    return with_centred_input(record) if hints.centred else record


def lacks_owner(site: Site) -> bool:
    """Returns whether another tool's files name the model by a short name that is neither known nor a folder here."""
    is_short = bool(site.model) and "/" not in hub_name(site.model)
    return is_short and not site.revision and not Path(site.model).is_dir()


def write_as(format: str, folder: Path, record: DictionaryRecord) -> None:
    """Writes a dictionary in our format, "bsf", or in SAELens's, "saelens"."""
    if format == "saelens":
        saelens.write(folder, record)
    else:
        write_dictionary(folder, record)


def written_names(format: str) -> tuple[str, ...]:
    """Returns the names of the files that `write_as` may write, in its order."""
    if format == "saelens":
        return saelens.WEIGHTS, saelens.PROGRAM, saelens.CONFIG
    return TENSORS, TRAINED_ON, HEADER


def _find_marker(path: Path) -> Path | None:
    """Returns the file that shows the dictionary's format, or None if there is none."""
    if export := find_export(path):
        return export / HEADER
    if path.is_file():
        return path if _usual_name(path) in _READERS else None
    names = paths.names_in(path)
    return next((path / name for name in _READERS if name in names), None)


def _usual_name(file: Path) -> str:
    """Returns a file's name in `_READERS`. dictionary_learning's checkpoints have their step in their names."""
    return dictionary_learning.WEIGHTS if dictionary_learning.CHECKPOINT.fullmatch(file.name) else file.name


def _site_with_hints(path: Path, site: Site | None, hints: Hints) -> Site | None:
    """Returns the site that the files give, with what the hints add or change."""
    if site is None:
        if not (hints.model or hints.layer is not None or hints.site):
            return None
        # A layer has several arrays of the same width, so its number alone does not say which one is read.
        if hints.layer is None or not hints.site:
            raise BsfError(f"{path} does not say where in a model it reads. {UNKNOWN_SITE_ADVICE}")
        site = site_at(None, None, hints.layer, None, hints.site)
    if hints.site not in (None, site.kind):
        raise BsfError(f"--site is {hints.site}, but {path} says that it reads {site.describe()}.")
    if hints.layer is not None:
        site = dataclasses.replace(site, layer=hints.layer)
    if not hints.model:
        return site
    model = hints.model if Path(hints.model).is_dir() else hub_name(hints.model)
    return dataclasses.replace(site, model=model, revision="")

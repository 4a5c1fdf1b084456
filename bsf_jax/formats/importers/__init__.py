"""Other tools' dictionaries. Each is recognised by its files."""

import dataclasses
from pathlib import Path

from bsf_jax.errors import BsfError
from bsf_jax.formats import paths
from bsf_jax.formats.codes import DICTIONARY
from bsf_jax.formats.dictionary import HEADER, DictionaryRecord, read_dictionary
from bsf_jax.formats.importers import gemma_scope, paper, saelens, sparsify
from bsf_jax.formats.importers.common import Hints, centring
from bsf_jax.formats.site import Site

__all__ = ["UNKNOWN_SITE_ADVICE", "Hints", "read_any"]

UNKNOWN_SITE_ADVICE = (
    "If it was trained on the residual stream that leaves a block, `bsf import` it with --site=residual, --layer and "
    "--model. If it was trained on anything else, such as an MLP's output, apply it only to such arrays, with --data."
)

_READERS = {
    saelens.WEIGHTS: saelens.read,
    sparsify.WEIGHTS: sparsify.read,
    **dict.fromkeys(gemma_scope.WEIGHTS, gemma_scope.read),
}


def read_any(path: Path, hints: Hints = Hints()) -> DictionaryRecord:  # noqa: B008
    """Reads a folder of ours or of a peer's, or one of its files, or a state dict of the paper's."""
    if not path.exists():
        raise BsfError(f"{path} does not exist.")
    folder, names = (path.parent, [path.name]) if path.is_file() else (path, paths.names_in(path))
    for inner in ("export", DICTIONARY):  # of a workdir, and of codes
        if inner in names and (folder / inner / HEADER).exists():
            folder, names = folder / inner, [HEADER]
    weights = next((name for name in _READERS if name in names), None)
    is_the_papers = path.is_file() and not weights and HEADER not in names
    if not is_the_papers and (hints.k or hints.block_size or hints.normalization):
        raise BsfError(f"--k, --block-size, --data and --raw are for the paper's state dicts, and {path} is not one.")
    try:
        if is_the_papers:
            record = paper.read(path, hints)
        elif weights and HEADER not in names:
            record = _READERS[weights](folder / weights)
        else:
            record = read_dictionary(folder)
    except KeyError as error:
        raise BsfError(f"The dictionary in {path} has no {error}.") from None
    record.check(f"The dictionary in {path}")
    record = dataclasses.replace(record, site=_site(path, record.site, hints))
    return centring(record) if hints.centred else record


def _site(path: Path, site: Site | None, hints: Hints) -> Site | None:
    """The site that the files give, with what the hints add or change."""
    if site is None:
        if not (hints.model or hints.layer is not None or hints.is_residual):
            return None
        # A layer has several arrays of the same width, so its number alone does not say which one is read.
        if hints.layer is None or not hints.is_residual:
            raise BsfError(f"{path} does not say where in a model it reads. {UNKNOWN_SITE_ADVICE}")
        site = Site("", "", hints.layer, 0)
    if hints.layer is not None:
        site = dataclasses.replace(site, layer=hints.layer)
    return dataclasses.replace(site, model=hints.model, revision="") if hints.model else site

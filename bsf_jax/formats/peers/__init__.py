"""Other tools' dictionaries. Each is recognised by its files."""

import dataclasses
from pathlib import Path

from bsf_jax.errors import BsfError
from bsf_jax.formats import paths
from bsf_jax.formats.codes import DICTIONARY
from bsf_jax.formats.dictionary import HEADER, DictionaryRecord, read_dictionary
from bsf_jax.formats.peers import gemma_scope, paper, saelens, sparsify
from bsf_jax.formats.peers.common import Hints, centring
from bsf_jax.formats.site import Site

__all__ = ["Hints", "read_any"]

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
    try:
        if weights and HEADER not in names:
            record = _READERS[weights](folder / weights, hints)
        elif HEADER not in names and path.is_file():
            record = paper.read(path, hints)
        else:
            record = read_dictionary(folder)
    except KeyError as error:
        raise BsfError(f"The dictionary in {path} has no {error}.") from None
    record.check(f"The dictionary in {path}")
    site = record.site or Site("", "", -1, 0)
    site = dataclasses.replace(site, layer=site.layer if hints.layer is None else hints.layer)
    if hints.model:
        site = dataclasses.replace(site, model=hints.model, revision="")
    record = dataclasses.replace(record, site=site if site.layer >= 0 else None)
    return centring(record) if hints.centred else record

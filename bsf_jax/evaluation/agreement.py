"""Compares dictionaries in pairs, with their codes of the same tokens, on an accelerator if there is one."""

import logging
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from bsf_jax.analysis import Dictionary, compare_dictionaries
from bsf_jax.analysis.measures.agreement import Agreement, check_comparable
from bsf_jax.data.held_out import sample_chunks
from bsf_jax.encoding.device import fastest_device
from bsf_jax.encoding.encoder import MeshEncoder
from bsf_jax.encoding.request import Request, open_requested, shared_mask
from bsf_jax.errors import BsfError
from bsf_jax.evaluation.sample import is_codes_folder, read_sample
from bsf_jax.formats.codes import CodesFolder, PackedCodes
from bsf_jax.formats.paths import to_path

_log = logging.getLogger(__name__)


def compare_pairs(
    dictionaries: Mapping[str, Dictionary], pairs: Sequence[tuple[str, str]], request: Request, tokens: int
) -> Iterator[Agreement]:
    """Compares each pair of dictionaries.

    Args:
        dictionaries: The dictionaries, by their paths.
        pairs: The paths of the dictionaries to compare.
        request: The activations on which shared firing is measured. By default, those of the first one's run.
        tokens: How many of them to use. With 0, shared firing is not measured.
    """
    for first, second in pairs:
        check_comparable(dictionaries[first], dictionaries[second])
    codes = _codes_of_same_tokens(dictionaries, request, tokens) if tokens else None
    for first, second in pairs:
        both_codes = (codes[first], codes[second]) if codes else None
        yield compare_dictionaries(dictionaries[first], dictionaries[second], both_codes, fastest_device())


def _codes_of_same_tokens(
    dictionaries: Mapping[str, Dictionary], request: Request, tokens: int
) -> dict[str, PackedCodes] | None:
    """Returns saved codes if there are some, or else encodes a sample. Returns None if there is no data to encode."""
    names_data = bool(request.data or request.text)
    if not names_data and (saved := _saved_codes(list(dictionaries), tokens)):
        return saved
    try:
        split = open_requested(dictionaries, request.for_run_of(next(iter(dictionaries))), tokens)
    except BsfError as error:
        if names_data:
            raise
        _log.warning(f"Shared firing is left out. {error}")
        return None
    mask = shared_mask(list(dictionaries.values()), split)
    encoders = {name: MeshEncoder(dictionary, 1024) for name, dictionary in dictionaries.items()}
    parts: dict[str, list[PackedCodes]] = {name: [] for name in dictionaries}
    for x in read_sample(split.source, sample_chunks(split, tokens), mask, "Encoding"):
        no_ids = np.full(len(x), -1)
        for name, encoder in encoders.items():
            parts[name].append(PackedCodes.pack(encoder(x), np.ones(len(x), bool), no_ids, no_ids, no_ids))
    return {name: PackedCodes.join(parts[name]) for name in dictionaries}


def _saved_codes(names: Sequence[str], tokens: int) -> dict[str, PackedCodes] | None:
    """Returns the first tokens' codes, if every path is a folder from `bsf encode`, and all are of the same data."""
    if not all(is_codes_folder(name) for name in names):
        return None
    folders = {name: CodesFolder(to_path(name)) for name in names}
    if any(folder.header["data"] != folders[names[0]].header["data"] for folder in folders.values()):
        return None
    return {name: folder.load(lambda rows, entries: rows <= tokens) for name, folder in folders.items()}

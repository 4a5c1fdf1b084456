"""Writes a dictionary as a folder to publish: with a model card, and with what is known of each block."""

import logging
from pathlib import Path
from typing import Any

from bsf_jax.analysis.encoded import load_codes
from bsf_jax.errors import BsfError
from bsf_jax.exchange.tools import FORMATS
from bsf_jax.formats import codes, files, paths
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.sharing.blocks import summarize_blocks
from bsf_jax.sharing.card import model_card

_log = logging.getLogger(__name__)


def share(
    public: DictionaryRecord, out: Path, format: str, license: str | None, source: Path, descriptions: Any | None
) -> None:
    """Writes a dictionary from `privacy.public_copy` into an empty folder.

    If the dictionary's `source` is a folder of codes, each block gets its top tokens from them, and its description
    from what `bsf describe` saved.
    """
    shared = FORMATS[format](public)
    blocks = None
    if (source / codes.HEADER).exists() and codes.CodesFolder(source).header["has_text"]:
        blocks = summarize_blocks(load_codes(source), descriptions)
        shared["blocks.json"] = files.as_json(blocks)
    else:
        _log.info("To share each block's top tokens too, run `bsf encode` on text, and export the folder of its codes.")
    shared["README.md"] = [model_card(public, blocks, format, license).encode()]
    ours = {*shared, *map(files.PARTIAL.format, shared)}  # an earlier attempt may have left these
    if others := [name for name in paths.names_in(out) if name not in ours]:
        raise BsfError(f"{out} already holds {others[0]}, which would be uploaded too. Choose an empty folder.")
    files.add_files(out, shared)

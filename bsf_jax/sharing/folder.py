"""Writes a dictionary as a folder to publish: with a model card, and without what is private to its owner."""

import dataclasses
import logging
import re
from pathlib import Path
from typing import Any

from bsf_jax.analysis.encoded import load_codes
from bsf_jax.errors import BsfError
from bsf_jax.exchange.tools import WRITERS
from bsf_jax.formats import codes, files, paths, staging
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.site import unknown_site
from bsf_jax.sharing.blocks import summarize_blocks
from bsf_jax.sharing.card import model_card
from bsf_jax.sharing.privacy import is_hub_name, public_copy

CARD = "README.md"
BLOCKS = "blocks.json"
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of `bsf export --share`, where `--help` explains them."""

    format: str = "bsf"
    model: str | None = None
    license: str | None = None
    keep_training_hashes: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        """The files that a shared folder may have, in the order in which they are written."""
        return *WRITERS[self.format].names, BLOCKS, CARD

    def check(self, folder: Path) -> None:
        """Refuses options that cannot be met, and a folder whose other files would be uploaded too."""
        if others := [name for name in paths.names_in(folder) if name not in (*self.names, staging.STAGE)]:
            raise BsfError(f"{folder} already holds {others[0]}, which would be uploaded too. Choose an empty folder.")
        if self.model and not is_hub_name(self.model):
            raise BsfError(f"--model must be a name on the Hub, such as openai-community/gpt2, not {self.model}.")
        if self.license and not re.fullmatch(r"[a-z0-9][a-z0-9.-]*", self.license):
            raise BsfError(f"--license must be one of the Hub's ids, such as mit or apache-2.0, not {self.license}.")
        if self.keep_training_hashes and self.format != "bsf":
            raise BsfError("--keep-training-hashes needs --format=bsf. SAELens's format has no place for them.")


def share(
    dictionary: DictionaryRecord, folder: Path, options: Options, source: Path, descriptions: dict[str, Any] | None
) -> DictionaryRecord:
    """Writes into an empty folder, and returns the dictionary as it is there.

    If the dictionary's `source` is a folder of codes, each block gets its top tokens from them, and its description
    from what `bsf describe` saved.
    """
    if options.model and not dictionary.site:
        raise unknown_site("--model is not enough: the dictionary")
    public = public_copy(dictionary, options.model, options.keep_training_hashes)
    if public.site and not public.site.model:
        _log.warning("The files will not name the language model, whose name on the Hub is unknown. --model gives it.")
    blocks = None
    if (source / codes.HEADER).exists() and codes.CodesFolder(source).header["has_text"]:
        blocks = summarize_blocks(load_codes(source), descriptions)
    else:
        _log.info("To share each block's top tokens too, run `bsf encode` on text, and export the folder of its codes.")
    card = model_card(public, blocks, options.format, options.license)
    WRITERS[options.format].write(folder, public)
    if blocks:
        files.write_json(folder / BLOCKS, blocks)
    with files.replacing(folder / CARD) as partial:
        partial.write_text(card, encoding="utf-8")
    return public

"""A fitted probe, and the folder that it is saved in."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float

from bsf_jax.analysis.dictionary import Dictionary, load_dictionary
from bsf_jax.analysis.probing.features import SparseUnits
from bsf_jax.analysis.probing.fitting import LinearProbe
from bsf_jax.errors import BsfError
from bsf_jax.formats import files, paths
from bsf_jax.formats.codes import DICTIONARY, PackedCodes
from bsf_jax.formats.dictionary import write_dictionary

FORMAT_VERSION = 2  # version 1 names no classes: it always detects what is not supported
HEADER = "probe.json"


@dataclasses.dataclass(frozen=True, eq=False)
class Probe:
    """The group lasso's probe from a comparison, ready to score new tokens.

    Attributes:
        dictionary: The whole dictionary. The probe reads a few blocks, but all blocks compete to be active.
        comparison: What `compare_probes` returned, which includes the probe's weights.
    """

    dictionary: Dictionary
    comparison: Mapping[str, Any]

    @property
    def positive(self) -> str:
        """The label whose chance the probe gives."""
        return self.comparison.get("positive", "not supported")

    @property
    def negative(self) -> str:
        """The labels that the task `claims_only` tells it from."""
        return self.comparison.get("negative", "supported")

    def score(self, x: Float[np.ndarray, "N d"], task: str = "all_tokens") -> Float[np.ndarray, " N"]:
        """Returns the chance that each token is `positive`, or NaN if the dictionary masks the token.

        Args:
            x: Raw activations.
            task: `all_tokens`, or `claims_only` for the chance given that the token is positive or negative.
        """
        kept = self.dictionary.keeps(x)
        codes = self.dictionary.encode(np.asarray(x)[kept])
        unknown = np.full(len(kept), -1)  # the ids of tokens and documents, and the positions
        return self.score_codes(PackedCodes.pack(codes, kept, unknown, unknown, unknown), task)

    def score_codes(self, codes: PackedCodes, task: str = "all_tokens") -> Float[np.ndarray, " N"]:
        """Does what `score` does, for tokens that are already encoded."""
        if task not in self.comparison["tasks"]:
            raise BsfError(f"The probe has no task {task!r}. It has {', '.join(self.comparison['tasks'])}.")
        blocks = SparseUnits.of_codes(codes, len(self.dictionary.frames), np.arange(len(codes.kept)))
        log_odds = LinearProbe.from_json(self.comparison["tasks"][task]["probe"]).scores(blocks)
        return np.where(codes.kept, scipy.special.expit(log_odds), np.nan)

    def save(self, path: paths.PathLike) -> None:
        """Writes the probe and its dictionary to a folder."""
        check_free(path)
        write_dictionary(paths.to_path(path) / DICTIONARY, self.dictionary)
        header = {**self.comparison, "format_version": FORMAT_VERSION, "dictionary": self.dictionary.digest}
        files.write_json(paths.to_path(path) / HEADER, header)


def check_free(path: paths.PathLike) -> None:
    """Raises a `BsfError` if saving a probe there would overwrite something."""
    folder = paths.to_path(path)
    if folder.is_file() or {HEADER, DICTIONARY} & set(paths.names_in(folder)):
        raise BsfError(f"{folder} already holds a probe or a dictionary, or is a file. Choose another folder.")


def load_probe(path: paths.PathLike) -> Probe:
    """Opens a saved probe.

    Args:
        path: The folder that `bsf probe --out` or `Probe.save` wrote.
    """
    folder = paths.to_path(path)
    if not (folder / HEADER).exists():
        raise BsfError(f"{folder} has no {HEADER}. `bsf probe --labels ... --out` writes one.")
    header = files.read_json(folder / HEADER)
    if isinstance(header, dict) and header.get("format_version") == 1:
        classes = {"positive": "not supported (0, false or no)", "negative": "supported (1, true or yes)"}
        return Probe(load_dictionary(folder), header | classes)
    return Probe(load_dictionary(folder), files.read_versioned(folder / HEADER, FORMAT_VERSION))

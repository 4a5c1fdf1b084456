"""A fitted probe, and the folder that it is saved in."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy
from jaxtyping import Float

from bsf_jax.analysis.dictionary import Dictionary, load_dictionary
from bsf_jax.analysis.probing.features import Units
from bsf_jax.analysis.probing.fitting import Fitted
from bsf_jax.errors import BsfError
from bsf_jax.formats import files, paths
from bsf_jax.formats.codes import DICTIONARY, PackedCodes
from bsf_jax.formats.dictionary import write_dictionary

FORMAT_VERSION = 2  # version 1 names no classes: it always detects what is not supported
HEADER = "probe.json"


@dataclasses.dataclass(frozen=True, eq=False)
class Probe:
    """The group lasso's probes from a comparison. It needs the whole dictionary, since blocks compete to be active."""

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
        """Returns the chance that each raw activation's token is `positive`, or NaN if the token is masked."""
        kept = self.dictionary.keeps(x)
        return self.score_codes(PackedCodes.pack(self.dictionary.encode(np.asarray(x)[kept]), kept, *[kept] * 3), task)

    def score_codes(self, codes: PackedCodes, task: str = "all_tokens") -> Float[np.ndarray, " N"]:
        """Does what `score` does, for tokens that are already encoded."""
        if task not in self.comparison["tasks"]:
            raise BsfError(f"The probe has no task {task!r}. It has {', '.join(self.comparison['tasks'])}.")
        saved = self.comparison["tasks"][task]["probe"]
        fitted = Fitted(np.array(saved["units"]), np.array(saved["weights"]), saved["intercept"])
        scores = fitted.scores(Units.of_codes(codes, len(self.dictionary.frames), np.arange(len(codes.kept))))
        return np.where(codes.kept, scipy.special.expit(scores), np.nan)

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
    """Opens what `bsf probe --out` wrote."""
    if not ((folder := paths.to_path(path)) / HEADER).exists():
        raise BsfError(f"{folder} has no {HEADER}. `bsf probe --labels ... --out` writes one.")
    header = files.read_json(folder / HEADER)
    if isinstance(header, dict) and header.get("format_version") == 1:
        classes = {"positive": "not supported (0, false or no)", "negative": "supported (1, true or yes)"}
        return Probe(load_dictionary(folder), header | classes)
    return Probe(load_dictionary(folder), files.read_versioned(folder / HEADER, FORMAT_VERSION))

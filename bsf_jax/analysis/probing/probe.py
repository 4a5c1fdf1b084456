"""A fitted probe, and the folder that it is saved in."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy
from jaxtyping import Bool, Float

from bsf_jax.analysis.dictionary import Dictionary, load_dictionary
from bsf_jax.analysis.probing import earlier_releases
from bsf_jax.analysis.probing.features import LinearProbe, SparseUnits, predict
from bsf_jax.analysis.probing.pooling import pool
from bsf_jax.analysis.probing.results import saved_probes, tasks_of
from bsf_jax.analysis.probing.splits import encode_unnamed, is_token
from bsf_jax.errors import BsfError
from bsf_jax.formats import files, paths
from bsf_jax.formats.codes import DICTIONARY, PackedCodes
from bsf_jax.formats.dictionary import write_dictionary
from bsf_jax.readers.label_words import LabelKind

FORMAT_VERSION = 4
HEADER = "probe.json"
FIGURE = "probe.png"


@dataclasses.dataclass(frozen=True, eq=False)
class Probe:
    """The main probe of a comparison, ready to score new tokens.

    Attributes:
        dictionary: The whole dictionary. The probe reads a few blocks, but all blocks compete to be active.
        comparison: What `compare_probes` returned, which includes the probe's weights.
    """

    dictionary: Dictionary
    comparison: Mapping[str, Any]

    def __repr__(self) -> str:
        return f"Probe({self.kind}, on {self.dictionary})"

    @property
    def kind(self) -> LabelKind:
        """What it predicts: "two_classes", "many_classes" or "number"."""
        return self.comparison["kind"]

    @property
    def classes(self) -> list[str]:
        """The names of the classes: negative and positive, or one for each column of `score`. A number has none."""
        if self.kind == "two_classes":
            return [self.negative, self.positive]
        return self.comparison.get("classes", [])

    @property
    def positive(self) -> str:
        """Of two classes, the one whose chance the probe gives."""
        return self._side("positive")

    @property
    def negative(self) -> str:
        """Of two classes, the one that the task `claims_only` tells the positive one from."""
        return self._side("negative")

    @property
    def is_pooled(self) -> bool:
        """Whether it was fitted on pooled spans, and not on single tokens."""
        return self.comparison.get("pooled", False)

    @property
    def tasks(self) -> list[str]:
        """The tasks that it can score. The first is the default."""
        return list(tasks_of(self.comparison))

    @property
    def blocks(self) -> list[int]:
        """The blocks that the probe reads."""
        tasks = tasks_of(self.comparison).values()
        return sorted({block for task in tasks for probe in saved_probes(task) for block in probe["units"]})

    def keeps(self, x: Float[np.ndarray, "N d"]) -> Bool[np.ndarray, " N"]:
        """Says which rows of raw activations get a score: all but rows of zeros.

        A probe of format version 3 or less also leaves out those that the dictionary masks, as it did in its fit.

        Args:
            x: Raw activations.
        """
        return self.dictionary.keeps(x) if self.comparison.get("uses_mask") else is_token(self.dictionary, x)

    def score(self, x: Float[np.ndarray, "N d"], task: str | None = None) -> Float[np.ndarray, "N ..."]:
        """Scores each token. A row for which `keeps` is false gets NaN.

        Args:
            x: Raw activations.
            task: For two classes: `all_tokens`, the default, or `claims_only` for the chance given that the token is
                positive or negative.

        Returns:
            For two classes, the chance of `positive`, [N]. For many, the chance of each of `classes`, [N, classes].
            For a number, its prediction in the labels' own units, [N].
        """
        return self.score_codes(encode_unnamed(self.dictionary, x, self.keeps(x)), task)

    def score_span(self, x: Float[np.ndarray, "T d"], task: str | None = None) -> Float[np.ndarray, " ..."]:
        """Pools the tokens of one span or text, and returns one score for it. Use this if `is_pooled`.

        Args:
            x: The raw activations of the span's tokens.
            task: As for `score`.
        """
        codes = encode_unnamed(self.dictionary, x, self.keeps(x))
        if not codes.kept.any():
            raise BsfError("x has no token to score: it is empty, or `keeps` is false for all of it.")
        return self.score_codes(pool(codes, [np.flatnonzero(codes.kept)]), task)[0]

    def score_codes(self, codes: PackedCodes, task: str | None = None) -> Float[np.ndarray, "N ..."]:
        """Does what `score` does, for tokens that are already encoded."""
        if task is None:
            task = self.tasks[0]
        if task not in self.tasks:
            raise BsfError(f"The probe has no task {task!r}. It has {', '.join(self.tasks)}.")
        blocks = SparseUnits.of_codes(codes, len(self.dictionary.frames), np.arange(len(codes.kept)))
        saved = saved_probes(tasks_of(self.comparison)[task])
        probes = [LinearProbe(np.array(each["units"]), np.array(each["weights"]), each["intercept"]) for each in saved]
        sums = predict(probes, blocks)
        if self.kind == "two_classes":
            scores = scipy.special.expit(sums[:, 0])
        elif self.kind == "many_classes":  # each class's chance against the rest, scaled so that they sum to 1
            scores = scipy.special.softmax(scipy.special.log_expit(sums), axis=1)
        else:
            scores = sums[:, 0]
        scores[~codes.kept] = np.nan
        return scores

    def save(self, path: paths.PathLike) -> None:
        """Writes the probe and its dictionary to a folder."""
        check_free(path)
        write_dictionary(paths.to_path(path) / DICTIONARY, self.dictionary)
        header = {**self.comparison, "format_version": FORMAT_VERSION, "dictionary": self.dictionary.digest}
        files.write_json(paths.to_path(path) / HEADER, header)

    def _side(self, side: str) -> str:
        if self.kind != "two_classes":
            raise BsfError(f"Only a probe for two classes has a {side} one. The kind of this probe is {self.kind!r}.")
        return self.comparison[side]


def check_free(path: paths.PathLike) -> None:
    """Raises a `BsfError` if saving a probe there would overwrite something."""
    folder = paths.to_path(path)
    if folder.is_file() or {HEADER, DICTIONARY, FIGURE} & set(paths.names_in(folder)):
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
    version = header.get("format_version") if isinstance(header, dict) else None
    if not isinstance(version, int) or version not in range(1, FORMAT_VERSION + 1):
        raise BsfError(
            f"{folder / HEADER} has format version {version}, and this release of bsf_jax reads up to {FORMAT_VERSION}."
        )
    return Probe(load_dictionary(folder), earlier_releases.completed(header, version))

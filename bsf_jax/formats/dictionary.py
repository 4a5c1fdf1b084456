"""The exported dictionary. `docs/formats.md` describes its files."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bsf_jax.errors import BsfError
from bsf_jax.formats import files, paths
from bsf_jax.formats.earlier_releases import with_compute_dtype
from bsf_jax.formats.normalization import Normalization
from bsf_jax.formats.site import Site
from bsf_jax.formats.tensor_header import serialize
from bsf_jax.kinds import KINDS, Kind, Rule

if TYPE_CHECKING:
    from jaxtyping import Float, Int, UInt64

FORMAT_VERSION = 1
HEADER = "dictionary.json"
TENSORS = "dictionary.safetensors"
TRAINED_ON = "dictionary.trained_on.safetensors"
_INCLUDES_PARENTS = "includes_parents"


class TrainedOn(NamedTuple):
    """The hashes by which a dictionary's training data is recognised, wherever it turns up."""

    unit: str  # what that data is made of: "document", "chunk" or "synthetic chunk"
    hashes: UInt64[np.ndarray, " n"]  # rising
    includes_parents: bool = False  # for a warm start: they also cover all that its ancestors were trained on

    def covers(self, config: Mapping[str, Any], unit: str) -> bool:
        """Returns whether they recognise, among parts of this kind, all that a dictionary with this config has seen."""
        is_warm_start = bool(config.get("train", {}).get("start_from"))
        return self.unit == unit and (self.includes_parents or not is_warm_start)

    def write(self, folder: Path) -> None:
        """Writes the hashes to their file in a folder."""
        files.write(folder / TRAINED_ON, self.content())

    def content(self) -> files.Content:
        """Returns the content of their file."""
        mark = {_INCLUDES_PARENTS: np.ones(1, bool)} if self.includes_parents else {}
        return serialize({self.unit: self.hashes} | mark)

    @classmethod
    def read(cls, folder: Path) -> TrainedOn | None:
        """Returns the hashes in a folder, or None if it has no such file."""
        if not (folder / TRAINED_ON).exists():
            return None
        tensors = files.read_tensors(folder / TRAINED_ON)
        includes_parents = tensors.pop(_INCLUDES_PARENTS, None) is not None
        unit, hashes = tensors.popitem()
        return cls(unit, hashes, includes_parents)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class DictionaryRecord:
    """What a dictionary's files hold. For a normalised token x', block g has the code gain_g * E_g x' + bias_g.

    Attributes:
        frames: The rows that decode each block's code. A block smaller than b has rows of zeros at the end.
        gain: Each block's gain.
        normalization: The mean and the scale that give x', and the mask.
        k: How many blocks a token uses. None where thresholds decide.
        site: The model, layer and place that it reads. None if that is unknown, as for a user's own arrays.
        config: The config of the run that trained it.
        metrics: That run's final metrics.
        kind: A name in `bsf_jax.kinds.KINDS`.
        encoder: The rows E. None where the frames encode.
        bias: Added to the codes. None where the frames encode.
        threshold: The norm above which each block is active. None where k decides.
        data: What the training data held.
        trained_on: The hashes of that data. None if the dictionary was imported, or written by the first release.
    """

    frames: Float[np.ndarray, "G b d"]
    gain: Float[np.ndarray, " G"]
    normalization: Normalization
    k: int | None
    site: Site | None
    config: Mapping[str, Any]
    metrics: Mapping[str, Any]
    kind: str = "grassmannian"
    encoder: Float[np.ndarray, "G b d"] | None = None
    bias: Float[np.ndarray, "G b"] | None = None
    threshold: Float[np.ndarray, " G"] | None = None
    data: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    trained_on: TrainedOn | None = None

    def __repr__(self) -> str:
        num_blocks, size, width = self.frames.shape
        site = self.site.describe() if self.site else "an unknown site"
        return f"Dictionary({self.kind}, G={num_blocks}, b={size}, d={width}, k={self.k}, for {site})"

    @property
    def rule(self) -> Rule:
        """How its blocks are scored and cut."""
        return KINDS[self.kind].rule

    @property
    def reads(self) -> Site | None:
        """Where its input comes from. `normalization` belongs to that place."""
        return self.site

    @property
    def writes(self) -> Site | None:
        """Where the activations that it predicts belong. Every kind reconstructs its own input."""
        return self.site

    @property
    def output_normalization(self) -> Normalization:
        """The mean and the scale of the place that it writes to."""
        return self.normalization

    @property
    def encoder_rows(self) -> Float[np.ndarray, "G b d"]:
        """The rows that encode: the encoder if there is one, and otherwise the frames."""
        return self.frames if self.encoder is None else self.encoder

    @functools.cached_property
    def sizes(self) -> Int[np.ndarray, " G"]:
        """Each block's dimensions: its rows that are not zeros."""
        return self.frames.any(-1).sum(1)

    @property
    def tensors(self) -> dict[str, np.ndarray]:
        """The arrays of its safetensors file, by name."""
        terms = self.normalization._asdict() | vars(self)
        return {name: np.asarray(terms[name], np.float32) for name in _tensor_shapes(KINDS[self.kind])}

    @functools.cached_property
    def digest(self) -> str:
        """A short hash that two dictionaries share only if they encode and decode alike."""
        digest = hashlib.sha256(f"{self.kind} {self.k}".encode())
        for tensor in self.tensors.values():
            digest.update(np.ascontiguousarray(tensor).data)
        return digest.hexdigest()[:16]

    def check(self, subject: str) -> None:
        """Raises `BsfError` if its parts do not fit together, or are not finite. The message begins with `subject`."""
        tensors = self.tensors
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        if self.frames.ndim != 3 or shapes != _tensor_shapes(KINDS[self.kind], self.frames.shape):
            raise BsfError(f"{subject} has shapes that do not fit together: {shapes}.")
        if self.rule.cut == "top_k" and not (isinstance(self.k, int) and 1 <= self.k <= len(self.frames)):
            raise BsfError(f"{subject} has k={self.k!r}, and {len(self.frames)} blocks.")
        for name, tensor in tensors.items():
            if not np.isfinite(tensor).all():
                raise BsfError(f"{subject} has NaN or inf in its {name}.")


def write_dictionary(folder: Path, record: DictionaryRecord) -> None:
    """Writes a dictionary's files, in place of any that the folder has."""
    paths.make_folder(folder)
    for name, content in dictionary_files(record).items():
        if content is None:
            (folder / name).unlink(missing_ok=True)
        else:
            files.write(folder / name, content)


def dictionary_files(record: DictionaryRecord) -> files.Files:
    """Returns a dictionary's files. The header is the last, so a folder that has one is complete."""
    record.check("The dictionary to be written")
    max_norm = float(record.normalization.max_norm)
    unknown_site = dict.fromkeys(Site("", "", 0, 0).to_header())
    header = {
        "format_version": FORMAT_VERSION,
        "kind": record.kind,
        "rule": _rule_header(record.rule),
        "k": record.k,
        "max_norm": max_norm if np.isfinite(max_norm) else None,
        **(record.site.to_header() if record.site else unknown_site),
        "metrics": record.metrics,
        "data": record.data,
        "config": record.config,
    }
    hashes = record.trained_on.content() if record.trained_on else None
    return {TENSORS: serialize(record.tensors), TRAINED_ON: hashes, HEADER: files.as_json(header)}


def find_export(path: Path) -> Path | None:
    """Returns the folder of our own dictionary at a path, if there is one.

    The path may be that folder, one of its files, a workdir, or a folder of codes.
    """
    is_a_file = path.name in (HEADER, TENSORS)
    candidates = [path.parent] if is_a_file else [path / "export", path / "dictionary", path]
    return next((folder for folder in candidates if (folder / HEADER).exists()), None)


def read_dictionary(folder: Path) -> DictionaryRecord:
    """Reads a dictionary's files, from this release or an earlier one."""
    if not (folder / HEADER).exists():
        raise BsfError(f"{folder} has no {HEADER}. A run that has finished leaves one in its `export` folder.")
    header = files.read_versioned(folder / HEADER, FORMAT_VERSION)
    if (kind := header.get("kind")) not in KINDS:
        raise BsfError(f"{folder} holds a dictionary of kind {kind!r}, which is not one of {', '.join(KINDS)}.")
    rule = header.get("rule", {})  # earlier releases named only the kind
    if not (isinstance(rule, dict) and rule.items() <= _rule_header(KINDS[kind].rule).items()):
        raise BsfError(f"{folder} holds a dictionary with the rule {rule}, which is not the rule of the kind {kind}.")
    tensors: dict[str, Any] = files.read_tensors(folder / TENSORS, *_tensor_shapes(KINDS[kind]))
    try:
        site = None if header.get("layer") is None else Site.from_header(with_compute_dtype(header))
    except KeyError as error:
        raise BsfError(f"The dictionary in {folder} has no {error}.") from None
    max_norm = np.float32(header.get("max_norm") or np.inf)
    record = DictionaryRecord(
        normalization=Normalization(tensors.pop("mean"), tensors.pop("scale"), max_norm),
        k=header.get("k"),
        site=site,
        kind=kind,
        trained_on=TrainedOn.read(folder),
        **{name: header.get(name, {}) for name in ("config", "metrics", "data")},
        **tensors,
    )
    record.check(f"The dictionary in {folder}")
    return record


def _rule_header(rule: Rule) -> dict[str, Any]:
    """Returns a rule as JSON, where null stands for no floor."""
    return rule._asdict() | {"floor": rule.floor if np.isfinite(rule.floor) else None}


def _tensor_shapes(kind: Kind, frames: tuple[int, ...] = (0, 0, 0)) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each tensor that a kind has, given that of its frames."""
    shapes = {"frames": frames, "gain": frames[:1], "mean": frames[2:], "scale": ()}
    if not kind.is_tied:
        shapes |= {"encoder": frames, "bias": frames[:2]}
    if kind.rule.cut == "threshold":
        shapes["threshold"] = frames[:1]
    return shapes

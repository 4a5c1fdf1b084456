"""The exported dictionary. `docs/formats.md` describes its two files."""

import dataclasses
import functools
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, UInt64

from bsf_jax.errors import BsfError
from bsf_jax.formats import files, paths
from bsf_jax.formats.normalization import Normalization
from bsf_jax.formats.site import Site
from bsf_jax.kinds import KINDS, Kind

FORMAT_VERSION = 1
HEADER = "dictionary.json"
TENSORS = "dictionary.safetensors"
TRAINED_ON = "dictionary.trained_on.safetensors"


class TrainedOn(NamedTuple):
    """The hashes by which a dictionary's training data is recognised, wherever it turns up."""

    unit: str  # what that data is made of: "document", "chunk" or "synthetic chunk"
    hashes: UInt64[np.ndarray, " n"]  # rising

    def write(self, folder: Path) -> None:
        files.write_tensors(folder / TRAINED_ON, {self.unit: self.hashes})

    @classmethod
    def read(cls, folder: Path) -> "TrainedOn | None":
        """Returns None if the folder has no such file."""
        if not (folder / TRAINED_ON).exists():
            return None
        return cls(*files.read_tensors(folder / TRAINED_ON).popitem())


@dataclasses.dataclass(frozen=True, eq=False)
class DictionaryRecord:
    """A block's code is gain * (encoder @ x') + bias, and its frame decodes it."""

    frames: Float[np.ndarray, "G b d"]
    gain: Float[np.ndarray, " G"]
    normalization: Normalization
    k: int | None  # None where thresholds decide
    site: Site | None  # unknown for users' own arrays
    config: Mapping[str, Any]
    metrics: Mapping[str, Any]
    kind: str = "grassmannian"
    encoder: Float[np.ndarray, "G b d"] | None = None  # None where the frames encode
    bias: Float[np.ndarray, "G b"] | None = None
    threshold: Float[np.ndarray, " G"] | None = None
    data: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # what the training data held
    trained_on: TrainedOn | None = None  # None if it was imported, or written by the first release

    @property
    def traits(self) -> Kind:
        return KINDS[self.kind]

    @property
    def encoder_rows(self) -> Float[np.ndarray, "G b d"]:
        return self.frames if self.encoder is None else self.encoder

    @property
    def tensors(self) -> dict[str, np.ndarray]:
        terms = self.normalization._asdict() | vars(self)
        return {name: np.asarray(terms[name], np.float32) for name in _shapes(self.traits, (0, 0, 0))}

    @functools.cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(f"{self.kind} {self.k}".encode())
        for tensor in self.tensors.values():
            digest.update(np.ascontiguousarray(tensor).data)
        return digest.hexdigest()[:16]

    def check(self, subject: str) -> None:
        tensors = self.tensors
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        if self.frames.ndim != 3 or shapes != _shapes(self.traits, self.frames.shape):
            raise BsfError(f"{subject} has shapes that do not fit together: {shapes}.")
        if not self.traits.is_thresholded and not (isinstance(self.k, int) and 1 <= self.k <= len(self.frames)):
            raise BsfError(f"{subject} has k={self.k!r}, and {len(self.frames)} blocks.")
        for name, tensor in tensors.items():
            if not np.isfinite(tensor).all():
                raise BsfError(f"{subject} has NaN or inf in its {name}.")


def write_dictionary(folder: Path, record: DictionaryRecord) -> None:
    """The header goes last: a folder that has one is complete."""
    record.check(f"The dictionary for {folder}")
    paths.make_folder(folder)
    files.write_tensors(folder / TENSORS, record.tensors)
    if record.trained_on:
        record.trained_on.write(folder)
    else:
        (folder / TRAINED_ON).unlink(missing_ok=True)
    max_norm = float(record.normalization.max_norm)
    header = {"format_version": FORMAT_VERSION, "kind": record.kind, "k": record.k}
    header |= {"max_norm": max_norm if np.isfinite(max_norm) else None}
    header |= {field.name: getattr(record.site, field.name, None) for field in dataclasses.fields(Site)}
    files.write_json(
        folder / HEADER, header | {"metrics": record.metrics, "data": record.data, "config": record.config}
    )


def read_dictionary(folder: Path) -> DictionaryRecord:
    if not (folder / HEADER).exists():
        raise BsfError(f"{folder} has no {HEADER}. A run that has finished leaves one in its `export` folder.")
    header = files.read_versioned(folder / HEADER, FORMAT_VERSION)
    if (kind := header.get("kind")) not in KINDS:
        raise BsfError(f"{folder} holds a dictionary of kind {kind!r}, which is not one of {', '.join(KINDS)}.")
    tensors: dict[str, Any] = files.read_tensors(folder / TENSORS, *_shapes(KINDS[kind], (0, 0, 0)))
    max_norm = np.float32(header.get("max_norm") or np.inf)
    dtype = {"compute_dtype": header.get("data", {}).get("compute_dtype")}  # where the first release wrote it
    record = DictionaryRecord(
        normalization=Normalization(tensors.pop("mean"), tensors.pop("scale"), max_norm),
        k=header.get("k"),
        site=Site.from_header(dtype | header) if header.get("layer") is not None else None,
        kind=kind,
        trained_on=TrainedOn.read(folder),
        **{name: header.get(name, {}) for name in ("config", "metrics", "data")},
        **tensors,
    )
    record.check(f"The dictionary in {folder}")
    return record


def _shapes(kind: Kind, frames: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    untied = {} if kind.is_tied else {"encoder": frames, "bias": frames[:2]}
    threshold = {"threshold": frames[:1]} if kind.is_thresholded else {}
    return {"frames": frames, "gain": frames[:1], "mean": frames[2:], "scale": ()} | untied | threshold

"""The exported dictionary. `docs/formats.md` describes its two files."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from bsf_jax.errors import BsfError
from bsf_jax.formats import files, paths
from bsf_jax.formats.normalization import Normalization
from bsf_jax.formats.site import Site

FORMAT_VERSION = 1
KIND = "grassmannian"
HEADER = "dictionary.json"
TENSORS = "dictionary.safetensors"
_SITE_FIELDS = [field.name for field in dataclasses.fields(Site)]


@dataclasses.dataclass(frozen=True, eq=False)
class DictionaryRecord:
    frames: Float[np.ndarray, "G b d"]
    gain: Float[np.ndarray, " G"]
    normalization: Normalization
    k: int
    site: Site | None  # unknown for users' own arrays
    config: Mapping[str, Any]
    metrics: Mapping[str, Any]


def write_dictionary(folder: Path, record: DictionaryRecord) -> None:
    """The header goes last: a folder that has one is complete."""
    mean, scale, max_norm = record.normalization
    tensors = {"frames": record.frames, "gain": record.gain, "mean": mean, "scale": scale}
    _check(tensors, record.k, f"The dictionary for {folder}")
    paths.make_folder(folder)
    files.write_tensors(folder / TENSORS, {name: np.asarray(value, np.float32) for name, value in tensors.items()})
    header = {"format_version": FORMAT_VERSION, "kind": KIND, "k": record.k, "max_norm": float(max_norm)}
    site = {name: getattr(record.site, name, None) for name in _SITE_FIELDS}
    files.write_json(folder / HEADER, header | site | {"metrics": record.metrics, "config": record.config})


def read_dictionary(folder: Path) -> DictionaryRecord:
    if not (folder / HEADER).exists():
        raise BsfError(f"{folder} has no {HEADER}. A run that has finished leaves one in its `export` folder.")
    header = files.read_versioned(folder / HEADER, FORMAT_VERSION)
    if header.get("kind") != KIND:
        raise BsfError(f"{folder} holds a dictionary of kind {header.get('kind')!r}, and only {KIND!r} is known.")
    tensors = files.read_tensors(folder / TENSORS, "frames", "gain", "mean", "scale")
    _check(tensors, header.get("k"), f"The dictionary in {folder}")
    return DictionaryRecord(
        frames=tensors["frames"],
        gain=tensors["gain"],
        normalization=Normalization(tensors["mean"], tensors["scale"], np.float32(header.get("max_norm", np.inf))),
        k=header["k"],
        site=Site(*(header[name] for name in _SITE_FIELDS)) if header.get("model") else None,
        config=header.get("config", {}),
        metrics=header.get("metrics", {}),
    )


def _check(tensors: Mapping[str, np.ndarray], k: Any, subject: str) -> None:
    shapes = {name: np.shape(value) for name, value in tensors.items()}
    frames = shapes["frames"]
    if len(frames) != 3 or shapes != {"frames": frames, "gain": frames[:1], "mean": frames[2:], "scale": ()}:
        raise BsfError(f"{subject} has shapes that do not fit together: {shapes}.")
    if not isinstance(k, int) or not 1 <= k <= frames[0]:
        raise BsfError(f"{subject} has k={k!r}, and {frames[0]} blocks.")
    for name, value in tensors.items():
        if not np.isfinite(value).all():
            raise BsfError(f"{subject} has NaN or inf in its {name}.")

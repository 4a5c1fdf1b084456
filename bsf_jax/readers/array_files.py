"""The files in which other tools save activations. Each opens as a table of rows, without reading them."""

import dataclasses
import functools
import importlib.util
import io
import pickle
import shutil
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from jaxtyping import Float, UInt8

from bsf_jax.errors import BsfError, cause_of
from bsf_jax.formats.tensor_header import map_tensors
from bsf_jax.readers.scratch import Scratch

_FLOATS = (np.float16, ml_dtypes.bfloat16, np.float32, np.float64)
_TOKEN_NAMES = ("token_ids", "input_ids", "tokens")
_IDS_SUFFIX = ".token_ids.npy"  # a `.npy` file holds one array, so its ids lie in a file beside it
_NPY_HEADER_BYTES = 2**14

Tensors = dict[str, Any]  # by name; each has a `shape` and a `dtype`, and its slices are arrays


@dataclasses.dataclass(frozen=True)
class ArrayFile:
    """A file's activations as [N, d]. Sequences are laid end to end, and their padding comes as rows of zeros."""

    name: str
    tensor: Any  # of shape [N, d] or [sequences, T, d]
    attention_mask: Any  # or None
    token_ids: Any  # or None
    unread: list[str]  # the names of the file's other tensors of floats

    @property
    def shape(self) -> tuple[int, int]:
        """N and d."""
        return int(np.prod(self.tensor.shape[:-1])), self.tensor.shape[-1]

    def __getitem__(self, rows: slice) -> Float[np.ndarray, "N d"]:
        start, stop, _ = rows.indices(self.shape[0])
        length = self.shape[0] // self.tensor.shape[0]
        records = slice(start // length, -(-stop // length))
        inside = slice(start % length, start % length + stop - start)
        activations = self.tensor[records].reshape(-1, self.shape[1])[inside]
        if self.attention_mask is None:
            return activations
        activations = np.array(activations)
        activations[self.attention_mask[records].reshape(-1)[inside] == 0] = 0
        return activations


def is_array_file(path: Path) -> bool:
    """Whether the file's suffix is one that `open_array_file` reads."""
    return path.suffix.lower() in _OPENERS


def is_ids_file(path: Path) -> bool:
    """Whether the file holds the token ids of the `.npy` file beside it."""
    return path.name.endswith(_IDS_SUFFIX)


def open_array_file(path: Path, scratch: Scratch) -> ArrayFile:
    """Maps a file's activations. If they are compressed, the first call unpacks them into `scratch`."""
    if not is_array_file(path):
        raise BsfError(f"{path} is neither the folder of a store, nor a file that ends in {', '.join(_OPENERS)}.")
    try:
        tensors = _OPENERS[path.suffix.lower()](path, scratch)
    except BsfError:
        raise
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise BsfError(f"{path} is truncated, or is not an array of numbers: {cause_of(error)}") from None
    mask = tensors.pop("attention_mask", None)
    floats = [name for name, tensor in tensors.items() if tensor.dtype.type in _FLOATS]
    candidates = [name for name in floats if len(tensors[name].shape) > 1] or list(tensors)
    if "activations" not in candidates and len(candidates) != 1:
        raise BsfError(f"{path} must hold one tensor of floats, or one named 'activations'. It has {candidates}.")
    name = "activations" if "activations" in candidates else candidates[0]
    shape = tuple(tensors[name].shape)
    if len(shape) not in (2, 3) or 0 in shape:
        raise BsfError(f"{path} has shape {shape}. It must be [tokens, width] or [sequences, positions, width].")
    if name not in floats:
        raise BsfError(
            f"{path} holds {tensors[name].dtype}. Activations must be bfloat16, float16, float32 or float64."
        )
    if mask is not None and tuple(mask.shape) != shape[:-1]:
        raise BsfError(f"{path} has activations of shape {shape}, and an attention_mask of shape {mask.shape}.")
    token_ids = next((tensors[key] for key in _TOKEN_NAMES if key in tensors and tensors[key].dtype.kind in "iu"), None)
    return ArrayFile(name, tensors[name], mask, token_ids, [other for other in floats if other != name])


def _open_npy(path: Path, scratch: Scratch) -> Tensors:
    tensors = {"activations": np.lib.format.open_memmap(path, mode="r")}
    if (ids_path := path.with_suffix(_IDS_SUFFIX)).exists():
        tensors["token_ids"] = np.lib.format.open_memmap(ids_path, mode="r")
    return tensors


def _open_npz(path: Path, scratch: Scratch) -> Tensors:
    """Maps each array, since `np.load` would read a whole array for any slice of it."""
    tensors = {}
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            with archive.open(entry) as member:  # this moves `file` to the member's first byte
                if entry.compress_type == zipfile.ZIP_STORED:
                    content = np.asarray(np.memmap(path, np.uint8, "r", file.tell(), (entry.file_size,)))
                else:
                    content = scratch.unpacked(path, entry.filename, functools.partial(shutil.copyfileobj, member))
            tensors[entry.filename.removesuffix(".npy")] = _npy_in(content)
    return tensors


def _npy_in(content: UInt8[np.ndarray, " bytes"]) -> np.ndarray:
    header = io.BytesIO(content[:_NPY_HEADER_BYTES].tobytes())
    is_first_version = np.lib.format.read_magic(header) == (1, 0)
    read_header = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read_header(header)
    if dtype.hasobject:  # a pickle, which is never loaded
        return np.empty(0, object)
    return content[header.tell() :].view(dtype).reshape(shape, order="F" if is_fortran else "C")


def _open_torch(path: Path, scratch: Scratch) -> Tensors:
    """A tensor, or a dict of them. `weights_only` keeps the file's pickle from running any code."""
    if not importlib.util.find_spec("torch"):
        raise BsfError(f"{path} needs PyTorch: install bsf-jax with its `torch` extra.")

    import torch

    def as_array(tensor: Any) -> np.ndarray:
        if tensor.dtype == torch.bfloat16:
            return tensor.detach().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return tensor.detach().numpy()

    try:
        zipfile.ZipFile(path).close()
        saved = torch.load(str(path), map_location="cpu", weights_only=True, mmap=True)
        named = saved if isinstance(saved, dict) else {"activations": saved}
        tensors = {str(name): as_array(each) for name, each in named.items() if isinstance(each, torch.Tensor)}
    except pickle.UnpicklingError:
        raise BsfError(f"{path} holds Python objects, and loading them could run code. Save only tensors.") from None
    except (RuntimeError, TypeError, zipfile.BadZipFile) as error:
        raise BsfError(f"{path} is truncated, or is not dense tensors from torch.save: {cause_of(error)}") from None
    if not tensors:
        raise BsfError(
            f"{path} holds a {type(saved).__name__}, not a tensor or a dict of them. Join it with torch.cat."
        )
    return tensors


def _open_arrow(path: Path, scratch: Scratch) -> Tensors:
    from bsf_jax.readers import arrow_arrays

    return arrow_arrays.open_columns(path, scratch)


_OPENERS: dict[str, Callable[[Path, Scratch], Tensors]] = {
    ".npy": _open_npy,
    ".npz": _open_npz,
    ".safetensors": lambda path, _: map_tensors(path),
    ".pt": _open_torch,
    ".pth": _open_torch,
    ".arrow": _open_arrow,
    ".feather": _open_arrow,
}

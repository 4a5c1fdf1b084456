"""Adds to a folder of codes what a report would otherwise need the model for."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float
from PIL import Image
from tqdm import tqdm

from bsf_jax import left_out
from bsf_jax.analysis import Dictionary, EncodedCorpus
from bsf_jax.analysis.blocks.axes import BlockAxes
from bsf_jax.data.images import read_image
from bsf_jax.data.sources import Source
from bsf_jax.encoding.device import fastest_device, has_accelerator
from bsf_jax.encoding.request import Request, model_of
from bsf_jax.errors import BsfError, cause_of
from bsf_jax.formats import files, tensor_header
from bsf_jax.formats.codes import EFFECTS, PICTURES, CodesFolder, Effects
from bsf_jax.formats.pictures import patch_grid, write_pictures

_MOST_CPU_WORK = 4e12  # blocks times vocabulary times width, which is a few minutes
_TOKENS = 8  # at each end, for each direction
_AXES = 2
_MOST_ENTRIES = 2**24  # of the codes, from which the directions are fitted
_BLOCKS_AT_ONCE = 64
_LONGEST_SIDE = 192  # of a picture
_JPEG_QUALITY = 70


def save_extras(codes: CodesFolder, dictionary: Dictionary, source: Source, request: Request) -> None:
    """Saves pictures for images, and promoted tokens for text.

    The codes are complete without them, so if the model cannot be had, it only says that they are left out.
    """
    if not codes.header["has_text"] or tensor_header.is_whole(codes.folder / EFFECTS):
        return
    vocabulary = codes.vocabulary()
    is_images = patch_grid(vocabulary) is not None
    num_blocks, _, width = dictionary.frames.shape
    if not is_images and not has_accelerator() and num_blocks * len(vocabulary) * width > _MOST_CPU_WORK:
        left_out.report(1, "file", "the tokens that so many blocks promote take too long to find on a CPU", EFFECTS)
        return
    try:
        model = source.model or model_of(dictionary.site, request)
        needed = model.repository.image_processor if is_images else model.unembedding()
    except (BsfError, ConnectionError) as error:
        cause = f"only the report uses it, and it needs the model ({cause_of(error).rstrip('.')})"
        left_out.report(1, "file", cause, PICTURES if is_images else EFFECTS)
        return
    if is_images:
        save_pictures(codes, needed)
    else:
        save_effects(codes, dictionary, needed)


def save_effects(codes: CodesFolder, dictionary: Dictionary, unembedding: Float[np.ndarray, "V d"]) -> None:
    """Saves the tokens that each block promotes and suppresses, as `Effects`."""
    sample = EncodedCorpus(dictionary, codes.load(lambda rows, entries: entries <= _MOST_ENTRIES), [], [])
    directions = _directions(sample)
    unembedding = unembedding[: len(codes.vocabulary())]
    count = min(_TOKENS, len(unembedding))
    device = fastest_device()
    output_matrix = device.put(unembedding.T)

    promoted = np.empty((*directions.shape[:2], count), np.int32)
    suppressed = np.empty_like(promoted)
    for start in tqdm(range(0, len(directions), _BLOCKS_AT_ONCE), desc="Applying the logit lens", delay=5, leave=False):
        blocks = slice(start, start + _BLOCKS_AT_ONCE)
        vectors = directions[blocks] @ dictionary.subspaces[blocks]
        logits = device.matmul(vectors.reshape(-1, vectors.shape[-1]), output_matrix)
        promoted[blocks] = device.top_k(logits, count)[1].reshape(promoted[blocks].shape)
        suppressed[blocks] = device.top_k(-logits, count)[1].reshape(promoted[blocks].shape)
    files.write_tensors(codes.folder / EFFECTS, Effects(directions, promoted, suppressed)._asdict())


def _directions(encoded: EncodedCorpus) -> Float[np.ndarray, "G directions b"]:
    """Returns each block's mean direction and then its first axes, with zeros for those that it lacks."""
    size = encoded.dictionary.frames.shape[1]
    directions = np.zeros((encoded.num_blocks, 1 + min(_AXES, size - 1), size), np.float32)
    for block in np.flatnonzero(encoded.uses).tolist():
        fitted = BlockAxes.of(encoded.firing(block))
        axis_count = min(_AXES, max(encoded.dictionary.sizes[block] - 1, 0))
        directions[block, 0] = fitted.centre
        directions[block, 1 : 1 + axis_count] = fitted.axes[:axis_count]
    return directions


def save_pictures(codes: CodesFolder, image_processor: Any) -> None:
    """Saves a small picture of each image. One that can no longer be read is counted, and gets none."""
    jpegs = []
    with left_out.Counts() as counts:
        for image in tqdm(list(codes.documents()), desc="Saving pictures", unit="image", delay=2, leave=False):
            try:
                jpegs.append(_small_jpeg(read_image(Path(image.origin)), image_processor))
            except (FileNotFoundError, BsfError):
                counts.add("picture", "the image has moved or is damaged, so a report cannot show it", image.origin)
                jpegs.append(b"")
    write_pictures(codes.folder / PICTURES, jpegs)


def _small_jpeg(image: Image.Image, image_processor: Any) -> bytes:
    """Crops an image as the model saw it, so that its patches line up with the picture."""
    pixels = np.asarray(image_processor(image, do_rescale=False, do_normalize=False)["pixel_values"][0])
    picture = Image.fromarray(pixels.transpose(1, 2, 0).clip(0, 255).astype(np.uint8))
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    with io.BytesIO() as file:
        picture.save(file, "JPEG", quality=_JPEG_QUALITY)
        return file.getvalue()

"""Saves a small picture of each encoded image, cropped as the model saw it, so that patches line up with it."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from bsf_jax import left_out
from bsf_jax.data.images import read_image
from bsf_jax.errors import BsfError
from bsf_jax.formats.codes import PICTURES, CodesFolder
from bsf_jax.formats.pictures import write_pictures

_LONGEST_SIDE = 192
_QUALITY = 70


def save_pictures(codes: CodesFolder, image_processor: Any) -> None:
    """Writes the pictures into a folder of codes. An image that can no longer be read is counted, and gets none."""
    jpegs = []
    with left_out.Counts() as counts:
        for image in tqdm(codes.documents(), desc="Saving pictures", unit="image", delay=2, leave=False):
            try:
                jpegs.append(_small_jpeg(read_image(Path(image.origin)), image_processor))
            except (FileNotFoundError, BsfError):
                counts.add("picture", "the image has moved or is damaged, so a report cannot show it", image.origin)
                jpegs.append(b"")
    write_pictures(codes.folder / PICTURES, jpegs)


def _small_jpeg(image: Image.Image, image_processor: Any) -> bytes:
    pixels = np.asarray(image_processor(image, do_rescale=False, do_normalize=False)["pixel_values"][0])
    picture = Image.fromarray(pixels.transpose(1, 2, 0).clip(0, 255).astype(np.uint8))
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    with io.BytesIO() as file:
        picture.save(file, "JPEG", quality=_QUALITY)
        return file.getvalue()

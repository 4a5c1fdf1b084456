"""A vision model's patches as a stream. An image is a document of one window, and a patch's number is its token id."""

import dataclasses
import hashlib
import io
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from PIL import Image, ImageOps
from tqdm import tqdm

from bsf_jax import left_out
from bsf_jax.config import check_count
from bsf_jax.corpus.hashes import hash_of
from bsf_jax.data.capture import Captured
from bsf_jax.data.models import site_of
from bsf_jax.data.sources import Chunks
from bsf_jax.data.stream import Stream
from bsf_jax.errors import BsfError
from bsf_jax.formats.documents import Document, pack
from bsf_jax.formats.paths import PathLike
from bsf_jax.formats.site import UNRECORDED, Site
from bsf_jax.formats.windows import Layout
from bsf_jax.lm import LanguageModel, Place
from bsf_jax.readers.finding import find_files

_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff")
_IMAGES_PER_PASS = 16


class ImageStream(Stream):
    """The patches of a sample of some images. The arguments are those of `TextStream`."""

    def __init__(
        self, model: LanguageModel, layer: int, images: Sequence[PathLike], max_tokens: int, site: str = "residual"
    ):
        check_count(max_tokens)
        model.check_site(layer, 1, site)
        patch = getattr(model.config, "patch_size", None)
        if not isinstance(patch, int) or not hasattr(model, "run_images"):
            raise BsfError(f"{model.repository.name} is not a vision transformer with square patches.")
        self.model = model
        found = find_files(images, lambda path: path.suffix.lower() in _SUFFIXES, "images", train_only=True)
        # Folders are often sorted by class, and a short harvest should sample them all.
        found.sort(key=lambda path: hashlib.sha256(bytes(Path(*path.parts[-2:]))).digest())
        self._shape = self._pixels(found[0]).shape
        self._grid = self._shape[1] // patch, self._shape[2] // patch
        patches = np.arange(self._grid[0] * self._grid[1], dtype=np.int32)
        self._files = found[: -(-max_tokens // len(patches))]
        checked = tqdm(self._files, desc="Checking the images", unit="image", delay=2, leave=False)
        with left_out.Counts() as counts:
            hashes = np.array([hash_of(read_image(path, counts).tobytes()) for path in checked], np.uint64)
        order = np.argsort(hashes, kind="stable")
        layout = Layout(order, hashes[order], np.arange(len(order) + 1) * len(patches), len(patches) + 1)
        digest = hashlib.sha256(layout.document_hashes.data).hexdigest()[:16]
        where = dataclasses.replace(site_of(model, layer, layout.context_length, site), delimiters=UNRECORDED)
        super().__init__(model, where, np.tile(patches, len(order)), layout, digest)

    def packed_documents(self, ids: Int[np.ndarray, " n"]) -> Iterator[bytes]:
        """Yields a document with no text for each image. Its domain is the name of its folder."""
        return (pack(Document("", str(self._files[i]), {"domain": self._files[i].parent.name})) for i in ids)

    def vocabulary(self) -> list[str]:
        """Returns each patch's row and column, as its token's text."""
        return [f"({row},{column})" for row, column in np.ndindex(self._grid)]

    def _run(self, windows: Chunks, sites: Sequence[Site]) -> Iterator[list[Captured]]:
        patches = self.layout.context_length - 1
        firsts = range(0, len(windows), _IMAGES_PER_PASS)
        for first in tqdm(firsts, desc="Running the model", unit="pass", delay=20, leave=False):
            paths = [self._files[i] for i in self.layout.document_ids[windows[first : first + _IMAGES_PER_PASS]]]
            pixels = list(map(self._pixels, paths))
            for path, image in zip(paths, pixels, strict=True):
                if image.shape != self._shape:
                    raise BsfError(f"The model's processor makes {image.shape} of {path}, and {self._shape} of others.")
            model: Any = self.model  # only the PyTorch back end reads images
            outputs = model.run_images(np.stack(pixels), [Place(site.layer, site.kind) for site in sites])
            rows = first * patches + np.arange(len(paths) * patches).reshape(-1, patches)
            yield [Captured(site, rows, each[:, -patches:]) for site, each in zip(sites, outputs, strict=True)]

    def _pixels(self, path: Path) -> Float[np.ndarray, "3 H W"]:
        return np.asarray(self.model.repository.image_processor(read_image(path))["pixel_values"][0], np.float32)


def read_image(path: Path, counts: left_out.Counts | None = None) -> Image.Image:
    """Returns a file's first frame, upright and in RGB. Its other frames are added to `counts`."""
    content = io.BytesIO(path.read_bytes())  # outside the `try`, since a read that fails is no damage
    try:
        file = Image.open(content)
        image = ImageOps.exif_transpose(file)
        if counts:
            counts.add("frame", "not the first in its file", str(path), count=getattr(file, "n_frames", 1) - 1)
        if image.mode.startswith("I;16"):  # Pillow would turn every value above 255 white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert("RGB")
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise BsfError(f"{path} is damaged, or is not an image: {error}") from None

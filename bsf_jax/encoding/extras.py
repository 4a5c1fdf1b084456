"""Adds to a folder of codes what a report would otherwise need the model for."""

from bsf_jax import left_out
from bsf_jax.analysis import Dictionary
from bsf_jax.data.sources import Source
from bsf_jax.devices import hosts
from bsf_jax.encoding import device
from bsf_jax.encoding.effects import save_effects
from bsf_jax.encoding.pictures import save_pictures
from bsf_jax.encoding.request import Request, model_of
from bsf_jax.errors import BsfError, cause_of
from bsf_jax.formats import tensor_header
from bsf_jax.formats.codes import EFFECTS, PICTURES, CodesFolder
from bsf_jax.formats.pictures import patch_grid

_MOST_CPU_WORK = 4e12  # blocks times vocabulary times width, which is a few minutes


def save_extras(codes: CodesFolder, dictionary: Dictionary, source: Source, request: Request) -> None:
    """Saves pictures for images, and promoted tokens for text.

    The codes are complete without them, so if the model cannot be had, it only says that they are left out.
    """
    if codes.header["has_text"]:
        hosts.on_first(lambda: _save(codes, dictionary, source, request))


def _save(codes: CodesFolder, dictionary: Dictionary, source: Source, request: Request) -> None:
    vocabulary = codes.vocabulary()
    is_images = patch_grid(vocabulary) is not None
    num_blocks, _, width = dictionary.frames.shape
    effects = codes.folder / EFFECTS
    if effects.exists() and tensor_header.is_whole(effects):
        return
    if not is_images and not device.has_accelerator() and num_blocks * len(vocabulary) * width > _MOST_CPU_WORK:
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

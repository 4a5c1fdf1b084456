"""sparsify's folders. Each is named after its hook, and the run's config lies beside it."""

import re
from pathlib import Path

from bsf_jax.errors import BsfError
from bsf_jax.formats import files
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.peers.common import Hints, not_the_residual, untied
from bsf_jax.formats.site import Site

WEIGHTS = "sae.safetensors"


def read(path: Path, hints: Hints) -> DictionaryRecord:
    config, tensors = files.read_json(path.with_name("cfg.json")), files.read_floats(path)
    for option, supported in (("transcode", False), ("skip_connection", False), ("activation", "topk")):
        if config.get(option, supported) != supported:
            raise BsfError(f"{path} has {option}={config[option]!r}, which is not supported.")
    folder, site = path.parent.absolute(), None
    if hook := re.fullmatch(r"(?:.*\.)?(?:layers|h)\.(\d+)(\.[a-z].*)?|embed_.*", folder.name):
        if hook[2] or not hook[1]:
            raise not_the_residual(folder.name)
        run = files.read_json(folder.with_name("config.json")) if folder.with_name("config.json").exists() else {}
        site = Site(run.get("model", ""), "", int(hook[1]), run.get("ctx_len", 0))
    terms = (tensors[name] for name in ("encoder.weight", "encoder.bias", "W_dec", "b_dec"))
    kind = "vanilla" if config.get("signed") else "sae"
    return untied(kind, *terms, subtracts_offset=True, k=config["k"], site=site, config={"sparsify": config})

"""A digest by which a model is recognised in any copy, however that was saved, and told from its fine-tunes."""

import contextlib
import hashlib
import json
import re
from typing import Any

import numpy as np

from bsf_jax.errors import BsfError
from bsf_jax.lm.repository import Repository

# Released files hold digests, so what goes into one must never change.
_OPTIONS = (
    *("activation_function", "hidden_act", "hidden_activation"),
    *("layer_norm_epsilon", "layer_norm_eps", "rms_norm_eps"),
)
_ROTARY_OPTIONS = ("rope_theta", "rope_type", "factor")
_TEXT = "Unquestionably, 1,928 naïve geologists weren't\n\tsurveying Zürich's 十二月 archipelagos: print(x[::-1])"
_EMBEDDING = re.compile(r"(embed_tokens|embed_in|wte|word_embeddings|shared)\.weight$")
_IN_A_LAYER = re.compile(r"(?<=\.)(\d+)\..*(weight|bias)$")
_MASKS = (".attn.bias", ".attention.bias", ".masked_bias")  # older files hold these, and a model saved again does not


def fingerprint(repository: Repository, layer: int) -> str:
    """Returns a digest of the model up to `layer`. It opens no file of later layers.

    It covers a value from each token's embedding, samples of each weight up to that layer, the main options of the
    config, and the tokens of one sentence.
    """
    # A vision tower has layers too. The text's layers lie under the same name as its embedding.
    prefix = (repository.full_name("embed_tokens.weight") or "").removesuffix("embed_tokens.weight")
    samples = {}
    for name in repository.tensor_names:
        if not name.startswith(prefix) or name.endswith(_MASKS):
            continue
        if found := _EMBEDDING.search(name):
            samples[found[0]] = repository.tensor(name).samples(every_row=True)
        elif (found := _IN_A_LAYER.search(name)) and int(found[1]) <= layer:
            samples[found[0]] = repository.tensor(name).samples()
    digest = hashlib.sha256(json.dumps([_options(repository), _token_ids(repository)]).encode())
    for name in sorted(samples):
        digest.update(name.encode() + np.ascontiguousarray(samples[name]).tobytes())
    for path in repository.adapter_files:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _options(repository: Repository) -> list[Any]:
    config = repository.config.get_text_config()
    rotary = getattr(config, "rope_parameters", None) or {}
    values = [*(getattr(config, name, None) for name in _OPTIONS), *map(rotary.get, _ROTARY_OPTIONS)]
    return [float(value) if isinstance(value, int) else value for value in values]


def _token_ids(repository: Repository) -> list[int]:
    with contextlib.suppress(BsfError):  # a vision model has no tokenizer
        return repository.tokenizer(_TEXT, add_special_tokens=False)["input_ids"]
    return []

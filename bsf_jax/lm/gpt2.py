"""The GPT-2 family: its config and weight names, in the decoder's terms."""

from collections.abc import Callable
from typing import Any

from jaxtyping import Array

from bsf_jax.errors import BsfError
from bsf_jax.lm.decoder import ACTIVATIONS, Affine, Architecture, Embedding, Layer

_LAYER_PARTS = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")


def architecture(config: Any) -> Architecture:
    if config.add_cross_attention:
        raise BsfError("GPT-2 with add_cross_attention is not supported.")
    if config.activation_function not in ACTIVATIONS:
        raise BsfError(f"The activation {config.activation_function!r} is not one of {', '.join(ACTIVATIONS)}.")
    scale = (config.n_embd // config.n_head) ** -0.5 if config.scale_attn_weights else 1.0
    divisors = range(1, config.n_layer + 1) if config.scale_attn_by_inverse_layer_idx else [1] * config.n_layer
    return Architecture(
        width=config.n_embd,
        mlp_width=config.n_inner or 4 * config.n_embd,
        num_layers=config.n_layer,
        num_heads=config.n_head,
        vocabulary_size=config.vocab_size,
        max_positions=config.n_positions,
        norm_epsilon=config.layer_norm_epsilon,
        activation=config.activation_function,
        attention_scales=tuple(scale / divisor for divisor in divisors),
    )


def embedding(tensor: Callable[[str], Array]) -> Embedding:
    return Embedding(tensor("wte.weight"), tensor("wpe.weight"))


def layer(tensor: Callable[[str], Array], index: int) -> Layer:
    return Layer(
        *(Affine(tensor(f"h.{index}.{part}.weight"), tensor(f"h.{index}.{part}.bias")) for part in _LAYER_PARTS)
    )

"""The families that run in JAX: their configs and weight names, in the decoder's terms."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from bsf_jax.errors import BsfError
from bsf_jax.lm.decoder import ACTIVATIONS, Affine, Architecture, Attention, Layer
from bsf_jax.lm.rotary import rotary_from

Tensors = Callable[[str], Any]  # a weight by its name
# Fields that the JAX model reads elsewhere, or that change nothing in a forward pass at inference.
_HARMLESS = re.compile(
    r".*(dropout|pdrop|_token_id)|summary_.*|output_.*|architectures|chunk_size_feed_forward|dtype|id2label|label2id"
    r"|initializer_range|is_decoder|max_position_embeddings|n_positions|pretraining_tp|problem_type|return_dict"
    r"|reorder_and_upcast_attn|tie_word_embeddings|transformers_version|use_cache|vocab_size"
    r"|attention_bias|mlp_bias|max_window_layers|use_sliding_window"
)


class Family(NamedTuple):
    architecture: Callable[[Any], Architecture]
    layer: Callable[[Tensors, Any, int], Layer]
    tokens: str = "embed_tokens.weight"
    positions: str | None = None
    final_norm: str = "norm"
    head: str = "lm_head.weight"


def architecture_of(config: Any) -> Architecture:
    """Raises a `BsfError` that names what the decoder lacks."""
    if getattr(config, "quantization_config", None):
        raise BsfError("quantized weights")
    text = config.get_text_config() if config.model_type == "gemma3" else config
    if text.model_type not in FAMILIES:
        raise BsfError(f"the {config.model_type} family")
    watched, defaults = _Watched(text), type(text)()
    architecture = FAMILIES[text.model_type].architecture(watched)
    if architecture.activation not in ACTIVATIONS:
        raise BsfError(f"the activation {architecture.activation!r}")
    # So an option that a later transformers adds is refused too.
    for name in sorted({field.name for field in dataclasses.fields(text)} - watched.names):
        if not _HARMLESS.fullmatch(name) and (getattr(text, name) or None) != (getattr(defaults, name) or None):
            raise BsfError(f"{name}={getattr(text, name)!r}")
    if text.to_dict().get("per_layer_config"):
        raise BsfError("per_layer_config")
    return architecture


def affine(tensor: Tensors, name: str, has_bias: bool = False) -> Affine:
    """PyTorch keeps a linear map's outputs first."""
    return Affine(tensor(f"{name}.weight").T, tensor(f"{name}.bias") if has_bias else None)


class _Watched:
    """A config that notes which of its fields are read."""

    def __init__(self, config: Any):
        self._config, self.names = config, set[str]()

    def __getattr__(self, name: str) -> Any:
        self.names.add(name)
        return getattr(self._config, name)


def _gpt2(config: Any) -> Architecture:
    head_width = config.n_embd // config.n_head
    scale = head_width**-0.5 if config.scale_attn_weights else 1.0
    divisors = range(1, config.n_layer + 1) if config.scale_attn_by_inverse_layer_idx else [1] * config.n_layer
    return Architecture(
        width=config.n_embd,
        mlp_width=config.n_inner or 4 * config.n_embd,
        num_heads=config.n_head,
        num_key_heads=config.n_head,
        head_width=head_width,
        attention=tuple(Attention(scale / divisor) for divisor in divisors),
        activation=config.activation_function,
        norm_epsilon=config.layer_norm_epsilon,
        centres_norms=True,
    )


def _gpt2_layer(tensor: Tensors, config: Any, index: int) -> Layer:
    norm, fused, *rest = (
        Affine(tensor(f"h.{index}.{part}.weight"), tensor(f"h.{index}.{part}.bias"))
        for part in ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
    )
    parts = [norm, *_unfused(fused, groups=1), *rest]
    return Layer(*parts)


def _neox(config: Any) -> Architecture:
    head_width, rope = config.hidden_size // config.num_attention_heads, config.rope_parameters
    attention = Attention(head_width**-0.5, rotary_from(rope, int(head_width * rope["partial_rotary_factor"])))
    return Architecture(
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_key_heads=config.num_attention_heads,
        head_width=head_width,
        attention=(attention,) * config.num_hidden_layers,
        activation=config.hidden_act,
        norm_epsilon=config.layer_norm_eps,
        centres_norms=True,
        is_parallel=config.use_parallel_residual,
    )


def _neox_layer(tensor: Tensors, config: Any, index: int) -> Layer:
    def part(name: str, has_bias: bool = True) -> Affine:
        return affine(tensor, f"layers.{index}.{name}", has_bias)

    fused = part("attention.query_key_value", config.attention_bias)
    query, key, value = _unfused(fused, groups=config.num_attention_heads)
    mlp = map(part, ("post_attention_layernorm", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"))
    return Layer(part("input_layernorm"), query, key, value, part("attention.dense", config.attention_bias), *mlp)


def _unfused(fused: Affine, groups: int) -> list[Affine]:
    """The outputs lie in groups, each a query, a key and a value."""

    def third(array: Any, index: int) -> Any:
        inputs = np.shape(array)[:-1]
        return None if array is None else array.reshape(*inputs, groups, 3, -1)[..., index, :].reshape(*inputs, -1)

    return [Affine(*(third(array, index) for array in fused)) for index in range(3)]


def _llama(config: Any) -> Architecture:
    """Also Mistral, Qwen and Gemma, which each add an option or two."""
    family = config.model_type
    is_gemma, width = family.startswith("gemma"), config.hidden_size
    head_width = getattr(config, "head_dim", None) or width // config.num_attention_heads
    window = None if family == "llama" else config.sliding_window
    kinds = ["sliding_attention"] * config.num_hidden_layers if family in ("llama", "mistral") else config.layer_types

    def attention(kind: str) -> Attention:
        if kind not in ("sliding_attention", "full_attention"):
            raise BsfError(f"layers of type {kind!r}")
        rope = config.rope_parameters[kind] if family == "gemma3_text" else config.rope_parameters
        if rope.get("partial_rotary_factor", 1) != 1:
            raise BsfError("partial_rotary_factor")
        return Attention(
            scale=(config.query_pre_attn_scalar if is_gemma else head_width) ** -0.5,
            rotary=rotary_from(rope, head_width),
            window=window if kind == "sliding_attention" else None,
            cap=config.attn_logit_softcapping if family == "gemma2" else None,
        )

    return Architecture(
        width=width,
        mlp_width=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_key_heads=config.num_key_value_heads,
        head_width=head_width,
        attention=tuple(map(attention, kinds[: config.num_hidden_layers])),
        activation=config.hidden_activation if is_gemma else config.hidden_act,
        norm_epsilon=config.rms_norm_eps,
        is_gated=True,
        norm_offset=float(is_gemma),
        embedding_scale=width**0.5 if is_gemma else 1.0,
        logit_cap=config.final_logit_softcapping if is_gemma else None,
    )


def _llama_layer(tensor: Tensors, config: Any, index: int) -> Layer:
    def part(name: str, has_bias: bool = False) -> Affine:
        return affine(tensor, f"layers.{index}.{name}", has_bias)

    family = config.model_type
    attention_bias = family not in ("mistral", "qwen2") and config.attention_bias
    is_gemma, norms_heads = family.startswith("gemma"), family in ("qwen3", "gemma3_text")
    mlp_bias = family == "llama" and config.mlp_bias
    query, key, value = (part(f"self_attn.{name}_proj", attention_bias or family == "qwen2") for name in "qkv")
    return Layer(
        attention_norm=part("input_layernorm"),
        query=query,
        key=key,
        value=value,
        attention_out=part("self_attn.o_proj", attention_bias),
        mlp_norm=part("pre_feedforward_layernorm" if is_gemma else "post_attention_layernorm"),
        mlp_in=part("mlp.up_proj", mlp_bias),
        mlp_out=part("mlp.down_proj", mlp_bias),
        mlp_gate=part("mlp.gate_proj", mlp_bias),
        query_norm=part("self_attn.q_norm") if norms_heads else None,
        key_norm=part("self_attn.k_norm") if norms_heads else None,
        attention_out_norm=part("post_attention_layernorm") if is_gemma else None,
        mlp_out_norm=part("post_feedforward_layernorm") if is_gemma else None,
    )


FAMILIES = {
    "gpt2": Family(_gpt2, _gpt2_layer, "wte.weight", "wpe.weight", "ln_f"),
    "gpt_neox": Family(_neox, _neox_layer, "embed_in.weight", None, "final_layer_norm", "embed_out.weight"),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text"), Family(_llama, _llama_layer)),
}

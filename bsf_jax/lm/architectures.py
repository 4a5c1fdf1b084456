"""The architectures that run in JAX. Each translates a transformers config and weight names for `decoder`.

To add one, write a function for its config and one for a layer's weights, and list them in `ARCHITECTURES`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from bsf_jax.errors import BsfError
from bsf_jax.lm.attention import Attention, AttentionWeights
from bsf_jax.lm.config_fields import Watched, check_unread_fields
from bsf_jax.lm.decoder import ACTIVATIONS, DecoderSpec, Layer
from bsf_jax.lm.linear_attention import LinearAttention, LinearAttentionWeights
from bsf_jax.lm.parts import Affine, Norm
from bsf_jax.lm.rotary import rotary_from

Tensors = Callable[[str], Any]  # a weight by its name
_FOR_IMAGES = ("mrope_section", "mrope_interleaved")


class Architecture(NamedTuple):
    """How to read one kind of model: its config, the weights of a layer, and the names of its other weights."""

    spec: Callable[[Any], DecoderSpec]  # from the config
    layer: Callable[[Tensors, Any, int], Layer]  # from the weights, the config and the layer's number
    tokens: str = "embed_tokens.weight"
    positions: str | None = None
    final_norm: str = "norm"
    head: str = "lm_head.weight"


def decoder_spec(config: Any) -> DecoderSpec:
    """Translates a transformers config, or raises a `BsfError` that names what the decoder lacks."""
    text = config.get_text_config() if config.model_type in ("gemma3", "qwen3_5") else config
    if any(getattr(part, "quantization_config", None) for part in (config, text)):
        raise BsfError("quantized weights")
    if text.model_type not in ARCHITECTURES:
        raise BsfError(f"the {config.model_type} architecture")
    watched = Watched(text)
    spec = ARCHITECTURES[text.model_type].spec(watched)
    if spec.activation not in ACTIVATIONS:
        raise BsfError(f"the activation {spec.activation!r}")
    check_unread_fields(config, text, watched.names)
    return spec


def affine(tensor: Tensors, name: str, has_bias: bool = False) -> Affine:
    """Reads a module's weight, and its bias if it has one."""
    return Affine(tensor(f"{name}.weight"), tensor(f"{name}.bias") if has_bias else None)


def _gpt2(config: Any) -> DecoderSpec:
    head_width = config.n_embd // config.n_head
    scale = head_width**-0.5 if config.scale_attn_weights else 1.0
    divisors = range(1, config.n_layer + 1) if config.scale_attn_by_inverse_layer_idx else [1] * config.n_layer
    return DecoderSpec(
        width=config.n_embd,
        mlp_width=config.n_inner or 4 * config.n_embd,
        attention=tuple(Attention(config.n_head, config.n_head, head_width, scale / divisor) for divisor in divisors),
        activation=config.activation_function,
        norm=Norm(config.layer_norm_epsilon, centres=True),
    )


def _gpt2_layer(tensor: Tensors, config: Any, index: int) -> Layer:
    def part(name: str) -> Affine:
        stored = affine(tensor, f"h.{index}.{name}", has_bias=True)
        return Affine(stored.weight.T, stored.bias)  # GPT-2 stores a linear map's inputs first

    return Layer(
        attention_norm=part("ln_1"),
        attention=AttentionWeights(*_unfused(part("attn.c_attn"), groups=1, parts=3)),
        attention_out=part("attn.c_proj"),
        mlp_norm=part("ln_2"),
        mlp_in=part("mlp.c_fc"),
        mlp_out=part("mlp.c_proj"),
    )


def _neox(config: Any) -> DecoderSpec:
    heads = config.num_attention_heads
    head_width = config.hidden_size // heads
    rotary = rotary_from(config.rope_parameters, int(head_width * config.rope_parameters["partial_rotary_factor"]))
    return DecoderSpec(
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        attention=(Attention(heads, heads, head_width, head_width**-0.5, rotary),) * config.num_hidden_layers,
        activation=config.hidden_act,
        norm=Norm(config.layer_norm_eps, centres=True),
        is_parallel=config.use_parallel_residual,
    )


def _neox_layer(tensor: Tensors, config: Any, index: int) -> Layer:
    def part(name: str, has_bias: bool = True) -> Affine:
        return affine(tensor, f"layers.{index}.{name}", has_bias)

    fused = part("attention.query_key_value", config.attention_bias)
    return Layer(
        attention_norm=part("input_layernorm"),
        attention=AttentionWeights(*_unfused(fused, groups=config.num_attention_heads, parts=3)),
        attention_out=part("attention.dense", config.attention_bias),
        mlp_norm=part("post_attention_layernorm"),
        mlp_in=part("mlp.dense_h_to_4h"),
        mlp_out=part("mlp.dense_4h_to_h"),
    )


def _unfused(fused: Affine, groups: int, parts: int) -> list[Affine]:
    """Splits a linear map whose outputs lie in groups, each with a share of every part, such as a query and a key."""

    def share(array: Any, index: int) -> Any:
        if array is None:
            return None
        inputs = array.shape[1:]
        return array.reshape(groups, parts, -1, *inputs)[:, index].reshape(-1, *inputs)

    return [Affine(share(fused.weight, index), share(fused.bias, index)) for index in range(parts)]


def _llama(config: Any) -> DecoderSpec:
    """Also Mistral, Qwen and Gemma, which each add an option or two."""
    model_type = config.model_type
    is_gemma = model_type.startswith("gemma")
    width = config.hidden_size
    head_width = getattr(config, "head_dim", None) or width // config.num_attention_heads
    window = None if model_type == "llama" else config.sliding_window
    if model_type in ("llama", "mistral"):  # their layers are all alike, with or without a window
        kinds = ["sliding_attention"] * config.num_hidden_layers
    else:
        kinds = config.layer_types

    def attention(kind: str) -> Attention:
        if kind not in ("sliding_attention", "full_attention"):
            raise BsfError(f"layers of type {kind!r}")
        rope = config.rope_parameters[kind] if model_type == "gemma3_text" else config.rope_parameters
        if rope.get("partial_rotary_factor", 1) != 1:
            raise BsfError("partial_rotary_factor")
        return Attention(
            num_heads=config.num_attention_heads,
            num_key_heads=config.num_key_value_heads,
            head_width=head_width,
            scale=(config.query_pre_attn_scalar if is_gemma else head_width) ** -0.5,
            rotary=rotary_from(rope, head_width),
            sliding_window=window if kind == "sliding_attention" else None,
            cap=config.attn_logit_softcapping if model_type == "gemma2" else None,
        )

    return DecoderSpec(
        width=width,
        mlp_width=config.intermediate_size,
        attention=tuple(map(attention, kinds[: config.num_hidden_layers])),
        activation=config.hidden_activation if is_gemma else config.hidden_act,
        norm=Norm(config.rms_norm_eps, offset=float(is_gemma)),
        is_gated=True,
        embedding_scale=width**0.5 if is_gemma else 1.0,
        logit_cap=config.final_logit_softcapping if is_gemma else None,
    )


def _llama_layer(tensor: Tensors, config: Any, index: int) -> Layer:
    """Also the layers of Mistral, Qwen, Qwen3.5 and Gemma."""

    def part(name: str, has_bias: bool = False) -> Affine:
        return affine(tensor, f"layers.{index}.{name}", has_bias)

    model_type = config.model_type
    is_gemma = model_type.startswith("gemma")
    mlp_bias = model_type == "llama" and config.mlp_bias
    attention: AttentionWeights | LinearAttentionWeights
    if model_type == "qwen3_5_text" and config.layer_types[index] == "linear_attention":
        attention = _linear_attention(lambda name: tensor(f"layers.{index}.linear_attn.{name}"))
        attention_out = part("linear_attn.out_proj")
    else:
        has_bias = model_type not in ("mistral", "qwen2") and config.attention_bias
        query, key, value = (part(f"self_attn.{name}_proj", has_bias or model_type == "qwen2") for name in "qkv")
        attention = AttentionWeights(query, key, value)
        if model_type in ("qwen3", "qwen3_5_text", "gemma3_text"):
            attention = attention._replace(query_norm=part("self_attn.q_norm"), key_norm=part("self_attn.k_norm"))
        if model_type == "qwen3_5_text":
            query, gate = _unfused(query, groups=config.num_attention_heads, parts=2)
            attention = attention._replace(query=query, gate=gate)
        attention_out = part("self_attn.o_proj", has_bias)
    return Layer(
        attention_norm=part("input_layernorm"),
        attention=attention,
        attention_out=attention_out,
        mlp_norm=part("pre_feedforward_layernorm" if is_gemma else "post_attention_layernorm"),
        mlp_in=part("mlp.up_proj", mlp_bias),
        mlp_out=part("mlp.down_proj", mlp_bias),
        mlp_gate=part("mlp.gate_proj", mlp_bias),
        attention_out_norm=part("post_attention_layernorm") if is_gemma else None,
        mlp_out_norm=part("post_feedforward_layernorm") if is_gemma else None,
    )


def _qwen3_5(config: Any) -> DecoderSpec:
    """Most layers have linear attention, and the others have softmax attention with a gate."""
    # Checkpoints carry the last two, though transformers does not declare them.
    for name, known in (
        ("hidden_act", ["silu"]),
        ("output_gate_type", ["silu", "swish"]),
        ("attn_output_gate", [True]),
    ):
        if getattr(config, name, known[0]) not in known:
            raise BsfError(f"{name}={getattr(config, name)!r}")
    # These share the planes among time, height and width. For text, all three are the token's position.
    rope = {key: value for key, value in config.rope_parameters.items() if key not in _FOR_IMAGES}
    kinds: dict[str, Attention | LinearAttention] = {
        "full_attention": Attention(
            num_heads=config.num_attention_heads,
            num_key_heads=config.num_key_value_heads,
            head_width=config.head_dim,
            scale=config.head_dim**-0.5,
            rotary=rotary_from(rope, int(config.head_dim * rope.get("partial_rotary_factor", 1))),
            is_gated=True,
        ),
        "linear_attention": LinearAttention(
            num_key_heads=config.linear_num_key_heads,
            num_value_heads=config.linear_num_value_heads,
            key_width=config.linear_key_head_dim,
            value_width=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
        ),
    }
    if unknown := set(config.layer_types) - kinds.keys():
        raise BsfError(f"layers of type {min(unknown)!r}")
    return DecoderSpec(
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        attention=tuple(kinds[kind] for kind in config.layer_types[: config.num_hidden_layers]),
        activation=config.hidden_act,
        norm=Norm(config.rms_norm_eps, offset=1.0),
        is_gated=True,
    )


def _linear_attention(tensor: Tensors) -> LinearAttentionWeights:
    return LinearAttentionWeights(
        inputs=affine(tensor, "in_proj_qkv"),
        convolution=tensor("conv1d.weight"),
        rate=affine(tensor, "in_proj_b"),
        time_step=Affine(tensor("in_proj_a.weight"), tensor("dt_bias")),
        log_decay_rate=tensor("A_log"),
        gate=affine(tensor, "in_proj_z"),
        head_norm=affine(tensor, "norm"),
    )


ARCHITECTURES = {
    "qwen3_5_text": Architecture(_qwen3_5, _llama_layer),
    "gpt2": Architecture(_gpt2, _gpt2_layer, "wte.weight", "wpe.weight", "ln_f"),
    "gpt_neox": Architecture(_neox, _neox_layer, "embed_in.weight", None, "final_layer_norm", "embed_out.weight"),
    "llama": Architecture(_llama, _llama_layer),
    "mistral": Architecture(_llama, _llama_layer),
    "qwen2": Architecture(_llama, _llama_layer),
    "qwen3": Architecture(_llama, _llama_layer),
    "gemma2": Architecture(_llama, _llama_layer),
    "gemma3_text": Architecture(_llama, _llama_layer),
}

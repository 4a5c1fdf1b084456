"""The decoder's weights, operations and working memory, from its sizes alone."""

from bsf_jax.lm.attention import QUERIES_A_BLOCK, Attention
from bsf_jax.lm.decoder import DecoderSpec
from bsf_jax.lm.linear_attention import TOKENS_A_CHUNK, LinearAttention


def layer_weights(spec: DecoderSpec, attention: Attention | LinearAttention) -> int:
    """Counts the numbers in a layer's matrices."""
    if isinstance(attention, Attention):
        rows = ((2 + attention.is_gated) * attention.num_heads + 2 * attention.num_key_heads) * attention.head_width
    else:
        rows = attention.channels + 2 * attention.num_value_heads * (attention.value_width + 1)
    return spec.width * (rows + (2 + spec.is_gated) * spec.mlp_width)


def layer_operations(spec: DecoderSpec, attention: Attention | LinearAttention, context_length: int) -> int:
    """Counts a layer's multiplications and additions for the average token of a window."""
    if isinstance(attention, Attention):
        reach = min(context_length, attention.sliding_window or context_length)
        keys_seen = reach - reach * (reach - 1) // (2 * context_length)
        own = 2 * attention.num_heads * attention.head_width * keys_seen
    else:
        # The state is read twice and written once. Two more matmuls mix the tokens of a chunk.
        values = attention.num_value_heads * attention.value_width
        own = values * (3 * attention.key_width + 2 * TOKENS_A_CHUNK)
    return 2 * (layer_weights(spec, attention) + own)


def layer_working_bytes(
    spec: DecoderSpec, attention: Attention | LinearAttention, context_length: int, itemsize: int
) -> int:
    """Estimates the bytes for each position that are live at a layer's peak, its input and output included."""
    residuals = 2 * 4 * spec.width
    mlp = (1 + spec.is_gated) * spec.mlp_width * itemsize
    if isinstance(attention, Attention):
        heads = (2 * attention.num_heads + 2 * attention.num_key_heads) * attention.head_width * itemsize
        scores = attention.num_heads * min(context_length, QUERIES_A_BLOCK) * (4 + itemsize)
        return residuals + max(mlp, heads + scores)
    values = attention.num_value_heads * attention.value_width
    within_chunks = attention.num_value_heads * TOKENS_A_CHUNK * 2 * itemsize
    states = values * attention.key_width * (4 + itemsize) // context_length
    return residuals + max(mlp, (attention.channels + 2 * values) * itemsize + within_chunks + states)

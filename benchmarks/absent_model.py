"""Builds a large model's capture from its config alone: compiled for H100s that are not here, and lowered for TPU.

python -m benchmarks.absent_model
"""

import collections
import json
import math
import tempfile
from pathlib import Path

import jax
import jax.extend
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from benchmarks.absent import TPU_KINDS, bytes_per_device, h100_mesh
from bsf_jax import lm
from bsf_jax.lm import decoder
from bsf_jax.lm.architectures import ARCHITECTURES
from bsf_jax.lm.in_jax import placement

QWEN_27B = {
    "model_type": "qwen3_5",
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "tie_word_embeddings": False,
    "text_config": {
        "model_type": "qwen3_5_text",
        "dtype": "bfloat16",
        "vocab_size": 248320,
        "eos_token_id": 248044,
        "max_position_embeddings": 262144,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "hidden_act": "silu",
        "rms_norm_eps": 1e-6,
        "initializer_range": 0.02,
        "use_cache": True,
        "num_hidden_layers": 64,
        "full_attention_interval": 4,
        "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 16,
        "mlp_only_layers": [],
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "attention_bias": False,
        "attention_dropout": 0.0,
        "attn_output_gate": True,
        "partial_rotary_factor": 0.25,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10_000_000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 48,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
        "output_gate_type": "swish",
        "mamba_ssm_dtype": "float32",
        "mtp_num_hidden_layers": 1,
        "mtp_use_dedicated_embeddings": False,
    },
}
LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
POSITIONS_A_DEVICE = 16384


def without_weights(config):
    """Opens a model in bfloat16 from the fields of its config.json."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        return lm.load(folder, dtype="bfloat16", backend="jax")


def stored_shapes(config, index):
    """Returns the shape of each tensor that a checkpoint of Llama or Qwen3.5 has for one layer."""
    d, mlp = config.hidden_size, config.intermediate_size
    is_qwen = config.model_type == "qwen3_5_text"
    shapes = {
        "input_layernorm.weight": (d,),
        "post_attention_layernorm.weight": (d,),
        "mlp.gate_proj.weight": (mlp, d),
        "mlp.up_proj.weight": (mlp, d),
        "mlp.down_proj.weight": (d, mlp),
    }
    if is_qwen and config.layer_types[index] == "linear_attention":
        heads = config.linear_num_value_heads
        values = heads * config.linear_value_head_dim
        channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + values
        shapes |= {
            "linear_attn.in_proj_qkv.weight": (channels, d),
            "linear_attn.in_proj_z.weight": (values, d),
            "linear_attn.in_proj_a.weight": (heads, d),
            "linear_attn.in_proj_b.weight": (heads, d),
            "linear_attn.conv1d.weight": (channels, 1, config.linear_conv_kernel_dim),
            "linear_attn.A_log": (heads,),
            "linear_attn.dt_bias": (heads,),
            "linear_attn.norm.weight": (config.linear_value_head_dim,),
            "linear_attn.out_proj.weight": (d, values),
        }
    else:
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        shapes |= {
            "self_attn.q_proj.weight": (2 * queries if is_qwen else queries, d),
            "self_attn.k_proj.weight": (keys, d),
            "self_attn.v_proj.weight": (keys, d),
            "self_attn.o_proj.weight": (d, queries),
        }
        if is_qwen:
            shapes |= dict.fromkeys(("self_attn.q_norm.weight", "self_attn.k_norm.weight"), (config.head_dim,))
    return {f"layers.{index}.{name}": shape for name, shape in shapes.items()}


def trace_capture(model, layer, mesh, context_length):
    """Returns the traced programs of one pass, each with the number of times that it runs. The embedding is first."""
    by_row = NamedSharding(mesh, PartitionSpec(mesh.axis_names[0]))
    rows = mesh.size * max(1, POSITIONS_A_DEVICE // context_length)
    ids = jax.ShapeDtypeStruct((rows, context_length), "int32", sharding=by_row)
    residual = jax.ShapeDtypeStruct((rows, context_length, model.width), "float32", sharding=by_row)

    def placed(shape, axis=0):
        dtype, sharding = placement(shape, model.dtype, mesh, axis)
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    def weights_of(index):
        stored = {
            name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in stored_shapes(model.config, index).items()
        }
        read = ARCHITECTURES[model.config.model_type].layer
        weights = jax.eval_shape(lambda tensors: read(tensors.__getitem__, model.config, index), stored)
        return jax.tree.map(lambda weight: placed(weight.shape), weights)

    embedding = decoder.Embedding(placed((model.vocabulary_size, model.width), axis=1))
    programs = [(decoder.embed.trace(embedding, ids, ids, model.spec, by_row), 1)]
    used = model.spec.attention[: layer + 1]
    for attention, count in collections.Counter(used).items():
        weights = weights_of(used.index(attention))
        stage = decoder.Stage(model.spec, attention, by_row)
        programs.append((decoder.advance.trace(stage, weights, decoder.State(residual), ids, None), count))
    return programs


def matmul_operations(jaxpr):
    """Counts the operations in one device's matmuls. XLA's own count takes a loop's body only once."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (summed_axes, _), _ = equation.params["dimension_numbers"]
            summed = math.prod(equation.invars[0].aval.shape[axis] for axis in summed_axes)
            total += 2 * summed * equation.outvars[0].aval.size
        # Several inner programs are branches, of which one runs.
        inner = map(matmul_operations, jax.extend.core.jaxprs_in_params(equation.params))
        total += equation.params.get("length", 1) * max(inner, default=0)
    return total


def measure_on_h100(model, layer, devices, context_length):
    """Returns what the compiled capture needs on each device, beside what the model's formulas say."""
    mesh = Mesh(h100_mesh(1, devices).devices.ravel(), ("devices",))
    programs = trace_capture(model, layer, mesh, context_length)
    positions = max(POSITIONS_A_DEVICE // context_length, 1) * context_length
    weight_bytes = 0
    beside_weights = []
    for traced, count in programs:
        weights = jax.tree.leaves(traced.args_info[0][0])
        compiled = traced.lower().compile()
        shardings = jax.tree.leaves(compiled.input_shardings[0][0])
        held = sum(
            math.prod(sharding.shard_shape(weight.shape)) * weight.dtype.itemsize
            for weight, sharding in zip(weights, shardings, strict=True)
        )
        weight_bytes += count * held
        beside_weights.append(bytes_per_device(compiled) - held)
    shapes = [shape for index in range(layer + 1) for shape in stored_shapes(model.config, index).values()]
    planned_weights, planned_operations = model.cost(layer, devices, context_length)
    # With several devices, the layer that is gathered is a weight to `cost`, and working memory to the compiler.
    return {
        "weight_bytes": weight_bytes,
        "planned_weight_bytes": planned_weights,
        "working_bytes": max(beside_weights),
        "planned_working_bytes": model.working_bytes(positions, context_length),
        "operations": sum(count * matmul_operations(traced.jaxpr) for traced, count in programs) // positions,
        "planned_operations": planned_operations,
        "twice_the_parameters": 2 * sum(map(math.prod, shapes)),
    }


def lower_for_tpu(model, layer, devices, context_length, kind="v5p"):
    """Returns the capture's programs, lowered for one host of TPUs."""
    device = AbstractDevice(TPU_KINDS[kind], 1, "tpu")
    mesh = AbstractMesh((devices,), ("devices",), (AxisType.Auto,), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        programs = trace_capture(model, layer, mesh, context_length)
        return [traced.lower(lowering_platforms=("tpu",)) for traced, _ in programs]


def main():
    for name, config, layer in (("Qwen3.5-27B", QWEN_27B, 31), ("Llama-3-8B", LLAMA_8B, 15)):
        for context_length in (128, 1024, 8192):
            figures = measure_on_h100(without_weights(config), layer, 8, context_length)
            in_billions = {key: round(value / 1e9, 2) for key, value in figures.items()}
            print(f"{name}, layer {layer}, context {context_length}, in billions: {in_billions}", flush=True)


if __name__ == "__main__":
    main()

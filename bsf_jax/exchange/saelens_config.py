"""Reads SAELens's `cfg.json`, of any version, and corrects it as SAELens does for some published dictionaries."""

import dataclasses
import re
from pathlib import Path
from typing import Any

from bsf_jax.errors import BsfError
from bsf_jax.exchange.hooks import site_of_hook
from bsf_jax.exchange.model_names import WITH_RMS_NORM, is_in_family
from bsf_jax.exchange.weights import check_options
from bsf_jax.formats import files
from bsf_jax.formats.site import Site, delimiters_in

# Each architecture of SAELens, and our kind of dictionary that encodes in the same way.
KIND_OF = {
    "standard": "jumprelu_sae",  # with thresholds of 0
    "gated": "jumprelu_sae",
    "jumprelu": "jumprelu_sae",
    "batchtopk": "jumprelu_sae",
    "matryoshka_batchtopk": "jumprelu_sae",
    "topk": "sae",
    "abstopk": "vanilla",
    "topk_bsf": "vanilla",
    "jumprelu_bsf": "group_lasso",
    "batchtopk_bsf": "batch_topk",
}
# Options that this file reads, or that only repeat the tensors' shapes.
_READ = """
    activation_fn activation_fn_kwargs activation_fn_str apply_b_dec_to_input architecture block_size context_size d_in
    d_sae finetuning_scaling_factor hook_name hook_point k metadata model_from_pretrained_kwargs model_name
    normalize_activations rescale_acts_by_decoder_norm reshape_activations
"""
# Options that say how or where it was trained, and change no code. Before version 6, the file held the whole run's.
_OF_TRAINING = """
    act_store_device adam_beta1 adam_beta2 autocast autocast_lm aux_loss_coefficient b_dec_init_method
    cached_activations_path checkpoint_path compile_llm compile_sae dataset_path dataset_trust_remote_code
    dead_feature_estimation_method dead_feature_threshold dead_feature_window decoder_heuristic_init
    decoder_heuristic_init_norm decoder_init_norm decoder_orthogonal_init device dtype eval_batch_size_prompts
    eval_every_n_wandb_logs exclude_special_tokens expansion_factor feature_reinit_scale feature_sampling_method
    feature_sampling_window finetuning_method finetuning_tokens from_pretrained_path hook_eval hook_layer
    hook_point_eval hook_point_layer hook_point_template init_encoder_as_decoder_transpose is_dataset_tokenized
    jumprelu_bandwidth jumprelu_bandwidth_scale_by_std jumprelu_init_l0 jumprelu_init_threshold jumprelu_kernel
    jumprelu_sparsity_loss_mode jumprelu_ste_to_input jumprelu_tanh_scale l0_coefficient l0_warm_up_steps l1_coefficient
    l1_warm_up_steps llm_compilation_mode log_activations_store_to_wandb log_optimizer_state_to_wandb log_to_wandb
    lp_norm lr lr_decay_steps lr_end lr_scheduler_name lr_warm_up_steps model_class_name model_kwargs
    mse_loss_normalization n_batches_in_buffer n_checkpoints n_eval_batches n_eval_seqs n_restart_cycles neuronpedia_id
    noise_scale normalize_sae_decoder pre_act_loss_coefficient prepend_bos resample_batches resume run_name
    sae_compilation_mode sae_lens_training_version sae_lens_version scale_sparsity_penalty_by_decoder_norm seed
    seqpos_slice store_batch_size store_batch_size_prompts streaming target_l0 tokens_per_buffer total_training_tokens
    train_batch_size train_batch_size_tokens training_tokens use_cached_activations use_ghost_grads
    matryoshka_widths topk_threshold_lr use_matryoshka_aux_loss use_sparse_activations verbose wandb_entity
    wandb_id wandb_log_frequency wandb_project
"""
# Options for loading the model. Only the first two change its activations.
_OF_THE_MODEL = """
    center_writing_weights revision attn_implementation cache_dir center_unembed device device_map dtype fold_ln
    fold_value_biases low_cpu_mem_usage n_ctx n_devices refactor_factored_attn_matrices torch_dtype trust_remote_code
"""

# SAELens's `pretrained_saes.yaml` corrects the configs of some releases as it loads them. These are the corrections
# that change the codes of an SAE that we can read, by the names of their repositories or folders.
_CENTRED_RELEASES = re.compile(
    r"GPT2-Small-(SAEs-Reformatted|Feature-Splitting-Experiment-Layer-8|mlp-out-saes)", re.IGNORECASE
)
_RESCALED_RELEASES = re.compile(r"Mistral-7B-Residual-Stream-SAEs|/mistral_7b_layer_\d+$", re.IGNORECASE)
_INPUT_SCALES = {"gemma_2b_blocks.12.hook_resid_post_16384": 0.21381938399317255}
# These options mark a copy of the rescaled release, whatever its folder is called.
_RESCALED_CONFIG = {
    "model_name": "mistral-7b",
    "dataset_path": "monology/pile-uncopyrighted",
    "context_size": 256,
    "prepend_bos": False,
    "sae_lens_training_version": None,
}


def read(path: Path) -> dict[str, Any]:
    """Reads a `cfg.json`. Refuses one with an option that is unknown, or that our dictionaries cannot express."""
    written = files.read_json(path)
    if isinstance(written, dict) and written.get("architecture", "standard") not in KIND_OF:
        raise BsfError(f"{path} has the architecture {written['architecture']!r}. We read {', '.join(KIND_OF)}.")
    check_options(path, written, (_READ + _OF_TRAINING).split(), {"reshape_activations": "none"})
    check_options(path, _loading(written | (written.get("metadata") or {})), _OF_THE_MODEL.split())
    return written


def architecture(path: Path, written: dict[str, Any]) -> tuple[str, int | None]:
    """Returns the architecture's name in SAELens 6, and its k if it keeps k blocks of each token.

    Earlier versions made a TopK SAE by setting its activation function.
    """
    name = written.get("architecture", "standard")
    activation = written.get("activation_fn_str") or written.get("activation_fn") or "relu"
    if activation not in ("relu", "topk"):
        raise BsfError(f"{path} has the activation function {activation!r}, which is not supported.")
    arguments = written.get("activation_fn_kwargs") or {}
    check_options(path, arguments, ("k", "signed"))
    if activation == "topk" and name in ("standard", "topk"):
        name = "abstopk" if arguments.get("signed") else "topk"
    elif activation == "topk" and name != "abstopk":
        raise BsfError(f"{path} has the architecture {name!r} with a TopK activation, which is not supported.")
    if name not in ("topk", "abstopk", "topk_bsf"):
        return name, None
    return name, arguments.get("k", written.get("k"))


def input_scale(folder: str, options: dict[str, Any]) -> float:
    """Returns the factor by which SAELens multiplies activations on the way in, and divides them on the way out."""
    normalization = options.get("normalize_activations") or "none"
    if _RESCALED_RELEASES.search(folder) or _RESCALED_CONFIG.items() <= options.items():
        normalization = "constant_norm_rescale"
    if normalization == "none":
        return 1.0
    if normalization not in (True, "expected_average_only_in"):
        raise BsfError(f"{folder} normalises its activations by {normalization!r}, which is not supported.")
    if (scale := _INPUT_SCALES.get(folder.rpartition("/")[2])) is None:
        raise BsfError(
            f"{folder} has normalize_activations={normalization!r}, and does not hold the factor. "
            "Fold it into the weights in SAELens first."
        )
    return scale


def is_centred(folder: str, options: dict[str, Any]) -> bool:
    """Returns whether TransformerLens had centred the activations that the dictionary was trained on."""
    if _CENTRED_RELEASES.search(folder):
        return True
    # Up to version 2, which wrote `hook_point`, the trainer kept TransformerLens's default, and that is to centre.
    is_from_early_trainer = {"hook_point", "l1_coefficient", "model_name"} <= options.keys()
    is_asked = _loading(options).get("center_writing_weights", is_from_early_trainer)
    return bool(is_asked) and not is_in_family(WITH_RMS_NORM, options.get("model_name") or "")


def site(options: dict[str, Any]) -> Site | None:
    """Returns the site that the config's hook names, or None if it has no hook."""
    if not (hook := options.get("hook_name") or options.get("hook_point")):
        return None
    revision = options.get("model_revision") or _loading(options).get("revision")
    found = site_of_hook(hook, options.get("model_name"), revision, options.get("context_size"))
    is_our_export = "model_revision" in options
    return dataclasses.replace(found, delimiters=delimiters_in(options)) if found and is_our_export else found


def _loading(options: dict[str, Any]) -> Any:
    """Returns the options with which the model was loaded."""
    return options.get("model_from_pretrained_kwargs") or {}

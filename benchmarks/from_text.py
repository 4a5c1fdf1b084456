"""The wall time from text to a dictionary, the language model included: `bsf train` against SAELens's own runner."""

import functools
import itertools
import os
import tempfile
import time
import unittest.mock
from typing import NamedTuple

import numpy as np

from benchmarks.common import GROWTH, in_turns, median_seconds, run_bsf
from benchmarks.product import CONTEXT_LENGTH, LAYER, MODEL
from benchmarks.quality import SIZES, TOKENS
from bsf_jax import left_out
from bsf_jax.analysis import load_dictionary
from bsf_jax.config import FIELDS
from bsf_jax.data.held_out import read_held_out
from bsf_jax.data.sources import whole
from bsf_jax.formats.normalization import fit_normalization
from bsf_jax.readers.text import find_text_files, read_file

BUDGETS = (0.7, 0.85, 1.0, 1.4)  # our train.tokens, as shares of SAELens's
_TOY_TOKENS = 8192
_TEST_TOKENS = 32768
_BATCH_SIZE = 2048
_RATE = 1e-2
_STATISTICS_BATCHES = 4  # for the mean, and as many again for the scale
_BUFFER_SEQUENCES = 256  # its windows are shuffled already, and what is left in the buffer at the end is wasted
_CHARACTERS_PER_TOKEN = 5  # English has fewer, so that no window is needed twice
# The fused GELU is the same function as GPT-2's own.
_MODEL_OPTIONS = {"activation_function": "gelu_pytorch_tanh"}
_HOOKS = {"AutoModelForCausalLM": "transformer.h.{}", "TransformerBridge": "blocks.{}.hook_resid_post"}


class _Job(NamedTuple):
    model: str  # a folder, so that neither side asks the Hub for anything
    layer: int
    text: list[str]
    tokens: int


def run(arguments):
    """SAELens on a million tokens, and then ours at rising budgets until one reaches its FVU."""
    from bsf_jax import lm

    layer, tokens = (0, _TOY_TOKENS) if arguments.toy else (LAYER, TOKENS)
    model = lm.load(MODEL)
    job = _Job(str(model.repository.with_weights()), layer, arguments.text, tokens)
    x = _test_activations(model, layer, arguments.test_text, min(tokens // 4, _TEST_TOKENS))

    settings = _fastest_settings(job)
    reconstruct, their_seconds = _saelens(job, settings)
    their_fvu = _fvu(x, reconstruct(x))
    name = "saelens, {model_class_name}, {store_batch_size_prompts} windows a pass, autocast {autocast_lm}"
    yield {"run": name.format(**settings), "tokens": tokens, "reuse": 1, "fvu": their_fvu, "seconds": their_seconds}

    dtype = "bfloat16" if settings["autocast_lm"] else "float32"  # the model runs in the same type on both sides
    for share in arguments.budgets or BUDGETS:
        budget = round(share * tokens)
        dictionary, seconds = _ours(job._replace(tokens=budget), dtype)
        fvu = _fvu(x, dictionary.decode(dictionary.encode(x)))
        reuse = dictionary.config["data"]["reuse"]
        row = {"run": f"bsf train, {dtype}", "tokens": budget, "reuse": reuse, "fvu": fvu, "seconds": seconds}
        if fvu <= their_fvu:
            yield row | {"times sooner": their_seconds / seconds}
            return
        yield row


def _test_activations(model, layer, text, tokens):
    """Raw activations of windows from all over the test text, without those that training would mask."""
    from bsf_jax.config import MAX_TOKENS
    from bsf_jax.data.stream import TextStream

    split = whole(TextStream(model, layer, text, MAX_TOKENS, CONTEXT_LENGTH))
    x = read_held_out(split, tokens).astype(np.float32)
    return x[fit_normalization(x, FIELDS["data.max_norm_ratio"].default).keeps(x)]


def _fvu(x, reconstruction):
    return float(np.square(x - reconstruction).sum(dtype=np.float64) / np.square(x - x.mean(0)).sum(dtype=np.float64))


def _ours(job, dtype):
    """The whole command, from Python's start, with no tokenized text and no compiled XLA programs in its caches."""
    data = {
        "data.text": ",".join(job.text),
        "data.model": job.model,
        "data.layer": job.layer,
        "data.dtype": dtype,
        "train.tokens": job.tokens,
    }
    sizes = {"model.num_blocks": SIZES["G"], "model.block_size": SIZES["b"], "model.k": SIZES["k"]}
    flags = [f"--config.{key}={value}" for key, value in (data | sizes | GROWTH).items()]
    with tempfile.TemporaryDirectory() as folder:
        caches = {"BSF_TOKEN_CACHE": f"{folder}/tokens", "JAX_COMPILATION_CACHE_DIR": f"{folder}/compiled"}
        with unittest.mock.patch.dict(os.environ, caches):
            start = time.perf_counter()
            run_bsf("train", "--config=base", f"--workdir={folder}/run", *flags)
            seconds = time.perf_counter() - start
        return load_dictionary(f"{folder}/run"), seconds


def _fastest_settings(job):
    """Times SAELens's pass to the layer with each model class, type and size of pass. Its run is not charged for it."""
    import torch
    from sae_lens.load_model import load_model

    from benchmarks.step import usable_dtypes
    from benchmarks.torch_steps import DEVICE

    def seconds_per_window(model, hook, windows, dtype):
        token_ids = torch.randint(50000, (windows, CONTEXT_LENGTH), device=DEVICE)
        options = {"names_filter": [hook], "stop_at_layer": job.layer + 1, "prepend_bos": False}

        def forward(token_ids):
            with torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16, enabled=dtype == "bfloat16"):
                model.run_with_cache(token_ids, **options)[1][hook].cpu()

        return median_seconds(forward, [token_ids], budget=0, at_least=1) / windows

    timers = {}
    hooks = {class_name: hook.format(job.layer) for class_name, hook in _HOOKS.items()}
    for class_name, hook in hooks.items():
        model = load_model(class_name, job.model, DEVICE, _options_for(class_name), [hook])
        for windows, dtype in itertools.product((4, 8, 16), usable_dtypes("torch")):
            timers[class_name, windows, dtype] = functools.partial(seconds_per_window, model, hook, windows, dtype)
    seconds = in_turns(timers, rounds=1)
    print(f"  SAELens's model, in tokens/s: { {key: round(CONTEXT_LENGTH / each) for key, each in seconds.items()} }")
    class_name, windows, dtype = min(seconds, key=seconds.get)
    return {
        "model_class_name": class_name,
        "hook_name": hooks[class_name],
        "model_from_pretrained_kwargs": _options_for(class_name),
        "store_batch_size_prompts": windows,
        "autocast_lm": dtype == "bfloat16",
        "autocast": usable_dtypes("torch")[-1] == "bfloat16",
    }


def _options_for(class_name):
    return dict(_MODEL_OPTIONS) if class_name == "AutoModelForCausalLM" else {}


def _saelens(job, settings):
    """Returns a function that reconstructs raw activations, and the time from the text's files, without imports.

    It streams: with one pass over the text, a cache of activations would only add writing and reading.
    """
    import torch
    from sae_lens import LanguageModelSAETrainingRunner

    from benchmarks.torch_steps import on_device

    start = time.perf_counter()
    dataset = _pretokenized(job)
    runner = LanguageModelSAETrainingRunner(_runner_config(job, settings), override_dataset=dataset)
    # The runner scales its input, and does not centre it. A bias that starts at the mean does that.
    sample = torch.cat([runner.activations_store.next_batch() for _ in range(_STATISTICS_BATCHES)])
    runner.sae.b_dec.data = sample.mean(0) * sample.shape[1] ** 0.5 / sample.norm(dim=1).mean()
    sae = runner.run()
    seconds = time.perf_counter() - start

    @torch.no_grad()
    def reconstruct(x):
        return torch.cat([sae.decode(sae.encode(rows)) for rows in on_device(x).split(_BATCH_SIZE)]).cpu().numpy()

    return reconstruct, seconds


def _pretokenized(job):
    """Shuffled windows of a random sample of the documents, by SAELens's own tokenizing. We draw such a sample too."""
    import datasets
    import transformers
    from sae_lens import PretokenizeRunnerConfig
    from sae_lens.pretokenize_runner import pretokenize_dataset

    with left_out.Counts() as counts:
        texts = [each.text for path in find_text_files(job.text) for each in read_file(path, "text", None, counts)]
    np.random.default_rng(0).shuffle(texts)
    needed = job.tokens + 2 * _STATISTICS_BATCHES * _BATCH_SIZE + _BUFFER_SEQUENCES * CONTEXT_LENGTH
    count = np.searchsorted(np.cumsum([len(each) for each in texts]), _CHARACTERS_PER_TOKEN * needed) + 1
    config = PretokenizeRunnerConfig(context_size=CONTEXT_LENGTH, num_proc=1, seed=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(job.model, model_max_length=2**62)
    return pretokenize_dataset(datasets.Dataset.from_dict({"text": texts[:count]}), tokenizer, config)


def _runner_config(job, settings):
    """The schedule is that of `torch_steps.saelens_trainer`."""
    from sae_lens import LanguageModelSAERunnerConfig, LoggingConfig
    from sae_lens.saes.topk_bsf import TopKTrainingBSFConfig

    from benchmarks.torch_steps import DEVICE

    steps = job.tokens // _BATCH_SIZE
    sizes = {"d_in": 768, "d_sae": SIZES["G"] * SIZES["b"], "block_size": SIZES["b"], "k": SIZES["k"]}
    return LanguageModelSAERunnerConfig(
        sae=TopKTrainingBSFConfig(**sizes, normalize_activations="expected_average_only_in", device=DEVICE),
        model_name=job.model,
        context_size=CONTEXT_LENGTH,
        exclude_special_tokens=True,
        n_sequences_in_buffer=_BUFFER_SEQUENCES,
        n_batches_for_norm_estimate=_STATISTICS_BATCHES,
        training_tokens=steps * _BATCH_SIZE,
        train_batch_size_tokens=_BATCH_SIZE,
        lr=_RATE,
        lr_end=0.0,
        lr_scheduler_name="cosineannealing",
        lr_warm_up_steps=steps // 20,
        dead_feature_window=steps // 20,
        device=DEVICE,
        logger=LoggingConfig(log_to_wandb=False),
        checkpoint_path=None,
        output_path=None,
        verbose=False,
        **settings,
    )

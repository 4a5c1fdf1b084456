"""The interfaces that users call: `bsf train`, harvest, sweeps and `Dictionary.encode`."""

import functools
import itertools
import json
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import step
from benchmarks.common import HEADLINE, Prepared, Shape, in_turns, median_seconds, run_bsf, sample_batches
from benchmarks.memory import peak_bytes
from bsf_jax.analysis import Dictionary, load_dictionary

SMALL = Shape(1024, 768, 1024, 4, 16)
ENCODE_SHAPES = [
    HEADLINE,
    HEADLINE._replace(B=64),
    Shape(8192, 768, 1000, 3, 11),
    Shape(2048, 768, 16384, 1, 64),
    Shape(3000, 1280, 2500, 8, 12),
    Shape(1024, 2048, 16384, 4, 32),
]
MODEL, LAYER, HARVEST_TOKENS, CONTEXT_LENGTH = "openai-community/gpt2", 6, 16384, 128


def bsf_train(data, shape, steps, **overrides):
    """Runs the command. Returns its lines of training metrics, with times from its start, and its peak memory."""
    settings = shape.settings() | {"data.path": data, "train.tokens": steps * shape.B} | overrides
    with tempfile.TemporaryDirectory() as workdir:
        flags = [f"--config.{key}={value}" for key, value in settings.items()]
        start = time.time()
        peak = run_bsf("train", "--config=base", "--workdir", workdir, *flags)[1]
        lines = map(json.loads, (Path(workdir) / "metrics.jsonl").read_text().splitlines())
        return [line | {"time": line["time"] - start} for line in lines if "fvu" in line], peak


def loop(arguments):
    """`bsf train` with metrics, and a checkpoint every 100 steps or oftener, against the bare step."""
    for shape, steps, every in ((SMALL, 400, 100), (HEADLINE, 60, 25)):
        bare = shape.B / step.measure(shape, arguments.data, ["ours"])["ours"]
        settings = {"checkpoint.every_steps": every, "log.every_steps": 10}
        lines, _ = bsf_train(arguments.data, shape, steps, **settings)
        speed = (lines[-1]["tokens"] - lines[0]["tokens"]) / (lines[-1]["time"] - lines[0]["time"])
        yield {"shape": str(shape), "bare tokens/s": bare, "bsf train tokens/s": speed, "share": speed / bare}


def startup(arguments):
    """Seconds from the command until the first step's metrics are written, which is once the third has been sent."""
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
        runs = [bsf_train(arguments.data, HEADLINE, 4, **{"log.every_steps": 1, "eval.tokens": 4096}) for _ in range(2)]
        del os.environ["JAX_COMPILATION_CACHE_DIR"]
    yield {"shape": str(HEADLINE), "cold (s)": runs[0][0][0]["time"], "cached (s)": runs[1][0][0]["time"]}


def memory(arguments):
    """Peak resident memory. SAELens only takes steps on one batch, with no data pipeline."""
    context, batch = multiprocessing.get_context("spawn"), sample_batches(arguments.data, HEADLINE, 1)[0]
    with context.Pool(1) as pool:
        theirs = pool.apply(_saelens_peak, (batch,))
    yield {"run": "saelens, 3 steps", "peak (GB)": theirs / 1e9}
    peak = bsf_train(arguments.data, HEADLINE, 80)[1]
    yield {"run": "bsf train, 80 steps", "peak (GB)": peak / 1e9, "share of saelens": peak / theirs}
    few_blocks = HEADLINE._replace(G=32, k=2)  # so that ten times the tokens is soon done
    for steps in (128, 1280, 3200):
        peak = bsf_train(arguments.data, few_blocks, steps)[1]
        yield {"run": f"bsf train, G=32, k=2, {steps * HEADLINE.B:,} tokens", "peak (GB)": peak / 1e9}


def _saelens_peak(batch):
    from benchmarks import torch_steps

    run = torch_steps.saelens(HEADLINE, step.usable_dtypes("torch")[-1])
    for _ in range(3):
        run(torch_steps.on_device(batch))
    return peak_bytes()


def harvest(arguments):
    """A whole harvest, compiled already, against transformers' forward pass alone at its best batch size."""
    from bsf_jax import lm
    from bsf_jax.data.harvest import harvest
    from bsf_jax.data.stream import TextStream

    model = lm.load(MODEL)
    stream = TextStream(model, LAYER, arguments.text, HARVEST_TOKENS, CONTEXT_LENGTH)

    def harvest_once(_):
        with tempfile.TemporaryDirectory() as out:
            harvest(stream, out)

    # It gets the same windows, padded to the full context, as SAELens and sparsify run them.
    residual = functools.partial(lm.load(MODEL, backend="torch").residual, layer=LAYER)
    windows = len(stream.layout.window_edges) - 1

    def forward_passes(n):
        token_ids = np.random.default_rng(0).integers(0, 50000, (n, CONTEXT_LENGTH))
        return median_seconds(residual, [token_ids], 1, 1) * windows / n

    timers = {n: functools.partial(forward_passes, n) for n in (4, 8, 32)}
    seconds = in_turns(timers | {"ours": functools.partial(median_seconds, harvest_once, budget=0, at_least=1)}, 2)
    ours, theirs = HARVEST_TOKENS / seconds.pop("ours"), HARVEST_TOKENS / min(seconds.values())
    yield {"ours (tokens/s)": ours, "transformers (tokens/s)": theirs, "ours / transformers": ours / theirs}


def models(arguments):
    """Each back end's pass to the middle layer, and its generation, on the same tokens."""
    from bsf_jax import lm

    tokens = np.random.default_rng(0).integers(3, 40000, (8, 128))
    for name in (MODEL, "EleutherAI/pythia-70m-deduped", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        timers = {}
        for model in (lm.load(name, backend=backend) for backend in ("jax", "torch")):
            passes = {
                "residual": lambda _, model=model: np.asarray(model.residual(tokens, model.num_layers // 2)),
                "generate": lambda _, model=model: model.generate(tokens[:1, :16], 16),
            }
            for doing, run in passes.items():
                timers[f"{doing}, {model.backend} (s)"] = functools.partial(median_seconds, run, budget=0, at_least=1)
        yield {"model": name} | in_turns(timers, 2)


def sweep(arguments):
    """Four streamed runs trained together, against the same four as separate commands."""
    data = {"data.text": ",".join(arguments.text), "train.tokens": 65536, "eval.tokens": 4096, "model.num_blocks": 512}
    data["data.reuse"] = 1  # alone, each run would have a default of its own
    data |= {"data.model": MODEL, "data.layer": LAYER}
    flags = ["--config=base", *(f"--config.{key}={value}" for key, value in data.items())]
    sparsities = (4, 8, 16, 32)

    def seconds(*command):
        start = time.perf_counter()
        run_bsf(*command, *flags)
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder:
        together = seconds(
            "sweep", f"--workdir={folder}/sweep", "--over=model.k=4,8,16,32", "--over=model.block_size=4"
        )
        apart = sum(seconds("train", f"--workdir={folder}/{k}", f"--config.model.k={k}") for k in sparsities)
        pairs = [(f"{folder}/sweep/block_size=4-k={k}", f"{folder}/{k}") for k in sparsities]
        same = all(np.array_equal(*(load_dictionary(run).frames for run in pair)) for pair in pairs)
    yield {"together (s)": together, "apart (s)": apart, "apart / together": apart / together, "identical": str(same)}


def encode(arguments):
    """`Dictionary.encode` in NumPy, against its matmul, and against SAELens's `encode` at its best batch size.

    An anchored dictionary's matmul is that of its first rows alone. SAELens has no such kind.
    """
    import torch

    normalization, rng = Prepared(arguments.data).normalization, np.random.default_rng(0)
    for shape, kind in itertools.product(arguments.shapes or ENCODE_SHAPES, ("grassmannian", "anchored")):
        if kind == "anchored" and shape.b == 1:
            continue
        frames = np.linalg.qr(rng.standard_normal((shape.G, shape.d, shape.b), np.float32))[0].mT.copy()
        gain = rng.uniform(0.8, 1.2, shape.G).astype(np.float32)
        at_width = normalization._replace(mean=np.resize(normalization.mean, shape.d))
        ours = Dictionary(frames, gain, at_width, shape.k, None, {}, {}, kind=kind)
        x = sample_batches(arguments.data, shape, 1)[0]
        rows = frames[:, 0].copy() if kind == "anchored" else frames.reshape(-1, shape.d)
        runs = {"ours": (ours.encode, [at_width.undo(x)]), "matmul": (functools.partial(np.matmul, rows), [x.T])}
        if kind == "grassmannian":
            runs |= _saelens_encoders(shape, x)
        with torch.inference_mode():
            seconds = in_turns({name: functools.partial(median_seconds, *run, 0.3, 1) for name, run in runs.items()})
        ours, matmul = seconds.pop("ours"), seconds.pop("matmul")
        row = {"shape": str(shape), "kind": kind, "ours (ms)": 1e3 * ours, "matmul (ms)": 1e3 * matmul}
        row["ours / matmul"] = ours / matmul
        if seconds:
            row |= {"saelens (ms)": 1e3 * min(seconds.values()), "saelens / ours": min(seconds.values()) / ours}
        yield row


def _saelens_encoders(shape, x):
    """For each batch size: a function that encodes all of x, and its input."""
    import torch
    from sae_lens.saes.topk_bsf import TopKBSF, TopKBSFConfig

    sizes = {"d_in": shape.d, "d_sae": shape.G * shape.b, "block_size": shape.b, "k": shape.k}
    sae = TopKBSF(TopKBSFConfig(**sizes, rescale_acts_by_decoder_norm=False))

    def run(pieces):
        return [sae.encode(rows).shape for rows in pieces]

    return {size: (run, [torch.from_numpy(x).split(size)]) for size in {min(512, shape.B), shape.B}}

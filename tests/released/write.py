"""Wrote `files/` and `values.json`, with the first release (commit f9acafa) on the path:

    PYTHONPATH=CHECKOUT_OF_F9ACAFA python write.py NEW_FOLDER

It is kept to say how the files were made. It runs with that commit only. Never write these files again: they stand for
what users have on their disks.
"""

import contextlib
import io
import json
import os
import shutil
import signal
import socket
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from bsf_jax.training.fit import Fit
from orbax.checkpoint import v1 as ocp

from bsf_jax.analysis import load_codes, load_dictionary, load_probe
from bsf_jax.cli import main, sweep
from bsf_jax.data.harvest import harvest_layers
from bsf_jax.formats.store import Store

ROOT = "/released"  # stands for the folder, where a file holds an absolute path
WIDTH = 16
WORDS = "the a we met left saw in on near old new red river tower garden letter March April June July Monday".split()  # noqa: SIM905
WORDS += ["café", "źródło", "październik", "東京", "三月", "мост"]
SIZES = {"model.num_blocks": 8, "model.block_size": 2, "model.k": 2, "train.batch_size": 64, "train.tokens": 64 * 40}
COMMON = SIZES | {"eval.tokens": 128, "log.every_steps": 10, "checkpoint.every_steps": 20, "checkpoint.keep": 1}
ON_STORE = COMMON | {"data.path": "store"}
ON_ARRAYS = COMMON | {"data.path": "arrays"}
STREAMED = COMMON | {"data.text": "text.jsonl", "data.model": "model", "data.layer": 1, "data.context_length": 16}
RUNS = {
    "grassmannian": STREAMED,
    "vanilla": ON_STORE | {"model.kind": "vanilla"},
    "group_lasso": ON_STORE | {"model.kind": "group_lasso"},
    "sae": ON_ARRAYS | {"model.kind": "sae", "model.block_size": 1},
    "adaptive": ON_ARRAYS | {"model.adaptive": True, "model.block_size": 3},
}
HARVEST = ["harvest", "--model=model", "--layer=1", "--text=text.jsonl", "--tokens=1e6", "--context-length=16"]
SWEEP = {key: value for key, value in ON_STORE.items() if key != "model.k"}
SCORED = "we met in 東京 near the old tower"


def bsf(*arguments, exit_code=0):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main.main([*arguments, "--json"]) == exit_code, arguments
    return json.loads(output.getvalue() or "{}")


def flags(settings):
    return [f"--config.{key}={value}" for key, value in settings.items()]


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")


def write_inputs():
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(WORDS, rng.integers(3, 20))) + "." for _ in range(40)]
    write_lines("text.jsonl", [{"text": text, "domain": f"d{i % 3}"} for i, text in enumerate(texts)])
    answers = []
    for i in range(40):
        start = " ".join(rng.choice(WORDS[:16], 3)) + " "
        claim, label = ("March", "supported") if i % 2 else ("July", "not supported")
        spans = [{"start": len(start), "end": len(start + claim), "label": label}]
        answers.append({"answer": f"{start}{claim} near the river", "topic": f"t{i // 2}", "spans": spans})
    write_lines("labels.jsonl", answers)

    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator(texts, vocab_size=330, show_progress=False)
    torch.manual_seed(0)
    sizes = {"n_embd": WIDTH, "n_head": 2, "n_layer": 2, "n_positions": 32, "n_inner": 16}
    config = transformers.GPT2Config(**sizes, vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained("model")
    tokenizer.save_pretrained("model")

    Path("arrays").mkdir()
    planes = rng.standard_normal((4, 2, WIDTH))
    for name in ("0.npy", "1.npy"):
        x = np.einsum("nb,nbd->nd", rng.standard_normal((320, 2)), planes[rng.integers(0, 4, 320)])
        np.save(Path("arrays", name), (x + 0.1 * rng.standard_normal(x.shape) + 1).astype(np.float16))

    Path("gemma/layer_1").mkdir(parents=True)
    shapes = {"W_enc": (WIDTH, 8), "b_enc": (8,), "W_dec": (8, WIDTH), "b_dec": (WIDTH,), "threshold": (8,)}
    np.savez("gemma/layer_1/params.npz", **{name: 0.3 * rng.standard_normal(shape) for name, shape in shapes.items()})


def at_step(step, action):
    """Calls `action` with the run in training, just after that step."""
    advance = Fit.advance

    def advance_and_act(fit, *arguments):
        advance(fit, *arguments)
        if fit.step == step:
            action(fit)

    return mock.patch.object(Fit, "advance", advance_and_act)


def stop(fit):
    signal.raise_signal(signal.SIGTERM)


def copy_as_if_killed(fit):
    fit._checkpoints.wait()
    shutil.copytree("scratch/vanilla", "runs/vanilla")


def write_runs():
    for name, settings in RUNS.items():
        if name == "vanilla":
            with at_step(23, copy_as_if_killed):
                bsf("train", "--workdir=scratch/vanilla", *flags(settings))
        else:
            with at_step(20, stop):  # it stops after step 21
                bsf("train", f"--workdir=runs/{name}", *flags(settings), exit_code=main.Stopped.exit_code)
        bsf("export", f"runs/{name}", f"--out=dictionaries/{name}")

    def run_tasks(commands, **_):
        bsf(*commands[0])
        with at_step(20, stop):
            bsf(*commands[1], exit_code=main.Stopped.exit_code)
        return 0

    with mock.patch.object(sweep, "run_locally", run_tasks):
        bsf("sweep", "--workdir=sweep", "--over=model.k=2,3", *flags(SWEEP))


def summary(array):
    """Its shape, and a weighted sum that changes if entries change or move."""
    weights = np.cos(np.arange(array.size))
    return {"shape": list(array.shape), "sum": float(weights @ np.asarray(array, np.float64).ravel())}


def read_values():
    store = Store("store")
    windows = np.arange(len(store.layout.window_edges) - 1)
    arrays = ("activations", "token_ids", "document_ids", "positions")
    values = {"store": {name: summary(store.read(windows, name)) for name in arrays}, "x": {}, "dictionaries": {}}
    x = store.read(windows).astype(np.float32)[:4]
    values["x"] = x.tolist()
    for folder in [*sorted(Path("dictionaries").iterdir()), Path("sweep/k=2")]:
        dictionary = load_dictionary(folder)
        codes = dictionary.encode(x)
        values["dictionaries"][str(folder)] = {
            "kind": dictionary.kind,
            "k": dictionary.k,
            "digest": dictionary.digest,
            "max_norm": str(dictionary.normalization.max_norm),
            "site": dictionary.site and vars(dictionary.site),
            "blocks": codes.blocks.tolist(),
            "coordinates": codes.coordinates.tolist(),
            "reconstruction": dictionary.decode(codes).tolist(),
        }
    values["codes"] = {}
    for name in ("codes/store", "codes/text"):
        codes = vars(load_codes(name).codes)
        values["codes"][name] = {key: summary(array) for key, array in codes.items() if key != "edges"}
    values["steps"] = {}
    for name in RUNS:
        (folder,) = Path("runs", name, "checkpoints").iterdir()
        values["steps"][name] = int(ocp.load_checkpointables(folder.resolve())["state"]["step"])
    probe = load_probe("probe")
    values["probe"] = {"chances": probe.score(x).tolist(), "auroc": probe.comparison["auroc"]}
    values["scored"] = {"text": SCORED, "result": bsf("probe", "probe", f"--score={SCORED}")}
    values["eval"] = bsf("eval", "sweep/k=2")
    values["status"] = {run["run"]: run["step"] for run in bsf("status", "sweep")["runs"]}
    values["runs"] = RUNS
    values["sweep"] = SWEEP
    values["harvest"] = HARVEST
    return values


def neutralise():
    """Takes this machine's path out of the files."""
    here = str(Path.cwd())
    for path in [*Path().rglob("*.json"), *Path().rglob("commit_success.txt")]:
        path.write_text(path.read_text("utf-8").replace(here, ROOT), "utf-8")
    assert not [path for path in Path().rglob("*") if path.is_file() and here.encode() in path.read_bytes()]


if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    (out / "files").mkdir(parents=True)
    os.chdir(out / "files")
    socket.gethostname = lambda: "a-host"
    main._prepare_process = lambda: None
    write_inputs()
    with mock.patch.object(harvest_layers, "__defaults__", (320,)):  # small shards, so that there are several
        bsf(*HARVEST, "--out=store")
    write_runs()
    bsf("import", "gemma/layer_1", "--model=model", "--out=dictionaries/jumprelu_sae")
    bsf("encode", "sweep/k=2", "--out=codes/store")
    bsf("encode", "dictionaries/group_lasso", "--text=text.jsonl", "--tokens=300", "--out=codes/text")
    bsf("encode", "dictionaries/sae", "--tokens=100", "--out=codes/arrays")
    bsf("probe", "sweep/k=2", "--labels=labels.jsonl", "--units=2", "--out=probe")
    shutil.rmtree("scratch")
    shutil.rmtree("gemma")
    (out / "values.json").write_text(json.dumps(read_values()) + "\n")
    neutralise()

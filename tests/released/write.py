"""Wrote `files/` and `values.json`, with the first release (commit f9acafa) on the path:

    PYTHONPATH=CHECKOUT_OF_F9ACAFA python write.py NEW_FOLDER

It is kept to say how the files were made. It runs with that commit only. Never write these files again: they stand for
what users have on their disks.
"""

import json
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from bsf_jax.training.fit import Fit
from helpers import flags
from orbax.checkpoint import v1 as ocp
from writing import (
    COMMON,
    WIDTH,
    WORDS,
    bsf,
    neutralise,
    read_codes,
    read_dictionary,
    read_store,
    save_model,
    start_in,
    write_lines,
)

from bsf_jax.analysis import load_probe
from bsf_jax.cli import main, sweep
from bsf_jax.data.harvest import harvest_layers
from bsf_jax.formats.store import Store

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
    save_model("model", transformers.GPT2LMHeadModel(config), tokenizer)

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


def read_values():
    x = Store("store").read(np.arange(4)).astype(np.float32)[:4]
    values = {"store": read_store("store"), "x": x.tolist()}
    folders = [*sorted(Path("dictionaries").iterdir()), Path("sweep/k=2")]
    values["dictionaries"] = {str(folder): read_dictionary(folder, x) for folder in folders}
    values["codes"] = {name: read_codes(name) for name in ("codes/store", "codes/text")}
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


if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    start_in(out / "files")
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
    neutralise(Path(), Path.cwd())

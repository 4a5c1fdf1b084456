"""What the programs that wrote the released files have in common. It runs with those releases only."""

import contextlib
import io
import json
import os
import socket
from pathlib import Path

import numpy as np
import torch
from helpers import ROOT, summary

from bsf_jax.analysis import load_codes, load_dictionary
from bsf_jax.cli import main
from bsf_jax.formats.store import Store

WIDTH = 16
WORDS = "the a we met left saw in on near old new red river tower garden letter March April June July Monday".split()  # noqa: SIM905
WORDS += ["café", "źródło", "październik", "東京", "三月", "мост"]
SIZES = {"model.num_blocks": 8, "model.block_size": 2, "model.k": 2, "train.batch_size": 64, "train.tokens": 64 * 40}
COMMON = SIZES | {"eval.tokens": 128, "log.every_steps": 10, "checkpoint.every_steps": 20, "checkpoint.keep": 1}


def start_in(folder):
    """Moves to a new folder, and makes commands run in this process, under a neutral host name."""
    folder.mkdir(parents=True)
    os.chdir(folder)
    socket.gethostname = lambda: "a-host"
    main._prepare_process = lambda: None


def bsf(*arguments, exit_code=0):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main.main([*arguments, "--json"]) == exit_code, arguments
    return json.loads(output.getvalue() or "{}")


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")


def save_model(folder, model, tokenizer):
    """Saves a model with noise on all its weights, since biases and norms start at 0 and 1."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def read_store(folder):
    store = Store(folder)
    windows = np.arange(len(store.layout.window_edges) - 1)
    arrays = ("activations", "token_ids", "document_ids", "positions")
    return {name: summary(store.read(windows, name)) for name in arrays}


def read_dictionary(folder, x):
    dictionary = load_dictionary(folder)
    codes = dictionary.encode(x)
    return {
        "kind": dictionary.kind,
        "k": dictionary.k,
        "digest": dictionary.digest,
        "max_norm": str(dictionary.normalization.max_norm),
        "site": dictionary.site and vars(dictionary.site),
        "blocks": codes.blocks.tolist(),
        "coordinates": codes.coordinates.tolist(),
        "reconstruction": dictionary.decode(codes).tolist(),
    }


def read_codes(folder):
    return {name: summary(array) for name, array in vars(load_codes(folder).codes).items() if name != "edges"}


def neutralise(folder, written_in):
    """Takes the path `written_in` out of the files in `folder`."""
    here = str(written_in)
    for path in [*folder.rglob("*.json"), *folder.rglob("commit_success.txt")]:
        path.write_text(path.read_text("utf-8").replace(here, ROOT), "utf-8")
    assert not [path for path in folder.rglob("*") if path.is_file() and here.encode() in path.read_bytes()]

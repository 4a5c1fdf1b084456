"""Commands on a streamed run, with a small and a large corpus. Once that is tokenized, its size should not matter."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow
import pyarrow.parquet

from benchmarks.common import run_bsf

CORPUS_TOKENS = (10**7, 10**8)
FILES, DOCUMENT_TOKENS, WORDS = 10, 1000, 1000
# The run is as long as its corpus, and is stopped after so many steps.
STEPS = 4
_STOPPED = """
import signal, sys
from bsf_jax.cli.main import main
from bsf_jax.training import stopping
poll, steps = stopping.StopRequests.poll, iter(range({steps}, -{steps}, -1))
stopping.StopRequests.poll = lambda self: (next(steps) or signal.raise_signal(signal.SIGTERM), poll(self))[1]
sys.exit(main() != 75)
"""


def run(arguments):
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, BSF_TOKEN_CACHE=f"{name}/cache"):
        folder = Path(name)
        _save_model(folder / "model")
        for tokens in CORPUS_TOKENS:
            _save_corpus(folder / "corpus", tokens)
            yield {"corpus (tokens)": tokens} | _measure(folder, tokens)
            for each in ("corpus", "run", "dictionary", "codes", "text-codes"):
                shutil.rmtree(folder / each)


def _measure(folder, tokens):
    settings = {"data.text": folder / "corpus", "data.model": folder / "model", "data.layer": 0}
    settings |= {"model.num_blocks": 64, "model.k": 4, "train.tokens": tokens, "train.batch_size": 1024}
    settings["data.shuffle_tokens"] = 2**17  # a longer run would get a larger buffer, which takes longer to fill
    train = ["train", f"--workdir={folder}/run", *(f"--config.{key}={value}" for key, value in settings.items())]
    encode = ["encode", folder / "dictionary", "--tokens=1e5"]
    row = _timed("first start", _run_briefly, *train) | _timed("restart", _run_briefly, *train)
    run_bsf("export", folder / "run", "--out", folder / "dictionary")
    row |= _timed("eval", run_bsf, "eval", folder / "dictionary")
    row |= _timed("encode", run_bsf, *encode, "--out", folder / "codes")
    return row | _timed("encode --text", run_bsf, *encode, "--text", folder / "corpus", "--out", folder / "text-codes")


def _timed(name, command, *arguments):
    start = time.perf_counter()
    _, peak = command(*arguments)
    return {f"{name} (s)": time.perf_counter() - start, f"{name} (MB)": peak / 1e6}


def _run_briefly(*arguments):
    command = [
        sys.executable,
        Path(__file__).with_name("memory.py"),
        sys.executable,
        "-c",
        _STOPPED.format(steps=STEPS),
    ]
    return "", int(subprocess.check_output(list(map(str, [*command, *arguments])), text=True).split()[-1])


def _save_model(folder):
    import transformers

    words = ["".join(word) for word in np.random.default_rng(0).choice(list("etaoinshrdlu"), (5000, 4))]
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator([" ".join(words)], WORDS, show_progress=False)
    config = transformers.GPT2Config(vocab_size=WORDS, n_embd=16, n_head=2, n_layer=1, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _save_corpus(folder, tokens):
    """Random ids of whole words. Tokenizing so much text would take minutes, and only the first start does it."""
    folder.mkdir()
    rng = np.random.default_rng(0)
    for file in range(FILES):
        ids = pyarrow.array(rng.integers(300, WORDS, tokens // FILES, np.int32))
        documents = pyarrow.ListArray.from_arrays(np.arange(0, len(ids) + 1, DOCUMENT_TOKENS, dtype=np.int32), ids)
        pyarrow.parquet.write_table(pyarrow.table({"input_ids": documents}), folder / f"{file}.parquet")

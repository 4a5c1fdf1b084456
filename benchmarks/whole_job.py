"""A whole small job through the `bsf` command: harvest, train, kill, resume, evaluate and encode."""

import concurrent.futures
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from benchmarks.common import Shape
from bsf_jax.analysis import load_dictionary
from bsf_jax.kernels.choice import OPERATIONS

_BSF = [sys.executable, "-m", "bsf_jax"]
_SMALL = Shape(1024, 1024, 8192, 4, 16)  # large enough that a Hopper GPU takes every Pallas kernel
_TOY = Shape(64, 32, 64, 2, 2)
_STEPS = 600


def run(arguments):
    from benchmarks import random_models

    shape = _TOY if arguments.toy else _SMALL
    with tempfile.TemporaryDirectory() as name, concurrent.futures.ThreadPoolExecutor() as beside:
        folder = Path(name)
        random_models.save_model("toy" if arguments.toy else "small", folder / "model")
        text = random_models.save_text(folder / "text.jsonl", _STEPS * shape.B)
        settings = shape.settings() | {"train.tokens": _STEPS * shape.B, "checkpoint.every_steps": _STEPS // 4}
        settings |= {"data.shuffle_tokens": 64 * shape.B, "eval.tokens": 8 * shape.B}
        if jax.default_backend() == "gpu":  # a kernel that is named stops the run if it fails its check
            settings |= {f"kernels.{operation}": "pallas" for operation in OPERATIONS}
        stream = {"data.model": folder / "model", "data.layer": 1, "data.text": text}

        def train(workdir, data):
            flags = (f"--config.{key}={value}" for key, value in (settings | data).items())
            return "train", f"--workdir={folder / workdir}", *flags

        def from_a_store():
            site = f"--model={folder / 'model'}", "--layer=1"
            _bsf("harvest", *site, f"--text={text}", "--tokens=1e9", f"--out={folder / 'store'}")
            _bsf(*train("stored", {"data.path": folder / "store"}))

        def undisturbed():
            _bsf(*train("streamed", stream))
            return _bsf("encode", folder / "streamed", f"--out={folder / 'codes'}", f"--tokens={32 * shape.B}")

        stored, encoded = beside.submit(from_a_store), beside.submit(undisturbed)
        killed_at = _kill_after_a_checkpoint(train("resumed", stream), folder / "resumed")
        trained = _bsf(*train("resumed", stream))["metrics"]
        stored.result()
        scores = _bsf("eval", folder / "resumed", folder / "stored", f"--splice-tokens={shape.B}")["dictionaries"]
        encoded_tokens = encoded.result()["tokens"]
        frames = [load_dictionary(folder / workdir).frames for workdir in ("streamed", "resumed")]
    row = {
        "killed after step": killed_at,
        "resumed frames differ by": f"{np.abs(frames[0] - frames[1]).max():.1g}",
        "FVU, by train": trained["eval_fvu"],
        "by eval": scores[0]["fvu"],
        "from a store": scores[1]["fvu"],
        "loss recovered": scores[0]["recovered"],
        "tokens encoded": encoded_tokens,
    }
    yield row
    assert killed_at < _STEPS, "The run ended before it was killed."
    assert np.allclose([row["by eval"], row["from a store"]], row["FVU, by train"], rtol=0.1), row


def _bsf(*arguments):
    return json.loads(subprocess.check_output([*_BSF, *map(str, arguments), "--json"]))


def _kill_after_a_checkpoint(arguments, workdir):
    """Returns the step of the newest checkpoint that the run left."""

    def saved_steps():
        return [int(path.name) for path in workdir.glob("checkpoints/*") if path.name.isdigit()]

    with subprocess.Popen([*_BSF, *arguments], stdout=sys.stderr) as process:
        while not saved_steps() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    return max(saved_steps())

"""Kills random processes of a harvest and a run, and compares what comes out with an uninterrupted job's.

Usage: python -m tests.faults --kills 50 --model MODEL --text FILES...
"""

import argparse
import collections
import contextlib
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.commands import ANY_MESH, BSF, DEFAULT_RECIPE, is_gone, on, saved_steps, train_flags, wait_until

EXPORTED = ("export/dictionary.safetensors", "export/dictionary.json", "summary.json")
MOMENTS = ["save", "harvest", "export", "training", "save", "any", "save", "harvest", "export", "training"]


class Job:
    """A launcher that restarts its processes. It is started again if it is itself the victim."""

    def __init__(self, arguments, rng):
        self.command, self.rng, self.launcher = [BSF, *on(2, "--restarts=1000"), *arguments], rng, None

    def is_going(self):
        if self.launcher is None or self.launcher.poll() == -9:
            self.launcher = psutil.Popen(self.command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        assert self.launcher.poll() in (None, 0), f"{self.command} ended with {self.launcher.returncode}"
        return self.launcher.poll() is None

    def kill_when(self, condition, delay=0.0):
        """Returns whether the job was still going."""
        wait_until(lambda: not self.is_going() or self.launcher.children(), pause=0.1)
        time.sleep(0.1)
        processes = [self.launcher, *self.launcher.children()] if self.is_going() else []
        wait_until(lambda: not self.is_going() or condition(), pause=0.002)
        time.sleep(self.rng.uniform(0, delay))
        if not self.is_going():
            return False
        with contextlib.suppress(psutil.NoSuchProcess):
            self.rng.choice(processes).kill()
        wait_until(lambda: all(map(is_gone, processes[1:])), seconds=60)
        return True

    def finish(self):
        wait_until(lambda: not self.is_going(), seconds=600, pause=0.1)


def files_in(folder, pattern):
    """With the time of each, so that what an earlier kill left is not taken for new."""
    with contextlib.suppress(FileNotFoundError):
        return {(path, path.stat().st_ctime_ns) for path in folder.glob(pattern)}
    return set()


def appears(folder, pattern):
    before = files_in(folder, pattern)
    return lambda: files_in(folder, pattern) - before


@contextlib.contextmanager
def held_export(run, stage):
    """An export takes milliseconds. A pipe in the place of one of its temporary files holds it there."""
    path = run / EXPORTED[stage]
    pipe = path.with_name(f".{path.name}.partial")
    pipe.parent.mkdir(parents=True, exist_ok=True)
    pipe.unlink(missing_ok=True)
    os.mkfifo(pipe)
    if stage:
        yield appears(run, EXPORTED[stage - 1])
    else:
        with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reader:
            yield lambda: reader.read(1)
    pipe.unlink(missing_ok=True)
    pipe.write_bytes(b"cut short")


def inject(folder, model, text, tokens, kills, seed=0):
    """Returns how many kills were found to have landed where. Fails if any file differs in the end."""
    steps = 40 + 16 * kills
    rng, landed = random.Random(seed), collections.Counter()
    wanted = collections.Counter(MOMENTS[i % len(MOMENTS)] for i in range(kills))

    def harvest(name):
        flags = f"--model={model}", "--layer=0", "--context-length=32", f"--tokens={tokens}", f"--out={folder / name}"
        return Job(["harvest", *flags, "--text", *map(str, text)], rng)

    def train(store, name):
        sizes = {"train__tokens": 128 * steps, "model__num_blocks": 512, "checkpoint__every_steps": 8}
        return Job(train_flags(folder / store, folder / name, **sizes, **ANY_MESH, **DEFAULT_RECIPE), rng)

    harvest("whole-store").finish()
    train("whole-store", "whole").finish()

    job, store = harvest("store"), folder / "store"
    for _ in range(wanted["harvest"]):
        if job.kill_when(appears(store, ".[sdi][hon]*.partial")):  # a shard, the documents or the index
            landed["in a harvest, mid-file" if files_in(store, ".*.partial") else "in a harvest"] += 1
    job.finish()

    job, run = train("whole-store", "run"), folder / "run"
    moments = [moment for moment in ("save", "training", "any") for _ in range(wanted[moment])]
    for moment in rng.sample(moments, len(moments)):
        triggers = {
            "save": (appears(run, "checkpoints/*/state"), 0.03),
            "training": (appears(run, "checkpoints/*/commit_success.txt"), 0.2),
            "any": (lambda: True, 8),
        }
        if job.kill_when(*triggers[moment]):
            is_unfinished = len(files_in(run, "checkpoints/*")) > len(saved_steps(run))
            landed["in a save" if is_unfinished else "in start-up or training"] += 1
    for turn in range(wanted["export"]):
        with held_export(run, turn % len(EXPORTED)) as is_held:
            if job.kill_when(is_held):
                landed["after an export" if (run / "summary.json").exists() else "in an export"] += 1
    job.finish()

    assert saved_steps(run)[-1] == steps
    shards = sorted(path.name for path in (folder / "whole-store").glob("*.safetensors"))
    pairs = [(store / name, folder / "whole-store" / name) for name in shards]
    pairs += [(run / name, folder / "whole" / name) for name in ("export/dictionary.safetensors", "summary.json")]
    assert [found for found, expected in pairs if found.read_bytes() != expected.read_bytes()] == []
    return landed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--text", nargs="+", required=True)
    parser.add_argument("--tokens", type=int, default=400_000)
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as scratch:
        counts = inject(Path(scratch), **vars(parser.parse_args()))
    print(f"After {counts.total()} kills, the store and the dictionary are bit-identical. They landed: {dict(counts)}")

"""Runs benchmark suites, and prints a Markdown table for each. `docs/performance.md` says what they measure."""

import argparse
import os
import platform

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # so that PyTorch can have the GPU beside JAX

import jax

from benchmarks import (
    accelerator,
    adaptive,
    corpus,
    device_harvest,
    feeding,
    from_text,
    large_job,
    latching,
    packing,
    product,
    quality,
    scale,
    step,
    whole_job,
)
from benchmarks.common import Shape, table
from bsf_jax.cli.allocator import keep_freed_memory

SUITES = {
    "step": step.run,
    "quality": quality.run,
    "sae": quality.sae,
    "from-text": from_text.run,
    "loop": product.loop,
    "startup": product.startup,
    "memory": product.memory,
    "harvest": product.harvest,
    "encode": product.encode,
    "sweep": product.sweep,
    "models": product.models,
    "report": scale.report,
    "probes": scale.probes,
    "latching": latching.run,
    "factors": adaptive.factors,
    "adaptive": adaptive.real,
    "packing": packing.run,
    "model-type": quality.model_type,
    "feeding": feeding.run,
    "corpus": corpus.run,
}
CPU_SUITES = list(SUITES)
SUITES |= {
    "compiled": accelerator.compiled,
    "plan": accelerator.plan,
    "large-job": large_job.run,
    "device": accelerator.device,
    "device-harvest": device_harvest.run,
    "whole-job": whole_job.run,
}
NEED_TEXT = {"from-text", "harvest", "sweep", "packing", "model-type"}
SELF_SUFFICIENT = {"models", "report", "probes", "latching", "factors", "feeding", "corpus"}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", default=CPU_SUITES, help=f"of {', '.join(SUITES)}; by default those up to {CPU_SUITES[-1]}"
    )
    parser.add_argument("--data", help="a store of GPT-2's layer 6, of 1.04M tokens")
    parser.add_argument("--second-data", help="as many activations of another model, for `quality`")
    parser.add_argument("--text", nargs="+", help="text files, for the suites that run a model")
    parser.add_argument("--test-text", nargs="+", help="other documents, on which `from-text` scores both sides")
    parser.add_argument("--budgets", nargs="+", type=float, help="our tokens to try, as shares of the peer's")
    parser.add_argument("--toy", action="store_true", help="tiny sizes, for `from-text` and the suites of gpu.sh")
    parser.add_argument("--shapes", nargs="+", type=Shape.parse, metavar="B,d,G,b,k")
    parser.add_argument(
        "--only", nargs="+", help="contenders in `step`, `sae`, `factors` or `adaptive`, such as: saelens"
    )
    parser.add_argument("--saelens-settings", nargs="+", metavar="BATCH:RATE", help="those that `quality` tries")
    arguments = parser.parse_args()
    for suite in arguments.suites:
        if suite not in SUITES:
            parser.error(f"there is no suite {suite}")
        needed = "text" if suite in NEED_TEXT else "data" if suite in set(CPU_SUITES) - SELF_SUFFICIENT else None
        if needed and not getattr(arguments, needed):
            parser.error(f"{suite} needs --{needed}")
        if suite == "from-text" and not arguments.test_text:
            parser.error("from-text needs --test-text")
    keep_freed_memory()  # as training on CPU does; the peers get it too
    versions = f"Python {platform.python_version()}, jax {jax.__version__}"
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, {versions}")
    for suite in arguments.suites:
        rows = []
        for row in SUITES[suite](arguments):
            print(f"  {row}", flush=True)
            rows.append(row)
        print(f"\n## {suite}\n\n{table(rows)}\n", flush=True)


if __name__ == "__main__":
    main()

"""Trains `recommended`, `base` and a TopK SAE on more and more tokens, and measures each.

Run it again to resume, or to add other methods, lengths or seeds. The table and the plot have all that `--out` holds.
"""

import argparse
import itertools
import json
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks import causal
from benchmarks.common import run_bsf, table
from bsf_jax import analysis
from bsf_jax.cli.allocator import keep_freed_memory
from bsf_jax.config import load_config, parse_count
from bsf_jax.training import train

METHODS = ("recommended", "base", "sae")


def trained(method, tokens, seed, arguments):
    """Returns a finished run's workdir. The SAE has as many latents as the BSFs, and as many active units."""
    settings = {"model.num_blocks": arguments.blocks, "model.k": 8}
    if method == "sae":
        settings |= {"model.kind": "sae", "model.num_blocks": 4 * arguments.blocks, "model.block_size": 1}
    settings |= {"data.path": arguments.data, "train.tokens": tokens, "seed": seed, "checkpoint.every_steps": 10**6}
    settings |= dict(each.split("=") for each in arguments.set)
    workdir = arguments.out / f"{method}-{tokens}-{seed}"
    train(load_config("base" if method == "sae" else method, settings), workdir)
    return workdir


def of_dictionaries(runs):
    """Returns the mean held-out FVU of some seeds, and the agreement of the first two."""
    dictionaries = [analysis.load_dictionary(run) for run in runs]
    row = {"FVU": float(np.mean([each.metrics["eval_fvu"] for each in dictionaries]))}
    if len(runs) > 1:
        agreement = analysis.compare_dictionaries(*dictionaries[:2]).summary()
        row |= {"overlap": agreement["overlap"], "second best": agreement["second_overlap"]}
    return row


def of_codes(run, arguments):
    """Returns what one run's units are good for."""
    codes = run / "codes"
    run_bsf("encode", run, "--out", codes, "--codes-only", "--tokens", arguments.encode_tokens)
    printed, _ = run_bsf("eval", codes, "--members", "--interpretability", "--splice-tokens=0", "--json")
    (found,) = json.loads(printed)["dictionaries"]
    return {
        "members from 4 units": found["members"]["by_units"]["4"],
        "detection": found["interpretability"]["score"]["accuracy"],
        "domain enrichment": found["domains"]["enrichment"],
    }


def read_row(path):
    return json.loads(path.read_text()) if path.exists() else {}


def add_to_row(path, figures):
    path.write_text(json.dumps(read_row(path) | figures))


def plot(rows, path):
    """Draws each measure against tokens, with a line for each method."""
    names = dict.fromkeys(name for row in rows for name in row)
    names = [name for name in names if name not in ("method", "tokens") and not name.endswith(", 4 units")]
    lengths = sorted({row["tokens"] for row in rows})
    figure = Figure(figsize=(12, 2.6 * -(-len(names) // 4)), layout="constrained")
    for number, name in enumerate(names, 1):
        axes = figure.add_subplot(-(-len(names) // 4), 4, number, title=name, xscale="log", xlabel="tokens")
        for method in dict.fromkeys(row["method"] for row in rows):
            points = [(row["tokens"], row.get(name, np.nan)) for row in rows if row["method"] == method]
            axes.plot(*zip(*points, strict=True), marker="o", label=method)
        axes.set_xticks(lengths, [f"{tokens / 1e6:g}M" for tokens in lengths])
        axes.minorticks_off()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(METHODS))
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--data", required=True, help="a store with a few percent more tokens than the longest run")
    parser.add_argument("--text", help="a .jsonl.gz file of unseen documents. With it, the units are measured too.")
    parser.add_argument("--blocks", type=int, default=2048)
    parser.add_argument("--tokens", nargs="+", type=parse_count, default=[250_000, 1_000_000, 8_000_000])
    parser.add_argument("--encode-tokens", type=parse_count, default=300_000)
    parser.add_argument("--seeds", nargs="+", type=int, default=[20, 21])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="settings for every run")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    keep_freed_memory()

    unmeasured = {}
    for method, tokens in itertools.product(arguments.methods, arguments.tokens):
        runs = [trained(method, tokens, seed, arguments) for seed in arguments.seeds]
        row = arguments.out / f"{method}-{tokens}.json"
        add_to_row(row, {"method": method, "tokens": tokens} | of_dictionaries(runs))
        if arguments.text and "rise in loss" not in read_row(row):
            add_to_row(row, of_codes(runs[0], arguments))
            unmeasured[row] = runs[0]
    if unmeasured:  # they share the passes of the intact model
        for row, figures in zip(unmeasured, causal.measure(unmeasured.values(), arguments.text), strict=True):
            add_to_row(row, figures)

    rows = map(read_row, arguments.out.glob("*.json"))
    rows = sorted(rows, key=lambda row: (METHODS.index(row["method"]), row["tokens"]))
    print(table(rows))
    plot(rows, arguments.out / "scaling.png")


if __name__ == "__main__":
    main()

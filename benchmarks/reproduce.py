"""Reproduces the claims in `docs/reproduction.md`, through the `bsf` commands. Run it again to resume."""

import argparse
import shlex
import time
from pathlib import Path

from benchmarks.common import run_bsf

MODELS = {"gpt2": ("openai-community/gpt2", 6, 3), "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", 15, 1)}
BSF = {"model.num_blocks": 2048, "model.k": 8, "train.growth_share": 0}
SAE = {"model.kind": "sae", "model.num_blocks": 8192, "model.block_size": 1, "model.k": 32}
STATEMENTS = ("animal_class", "element_symb", "facts", "inventors", "sp_en_trans")


def commands(folder, model, layer, seeds, arguments):
    """Each with a name. Runs of one seed get the same batches."""
    store, runs = folder / "store", {f"bsf-{seed}": BSF | {"seed": seed} for seed in range(seeds)} | {"sae": SAE}
    yield (
        "harvest",
        "harvest",
        "--model",
        model,
        "--layer",
        layer,
        "--tokens=1.04e6",
        "--out",
        store,
        "--text",
        *arguments.text,
    )
    for name, settings in runs.items():
        settings = settings | {"data.path": store, "train.tokens": 1e6, "checkpoint.snapshots": 6}
        yield (
            f"train-{name}",
            "train",
            "--config=base",
            f"--workdir={folder / name}",
            *(f"--config.{k}={v}" for k, v in settings.items()),
        )
        yield (
            f"encode-{name}",
            "encode",
            folder / name,
            "--data",
            store,
            "--tokens=1.04e6",
            "--out",
            folder / f"{name}-codes",
        )
    bsf, sae, codes = folder / "bsf-0", folder / "sae", [folder / f"{name}-codes" for name in runs]
    yield "manifolds", "manifolds", *codes
    yield "cluster", "cluster", *codes
    yield "eval", "eval", bsf, sae, "--data", store, "--refit", "--splice-tokens=4096"
    yield "steer", "steer", codes[0], "--strength=1"
    if labels := arguments.labels:
        probe, tables = ("probe", bsf, "--sae", sae, "--labels"), labels / "true-false"
        yield "factscore", *probe, labels / "factscore", "--out", folder / "probe"
        yield "cities", *probe, tables / "cities.csv", "--group-by=city", "--last-token", "--positive=0"
        yield "statements", *probe, *(tables / f"{name}.csv" for name in STATEMENTS), "--last-token", "--positive=0"
    yield "report", "report", codes[0], "--baseline", codes[-1], *(["--probe", folder / "probe"] if labels else [])


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reproduce", description=__doc__)
    parser.add_argument("--text", nargs="+", required=True, help="JSON Lines with a `domain` field")
    parser.add_argument("--labels", type=Path, help="a folder that holds factscore/ and true-false/")
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()
    for name, site in MODELS.items():
        (results := arguments.out / name / "results").mkdir(parents=True, exist_ok=True)
        for step, *command in commands(arguments.out / name, *site, arguments):
            if not (result := results / f"{step}.txt").exists():
                start, (printed, peak) = time.perf_counter(), run_bsf(*command)
                cost = f"{time.perf_counter() - start:.0f} s, {peak / 1e9:.1f} GB"
                result.write_text(f"$ bsf {shlex.join(map(str, command))}\n{printed}({cost})\n")
            print(result.read_text(), flush=True)


if __name__ == "__main__":
    main()

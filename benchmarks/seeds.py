"""Compares `recommended`, `base` and SAEs over several seeds, through the `bsf` commands. Run it again to resume."""

import argparse
from pathlib import Path

from benchmarks.common import run_bsf


def methods(blocks, seeds):
    """Each run's name, config and settings. The SAE has as many latents, and as many active units."""
    bsf = {"model.num_blocks": blocks, "model.k": 8}
    sae = {"model.kind": "sae", "model.num_blocks": 4 * blocks, "model.block_size": 1, "seed": seeds[0]}
    runs = {f"recommended{seed}": ("recommended", bsf | {"seed": seed}) for seed in seeds}
    runs |= {f"base{seed}": ("base", bsf | {"seed": seed, "train.growth_share": 0}) for seed in seeds[:2]}
    return runs | {"sae": ("base", sae | {"model.k": 8})}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.seeds", description=__doc__)
    parser.add_argument("--data", required=True, help="a store with a few percent more tokens than --tokens")
    parser.add_argument("--labels", nargs="+", help="labelled files for sparse probing")
    parser.add_argument("--blocks", type=int, default=2048)
    parser.add_argument("--tokens", default="1e6")
    parser.add_argument("--seeds", nargs="+", type=int, default=[10, 11, 12, 13, 14])
    parser.add_argument("--out", type=Path, required=True)
    arguments = parser.parse_args()

    codes = {}
    for name, (config, settings) in methods(arguments.blocks, arguments.seeds).items():
        workdir = arguments.out / name
        settings = settings | {"data.path": arguments.data, "train.tokens": arguments.tokens}
        flags = [f"--config.{key}={value}" for key, value in settings.items()]
        run_bsf("train", f"--config={config}", f"--workdir={workdir}", *flags)
        codes[name] = workdir / "codes"
        run_bsf("encode", workdir, "--out", codes[name])

    def show(*command):
        print(run_bsf(*command)[0], flush=True)

    def seeds_of(method):
        return [folder for name, folder in codes.items() if name.startswith(method)]

    for method in ("recommended", "base"):
        show("eval", *seeds_of(method), "--agreement", "--members", "--family=months", "--units=1", "--splice-tokens=0")
    show("manifolds", *codes.values(), "--family=months")
    at_equal_k = seeds_of("recommended")[0], codes["sae"]
    labels = ["--labels", *arguments.labels, "--last-token"] if arguments.labels else []
    show("eval", *at_equal_k, "--members", "--interpretability", "--splice-tokens=0", *labels)


if __name__ == "__main__":
    main()

"""`bsf plan`."""

import argparse
import datetime
from typing import Any

from bsf_jax.cli.arguments import add_config, count_from
from bsf_jax.config import load_config
from bsf_jax.report.columns import table


def add_parsers(commands: Any) -> None:
    """Adds the command and its arguments."""
    parser = commands.add_parser(
        "plan", help="say what a config needs of some hardware, without using any", allow_abbrev=False
    )
    add_config(parser)
    parser.add_argument(
        "--hardware",
        required=True,
        help="the device: a100-40, a100-80, h100, h200, b200, v4, v5e, v5p, v6e, or cpu for this machine",
    )
    parser.add_argument(
        "--devices", type=count_from(1), help="how many devices to plan for; by default, the fewest that fit"
    )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Runs the command, and returns its result."""
    config = load_config(arguments.config, arguments.overrides)

    from bsf_jax.training.plan import plan

    return plan(config, arguments.hardware, arguments.devices)


def format_result(result: dict[str, Any]) -> str:
    """Returns the result as text for a terminal."""

    def size(name: str) -> str:
        return f"{result[name] / 1e9:,.2f} GB"

    def mesh(shape: dict[str, int] | None) -> str:
        return f"data={shape['data']}, model={shape['model']}" if shape else "none"

    verdict = "fits" if result["fits"] else "does NOT fit"
    model = "none"
    model_rows = []
    if result["model"]:
        model = "{name}, in {dtype}, through {backend}".format(**result["model"])
        model_rows = [
            ("- the model's weights", size("model_bytes")),
            ("- a pass of the model, between steps", size("pass_bytes")),
        ]
    rows = [
        ("Streamed model", model),
        ("Dictionary", "G={num_blocks:,}, b={block_size}, k={k}, d={width:,}".format(**result["sizes"])),
        ("Steps", f"{result['steps']:,} of {result['batch_size']:,} tokens"),
        ("Tokens read", f"{result['tokens_read']:,}, with data.reuse={result['reuse']}"),
        ("Kernels", result["kernels"]),
        ("Mesh", mesh(result["mesh"])),
        ("Memory on each device", f"{size('device_bytes')}: {verdict} in the {size('usable_bytes')} that JAX may use"),
        ("- the dictionary and its step", size("step_bytes")),
        *model_rows,
        ("- activations waiting", size("data_bytes")),
        ("Smallest mesh that fits", mesh(result["smallest_mesh"])),
        ("Memory for data, over all hosts", size("host_bytes")),
        ("Disk for the workdir", size("workdir_bytes")),
        ("Disk for a store of these tokens", size("store_bytes")),
        ("Floating-point operations", f"{result['operations']:.2e}"),
        ("The model's share of those", f"{result['model_operations'] / result['operations']:.0%}"),
    ]
    if result["least_seconds"] is not None:
        rows.append(("Time at the devices' peak rate", str(datetime.timedelta(seconds=round(result["least_seconds"])))))
    return table(("Hardware", result["hardware"]), rows)

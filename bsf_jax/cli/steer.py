"""`bsf steer`: changes the model's activations inside one block, and shows the effect."""

import argparse
from typing import Any

from bsf_jax.cli import studies
from bsf_jax.cli.arguments import add_model, count_from, finite, refuse, table

_LEGEND = """\
Each trial moves one word of a prompt to another member of its family, such as March to May.
Move: what is added to the word's activation.
  curve            the difference between the two members, along their curve inside the block
  straight line    as many steps along a straight line, towards the opposite member
  random subspace  the curve's move, turned into random directions: a control
  whole residual   the difference between the two members in all dimensions: the most that a block could do
As intended: the share of trials in which the model answers as if the prompt held the new member.
KL elsewhere: how much the prediction changes for tokens outside the family, in nats. Lower is better."""


def add_parsers(commands: Any) -> list[argparse.ArgumentParser]:
    """Adds `bsf steer` and its flags."""
    parser = commands.add_parser("steer", help="change activations inside one block, and see what the model predicts")
    parser.add_argument("codes", help="a folder written by `bsf encode`. With --templates, a dictionary is enough.")
    studies.add_family(parser, default="months")
    parser.add_argument(
        "--block",
        type=count_from(0, 2**24),
        help="the block to steer in (default: the one that `bsf manifolds` finds for the family)",
    )
    parser.add_argument("--strength", type=finite, default=1.0, help="multiply each move by this (default: 1)")
    parser.add_argument(
        "--prompt",
        help="text to continue, with and without steering. Without it, steering is scored on the family's own prompts.",
    )
    parser.add_argument(
        "--by",
        type=finite,
        default=1.0,
        help="how many members to move the family's words in the prompt: 2 moves March to May (default: 1)",
    )
    parser.add_argument("--tokens", type=count_from(1), default=20, help="how many tokens to generate (default: 20)")
    add_model(parser)
    return [parser]


def run(arguments: argparse.Namespace, extras: list[str]) -> dict[str, Any]:
    """Steers one prompt, or measures steering on the family's own prompts."""
    refuse(extras)

    from bsf_jax.analysis import find_manifold, load_family
    from bsf_jax.evaluation.steering import measure_steering, steer

    family = load_family(arguments.family, arguments.ring)
    load_model = studies.model_loader(arguments)
    encoded = studies.family_texts(arguments.codes, arguments.templates, load_model)(family)
    site = encoded.dictionary.site
    model = load_model(site)
    manifold = find_manifold(encoded, family, arguments.latents, arguments.block)
    result = {
        "family": family.name,
        "blocks": manifold.blocks,
        "strength": arguments.strength,
        "labels": manifold.labels,
        "family_size": len(family.members),
    }
    if arguments.prompt is None:
        return result | measure_steering(model, site.layer, manifold, arguments.strength)
    texts = steer(model, site.layer, manifold, arguments.prompt, arguments.by, arguments.strength, arguments.tokens)
    return result | {"prompt": arguments.prompt, "by": arguments.by} | texts


def format_result(result: dict[str, Any]) -> str:
    """Returns the two continuations, or the table of measurements with its legend."""
    members = f"{len(result['labels'])} of the {result['family_size']} {result['family']}"
    blocks = ",".join(map(str, result["blocks"]))
    title = f"Steering {members} in block {blocks}, at strength {result['strength']:g}"
    if "prompt" in result:
        return f"{title}.\nNot steered: {result['plain']!r}\nMoved by {result['by']:g}: {result['steered']!r}"
    rows = [[name, f"{way['as_intended']:.1%}", f"{way['kl_elsewhere']:.4f}"] for name, way in result["ways"].items()]
    measurements = table(("Move", "As intended", "KL elsewhere"), rows)
    return f"{title}, over {result['trials']} trials.\n{measurements}\n\n{_LEGEND}"

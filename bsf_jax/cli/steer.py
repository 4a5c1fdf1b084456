"""`bsf steer`: changes the model's activations inside one block, and shows the effect.

It steers any block, or moves the words of a family along their manifold.
"""

import argparse
from typing import Any

from bsf_jax.cli import studies
from bsf_jax.cli.arguments import add_count, add_model, count_from, finite
from bsf_jax.errors import BsfError
from bsf_jax.report.columns import table

_BLOCK_FLAGS = ("towards", "direction", "ablate", "at", "temperature", "seed")
_FAMILY_FLAGS = ("family", "by", "templates", "ring")
_LEGEND = """\
Each trial moves one word of a prompt to another member of its family, such as March to May.
Move: what is added to the word's activation.
  curve            the difference between the two members, along their curve inside the block
  straight line    as many steps along a straight line, towards the opposite member
  random subspace  the curve's move, turned into random directions: a control
  whole residual   the difference between the two members in all dimensions: the most that a block could do.
                   Its strength is 1, unless you give --strength.
As intended: the share of trials in which the model answers as if the prompt held the new member.
KL elsewhere: how much the prediction changes for tokens outside the family, in nats. Lower is better."""


def add_parsers(commands: Any) -> None:
    """Adds `bsf steer` and its flags."""
    parser = commands.add_parser("steer", help="change activations inside one block, and see what the model predicts")
    parser.add_argument(
        "codes",
        help="a folder written by `bsf encode`. To steer any block, or with --templates, a dictionary is enough.",
    )
    parser.add_argument(
        "--prompt",
        help="text to continue, with and without steering. Without it, steering is scored on a family's own prompts.",
    )
    parser.add_argument(
        "--block",
        type=count_from(0, 2**24),
        help="the block to steer (default: the one that `bsf manifolds` finds for the family)",
    )
    parser.add_argument(
        "--strength",
        type=finite,
        help="multiply each move by this; at 1 it just reaches its goal "
        "(default: enough to show an effect, which is printed; with --direction, 1)",
    )
    add_count(parser, "--tokens", 20, "how many tokens to generate")
    _add_block_flags(parser.add_argument_group("any block: give --block and --prompt, and no family"))
    family = parser.add_argument_group("a family of words, which is the months unless you name another")
    studies.add_family(family)
    family.add_argument(
        "--by",
        type=finite,
        help="how many members to move the family's words in the prompt: 2 moves March to May (default: 1)",
    )
    add_model(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Steers one prompt, or measures steering on a family's own prompts."""
    block_flags = _given(arguments, _BLOCK_FLAGS)
    family_flags = _given(arguments, _FAMILY_FLAGS)
    if block_flags and family_flags:
        raise BsfError(f"{block_flags[0]} cannot be used with {family_flags[0]}, which is for a family of words.")
    is_for_block = arguments.block is not None and arguments.prompt is not None and not family_flags
    if block_flags and not is_for_block:
        raise BsfError(f"{block_flags[0]} needs both --block and --prompt.")
    if arguments.ablate and arguments.strength not in (None, 1):
        raise BsfError("--ablate removes the whole contribution, so it takes no --strength.")

    from bsf_jax.lens import Lens

    lens = Lens(arguments.codes, None, arguments.model, arguments.backend, arguments.trust_remote_code)
    return _steer_block(lens, arguments) if is_for_block else _steer_family(lens, arguments)


def format_result(result: dict[str, Any]) -> str:
    """Returns the two continuations, or the table of measurements with its legend."""
    if "prompt" in result:
        rows = [[repr(row["token"]), f"{row['plain']:.1%}", f"{row['steered']:.1%}"] for row in result["next_tokens"]]
        return (
            f"{result['change']}, on {len(result['changed_tokens'])} of the prompt's tokens.\n"
            f"Not steered: {result['plain']!r}\n"
            f"Steered:     {result['steered']!r}\n\n"
            f"{table(('Next token', 'Not steered', 'Steered'), rows)}\n\n"
            "The table gives the probability of the likeliest tokens after the prompt."
        )
    members = f"{len(result['labels'])} of the {result['family_size']} {result['family']}"
    title = f"Steering {members} in block {','.join(map(str, result['blocks']))}, at strength {result['strength']:g}"
    rows = [[name, f"{way['as_intended']:.1%}", f"{way['kl_elsewhere']:.4f}"] for name, way in result["ways"].items()]
    measurements = table(("Move", "As intended", "KL elsewhere"), rows)
    return f"{title}, over {result['trials']} trials.\n{measurements}\n\n{_LEGEND}"


def _add_block_flags(group: Any) -> None:
    change = group.add_mutually_exclusive_group()
    change.add_argument(
        "--towards",
        metavar="TEXT",
        help="move the block's code to its strongest code in this text "
        "(default: its strongest example, or with no codes, its first axis)",
    )
    change.add_argument(
        "--direction", type=finite, nargs="+", metavar="X", help="add this to the block's code: a number per dimension"
    )
    change.add_argument("--ablate", action="store_true", help="remove the block's contribution")
    group.add_argument(
        "--at",
        type=_tokens_to_change,
        help="which tokens to change: all (default), active (where the block fires), or positions such as --at=0,-1",
    )
    group.add_argument("--temperature", type=finite, help="for sampling (default: 0, the likeliest token)")
    group.add_argument("--seed", type=count_from(0, 2**32 - 1), help="for sampling (default: 0)")


def _tokens_to_change(text: str) -> str | list[int]:
    if text in ("all", "active"):
        return text
    try:
        return [int(position) for position in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError("must be all, active, or whole numbers with commas between them") from None


def _given(arguments: argparse.Namespace, names: tuple[str, ...]) -> list[str]:
    """Returns those of these flags that the user gave. 0 counts as given."""
    values = {name: getattr(arguments, name) for name in names}
    return [f"--{name}" for name, value in values.items() if value is not None and value is not False]


def _steer_block(lens: Any, arguments: argparse.Namespace) -> dict[str, Any]:
    names = ["at", "tokens", "temperature", "seed"] + ([] if arguments.ablate else ["towards", "direction", "strength"])
    options = {name: getattr(arguments, name) for name in names if getattr(arguments, name) is not None}
    steer = lens.ablate if arguments.ablate else lens.steer
    found = steer(arguments.prompt, arguments.block, **options)
    return {"blocks": [arguments.block], "prompt": arguments.prompt} | _summary(found)


def _steer_family(lens: Any, arguments: argparse.Namespace) -> dict[str, Any]:
    from bsf_jax.analysis import find_manifold, load_family
    from bsf_jax.lens.manifold_steering import default_strength, measure_steering, steer

    family = load_family(arguments.family or "months", arguments.ring)
    encoded = studies.family_texts(arguments.codes, arguments.templates, lambda _site: lens.model)(family)
    manifold = find_manifold(encoded, family, arguments.latents, arguments.block)
    strength = default_strength(manifold) if arguments.strength is None else arguments.strength
    result = {
        "family": family.name,
        "blocks": manifold.blocks,
        "strength": strength,
        "labels": manifold.labels,
        "family_size": len(family.members),
    }
    if arguments.prompt is None:
        return result | measure_steering(lens, manifold, arguments.strength)
    by = 1.0 if arguments.by is None else arguments.by
    found = steer(lens, manifold, arguments.prompt, by, strength, arguments.tokens)
    return result | {"prompt": arguments.prompt, "by": by} | _summary(found)


def _summary(found: Any) -> dict[str, Any]:
    """Returns a `Steering` as plain values, for JSON."""
    return {
        "strength": found.strength,
        "change": found.description,
        "changed_tokens": [token for token, changed in zip(found.tokens, found.changed, strict=True) if changed],
        "plain": found.plain,
        "steered": found.steered,
        "next_tokens": [dict(zip(("token", "plain", "steered"), row, strict=True)) for row in found.next_tokens()],
    }

"""Finds the modules of a transformers model that give each site, and hooks them. It needs PyTorch, and not JAX."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float

from bsf_jax.errors import BsfError

Activations = Float[torch.Tensor, "n T d"]
_ROUNDINGS = 4  # how many rounding errors may separate a layer's output from the sum of its parts


class StopForward(Exception):
    """A hook raises this to end a forward pass early."""


def find_layers(stack: Any, num_layers: int) -> Any:
    """Returns the list of layers in a model's text stack, which `get_decoder()` gives."""
    for module in stack.modules():
        if isinstance(module, torch.nn.ModuleList) and len(module) == num_layers:
            return module
    raise BsfError(f"{type(stack).__name__} has no list of {num_layers} layers.")


def find_sublayers(layer: Any, run_model: Callable[[], Any]) -> dict[str, Any]:
    """Returns the modules whose outputs a layer adds to the residual stream, under `attention` and `mlp`.

    Their names differ from model to model, and a norm may follow each. So this calls `run_model` once, and looks for
    the two parts of the layer for which output = input + first + second. Attention is the one that ran first.
    """
    entering, parts, leaving = _record(layer, run_model)
    added = leaving - entering
    sizes = entering.norm(dim=-1) + leaving.norm(dim=-1)

    def error(pair: tuple[Any, Any]) -> float:
        """That of the median token. BOS can be so long that its rounding would hide any other error."""
        unexplained = added - parts[pair[0]] - parts[pair[1]]
        return float((unexplained.norm(dim=-1) / sizes).nanmedian())

    best = min(itertools.combinations(parts, 2), key=error, default=None)
    precision = torch.finfo(next(layer.parameters()).dtype).eps
    if best is None or not error(best) <= _ROUNDINGS * precision:
        raise BsfError(
            f"The output of a {type(layer).__name__} is not its input plus an attention output plus an MLP output. "
            "Only the residual site can be used with this model."
        )
    return {"attention": best[0], "mlp": best[1]}


def hook_output(module: Any, function: Callable[[torch.Tensor], torch.Tensor | None]) -> Any:
    """Calls `function` on each output of a module. If it returns a tensor, that takes the output's place.

    Returns the hook's handle, which is a context manager. Of a tuple of outputs, the first is meant.
    """

    def hook(_module: Any, _inputs: Any, output: Any) -> Any:
        is_tensor = isinstance(output, torch.Tensor)
        changed = function(output if is_tensor else output[0])
        if changed is None or is_tensor:
            return changed
        return (changed, *output[1:])

    return module.register_forward_hook(hook)


def _record(layer: Any, run_model: Callable[[], Any]) -> tuple[Activations, dict[Any, Activations], Activations]:
    """Returns a layer's input, the outputs of its parts in the order that they ran, and its output."""
    outputs: dict[Any, list[torch.Tensor]] = {}
    inputs = []

    def keep_input(_module: Any, arguments: Any, keywords: Any) -> None:
        inputs.append(_copy(arguments[0] if arguments else keywords["hidden_states"]))

    def keep_output(module: Any, output: Any) -> None:
        if isinstance(output, torch.Tensor):
            outputs.setdefault(module, []).append(_copy(output))
        if module is layer:
            raise StopForward

    with contextlib.ExitStack() as hooks, contextlib.suppress(StopForward), torch.no_grad():
        hooks.enter_context(layer.register_forward_pre_hook(keep_input, with_kwargs=True))
        for module in (*layer.children(), layer):
            hooks.enter_context(hook_output(module, functools.partial(keep_output, module)))
        run_model()
    (leaving,) = outputs.pop(layer)
    # Some models join the first two axes inside a layer. A part that runs twice could not be hooked.
    parts = {
        module: calls[0].reshape(leaving.shape)
        for module, calls in outputs.items()
        if len(calls) == 1 and calls[0].numel() == leaving.numel()
    }
    return inputs[0], parts, leaving


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", torch.float32, copy=True)  # a layer may go on to change it in place

"""Finds the modules of a transformers model that give each site, and hooks them. It needs PyTorch, and not JAX."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float, Int

from bsf_jax.errors import BsfError

Activations = Float[torch.Tensor, "n T d"]
_ROUNDINGS = 4  # how many rounding errors may separate a layer's output from the sum of its parts
_LEAST_LEAD = 2  # how many times larger the error of any other two parts must be
_LEAST_COSINE = 0.99  # of what one layer gives and the next is given, which a model may scale or round


class StopForward(Exception):
    """A hook raises this to end a forward pass early."""


def find_layers(model: Any) -> Any:
    """Returns a model's list of layers: the text's in a multimodal model, and the encoder's in an encoder-decoder."""
    config = model.config.get_text_config()
    count = config.num_hidden_layers
    whole = model.get_encoder() if model.config.is_encoder_decoder else model
    # A vision tower may have as many layers as the text, but it has another kind of config.
    stacks = [part for part in whole.modules() if is_transformers_model(part) and type(part.config) is type(config)]
    for stack in [*stacks, whole]:
        for module in stack.modules():
            if isinstance(module, torch.nn.ModuleList) and len(module) == count:
                return module
    raise BsfError(f"{type(model).__name__} has no list of {count} layers.")


def is_transformers_model(module: Any) -> bool:
    """Returns whether this is a model from transformers, or a wrapper of one, and not just a layer."""
    return isinstance(module, torch.nn.Module) and hasattr(module, "get_decoder")


def models_around(model: Any, part: Any) -> list[Any]:
    """Returns the model, and then each transformers model inside it that holds `part`, from the outside in."""
    inside = (module for module in model.modules() if module is not model and is_transformers_model(module))
    return [model, *(module for module in inside if any(held is part for held in module.modules()))]


def some_tokens(vocabulary_size: int) -> Int[torch.Tensor, "1 T"]:
    """Returns ids with which to see what a model's modules do.

    They avoid the special tokens at the ends of the vocabulary, whose norms can be too large to show what a layer adds.
    """
    return torch.linspace(0, vocabulary_size, 10).long()[None, 1:-1]


def check_layer(layer: Any, run_model: Callable[[], Any], width: int, tokens: int | None) -> None:
    """Raises a `BsfError` unless a layer gives one vector for each token of the one sequence that `run_model` runs."""
    _, _, leaving = _record(layer, run_model)
    if leaving.ndim not in (2, 3) or leaving.shape[-1] != width or (tokens and leaving.numel() != tokens * width):
        name = type(layer).__name__
        raise BsfError(f"A {name} gives {tuple(leaving.shape)}, and not one vector of width {width} for each token.")


def check_chained(layers: Any, run_model: Callable[[], Any]) -> None:
    """Raises a `BsfError` unless what a layer gives is what the next is given. If not, it is no residual stream."""
    if len(layers) < 3:
        return
    _, _, leaving = _record(layers[1], run_model)  # some models do more after their first layer
    entering, _, _ = _record(layers[2], run_model)
    if leaving.shape != entering.shape or torch.cosine_similarity(leaving, entering, dim=-1).median() < _LEAST_COSINE:
        raise BsfError(f"The output of a {type(layers[1]).__name__} is not the residual stream that the next is given.")


def find_sublayers(layer: Any, run_model: Callable[[], Any]) -> dict[str, Any]:
    """Returns the modules whose outputs a layer adds to the residual stream, under `attention` and `mlp`.

    Their names differ from model to model, and a norm may follow each. So this calls `run_model`, and looks for the two
    parts of the layer for which output = input + first + second. Attention is the first that depends on other tokens.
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
    for pair in itertools.combinations(parts, 2):
        # Dropout repeats the output of the part before it.
        is_another = not torch.equal(parts[pair[0]] + parts[pair[1]], parts[best[0]] + parts[best[1]])
        if is_another and error(pair) < _LEAST_LEAD * error(best):
            raise BsfError(f"Rounding hides which parts of a {type(layer).__name__} add to its output. Use float32.")
    with layer.register_forward_pre_hook(_negate_even_positions, with_kwargs=True):
        _, changed, _ = _record(layer, run_model)

    def change_at_odd_positions(part: Any) -> float:
        return float((changed[part] - parts[part])[:, 1::2].norm() / parts[part][:, 1::2].norm())

    first, second = best
    if change_at_odd_positions(first) <= precision < change_at_odd_positions(second):
        return {"attention": second, "mlp": first}
    return {"attention": first, "mlp": second}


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


def _negate_even_positions(_module: Any, arguments: Any, keywords: Any) -> tuple[Any, Any]:
    x = (arguments[0] if arguments else keywords["hidden_states"]).clone()
    x[:, ::2] *= -1
    return ((x, *arguments[1:]), keywords) if arguments else (arguments, keywords | {"hidden_states": x})


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to("cpu", torch.float32, copy=True)  # a layer may go on to change it in place

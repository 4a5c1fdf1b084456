"""Any other Hugging Face model, through PyTorch: hooks on its blocks read and replace the residual stream."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch
import transformers
from jaxtyping import Bool, Float, Int
from transformers.quantizers import AutoHfQuantizer

from bsf_jax.errors import BsfError, cause_of
from bsf_jax.lm.model import Edit, LanguageModel, Tokens
from bsf_jax.lm.repository import Repository, is_passing
from bsf_jax.lm.weights import check_nothing_alters

_POSITIONS_A_PASS = 8192  # the GPUs that share a model take turns, so a pass must fit on one
_TO_USE_THE_CPU = "To run it on the CPU, slowly, give --backend torch, or set data.backend."


class _FarEnough(Exception):
    """Ends a forward pass once the last layer that is wanted has run."""


class TorchModel(LanguageModel):
    """All its weights are loaded, over this host's GPUs if it has any."""

    backend = "torch"

    def __init__(self, repository: Repository, dtype: str, may_use_cpu: bool = True):
        """Without `may_use_cpu`, it refuses to run on the CPU of a host that has accelerators."""
        # JAX would take three quarters of each GPU. It reads this when it first looks for its devices.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        super().__init__(repository, dtype, repository.config.get_text_config())
        self._may_use_cpu = may_use_cpu
        if not may_use_cpu and not self._has_accelerator() and jax.default_backend() != "cpu":
            raise BsfError(
                f"{repository.name} needs PyTorch, and this PyTorch cannot use the host's "
                f"{jax.default_backend().upper()}s. {_TO_USE_THE_CPU}"
            )

    def cost(self, layer: int, devices: int, context_length: int = 128) -> tuple[int, int]:
        with torch.device("meta"):
            model = self._auto_class.from_config(self.repository.config, trust_remote_code=self.repository.is_trusted)
        used = sum(weight.numel() for block in self._blocks_of(model)[: layer + 1] for weight in block.parameters())
        attention = (layer + 1) * self.width * context_length  # as if heads filled the width, and saw half the keys
        return model.num_parameters() * getattr(torch, self.dtype).itemsize // devices, 2 * (used + attention)

    def working_bytes(self, positions_per_device: int, context_length: int) -> int:
        """A rough figure, from a typical block: a few residuals, and three arrays of its MLP's width."""
        mlp_width = np.max(getattr(self.config, "intermediate_size", None) or 4 * self.width)
        positions = max(context_length, _POSITIONS_A_PASS)
        return positions * (4 * self.width + 3 * int(mlp_width)) * getattr(torch, self.dtype).itemsize

    def image_residuals(self, pixels: Float[np.ndarray, "n 3 H W"], layers: Sequence[int]) -> list[np.ndarray]:
        """[n, T, d] for each layer. The patches come last, after any class and register tokens."""
        inputs = {"pixel_values": torch.from_numpy(pixels).to(self._model.device, self._model.dtype)}
        return self._capture(inputs, layers)

    def _residuals(self, tokens: Tokens, layers: Sequence[int]) -> list[Any]:
        return self._capture(self._inputs(tokens), layers)

    def _packed_residuals(self, ids: np.ndarray, positions: np.ndarray, layers: Sequence[int]) -> list[Any]:
        """Gives each window a row of its own, since not every model can keep the windows of a row apart."""
        found = [np.zeros((ids.size, self.width), np.float32) for _ in layers]
        for slots, mask in _unpacked(positions.ravel()):
            residuals = self._residuals(Tokens(ids.ravel()[slots], mask), layers)
            for whole, residual in zip(found, residuals, strict=True):
                whole[slots[mask]] = residual[mask]
        return [whole.reshape(*ids.shape, self.width) for whole in found]

    def _logits(self, tokens: Tokens, replace: tuple[int, np.ndarray] | None) -> Any:
        self._check_predicts()
        with self._hooked({replace[0]: lambda _: replace[1]} if replace else {}):
            return self._model(**self._inputs(tokens)).logits.float().cpu().numpy()

    def _generate(self, prompts: Tokens, tokens: int, edit: Edit | None, temperature: float, seed: int) -> np.ndarray:
        self._check_predicts()
        model, seen = self._model, list[Any]()
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
        # The model's own would bring its penalties and its sampling with it.
        model.generation_config = transformers.GenerationConfig(
            max_new_tokens=tokens, eos_token_id=self.end_tokens or None, pad_token_id=0, **sampling
        )
        hooks = {edit.layer: lambda residual: edit.function(residual, seen[-1].cpu().numpy())} if edit else {}
        watcher = model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        with watcher, self._hooked(hooks), torch.random.fork_rng():
            torch.manual_seed(seed)
            ids, mask = (torch.from_numpy(array).long().to(model.device) for array in prompts)
            return model.generate(input_ids=ids, attention_mask=mask)[:, ids.shape[1] :].cpu().numpy()

    def _capture(self, inputs: dict[str, Any], layers: Sequence[int]) -> list[np.ndarray]:
        found = {}

        def keep(layer: int, residual: np.ndarray) -> None:
            found[layer] = residual
            if layer == max(layers):
                raise _FarEnough

        with self._hooked({layer: functools.partial(keep, layer) for layer in layers}), contextlib.suppress(_FarEnough):
            self._model(**inputs)
        return [found[layer] for layer in layers]

    def _inputs(self, tokens: Tokens) -> dict[str, Any]:
        inputs = {"input_ids": tokens.ids, "attention_mask": tokens.mask}
        # Only left padding needs positions. Otherwise the model's own are right, even where they do not start at 0.
        if not tokens.mask[:, 0].all() and "position_ids" in inspect.signature(self._model.forward).parameters:
            inputs["position_ids"] = np.maximum(tokens.positions, 0)
        return {name: torch.from_numpy(array).long().to(self._model.device) for name, array in inputs.items()}

    @contextlib.contextmanager
    def _hooked(self, functions: dict[int, Callable[[np.ndarray], Any]]) -> Iterator[None]:
        """Each function gets what leaves its layer, and may return something to take its place."""

        def hook(function: Callable[[np.ndarray], Any], block: Any, inputs: Any, output: Any) -> Any:
            residual = output if isinstance(output, torch.Tensor) else output[0]
            if residual.ndim != 3 or residual.shape[2] != self.width:
                raise BsfError(f"The blocks of {self.repository.name} give {tuple(residual.shape)}, not [n, T, d].")
            if (changed := function(residual.to("cpu", torch.float32, copy=True).numpy())) is None:
                return None
            changed = torch.tensor(np.asarray(changed)).to(residual)
            return changed if residual is output else (changed, *output[1:])

        with contextlib.ExitStack() as hooks, torch.inference_mode():
            for layer, function in functions.items():
                block = self._blocks_of(self._model)[layer]
                hooks.enter_context(block.register_forward_hook(functools.partial(hook, function)))
            yield

    def _blocks_of(self, model: Any) -> Any:
        """The first list of as many modules as there are layers. A vision tower's list may be as long."""
        stack = model.get_decoder() if self.predicts else model
        for module in stack.modules():
            if isinstance(module, torch.nn.ModuleList) and len(module) == self.num_layers:
                return module
        raise BsfError(f"{self.repository.name} has no list of {self.num_layers} blocks.")

    def _knows_quantization(self) -> bool:
        """transformers skips a quantization that config.json does not declare, or that it does not know."""
        for config in (self.repository.config, self.config):
            if declared := getattr(config, "quantization_config", None):
                with contextlib.suppress(ValueError):  # it names no method
                    return AutoHfQuantizer.supports_quant_method(declared)
        return False

    def _has_accelerator(self) -> bool:
        return torch.cuda.is_available()

    def _check_predicts(self) -> None:
        if not self.predicts:
            raise BsfError(f"{self.repository.name} does not predict the next token.")

    @property
    def predicts(self) -> bool:
        return self._auto_class is not transformers.AutoModel

    @functools.cached_property
    def _auto_class(self) -> Any:
        config = self.repository.config
        if not any(map(str(config.architectures).__contains__, ("CausalLM", "LMHead", "ConditionalGeneration"))):
            return transformers.AutoModel
        if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModel if config.is_encoder_decoder else transformers.AutoModelForCausalLM

    @functools.cached_property
    def _model(self) -> Any:
        options = {"device_map": "auto"} if torch.cuda.is_available() else {}
        if getattr(self.config, "attn_logit_softcapping", None):  # the default attention leaves the cap out
            options["attn_implementation"] = "eager"
        folder = self.repository.with_weights()
        is_quantized = self._knows_quantization()
        if not is_quantized:
            self.repository.check_types()
        try:
            model, report = self._auto_class.from_pretrained(
                folder,
                dtype=getattr(torch, self.dtype),
                use_safetensors=True,
                trust_remote_code=self.repository.is_trusted,
                output_loading_info=True,
                **options,
            )
        except (OSError, ValueError, ImportError) as error:
            if is_passing(error):
                raise
            raise BsfError(f"Cannot load {self.repository.name}: {cause_of(error)}") from error
        if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):  # they would be random
            raise BsfError(f"The weights of {self.repository.name} have no tensor {missing[0]}.")
        if not is_quantized:
            # A checkpoint and the model may differ in whether their names have the base model's prefix.
            used, ignored = (
                [name.removeprefix(f"{model.base_model_prefix}.") for name in names]
                for names in (model.state_dict(), report["unexpected_keys"])
            )
            check_nothing_alters(self.repository.name, used, ignored)
        places = set(getattr(model, "hf_device_map", {}).values())
        if not self._may_use_cpu and places & {"cpu", "disk"}:
            raise BsfError(
                f"{self.repository.name} does not fit in the free memory of this host's GPUs. If JAX holds it, "
                f"set XLA_PYTHON_CLIENT_PREALLOCATE=false. {_TO_USE_THE_CPU}"
            )
        return (model.get_encoder() if self.repository.config.is_encoder_decoder else model).eval()


def _unpacked(positions: Int[np.ndarray, " N"]) -> Iterator[tuple[Int[np.ndarray, "n T"], Bool[np.ndarray, "n T"]]]:
    """Yields passes with one window a row, longest first: where each token lies in `positions`, and the mask."""
    starts = np.flatnonzero(positions == 0)
    lengths = np.bincount(np.cumsum(positions == 0)[positions >= 0] - 1)
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        longest = lengths[waiting[0]]
        windows = waiting[: max(1, _POSITIONS_A_PASS // longest)]
        windows = windows[2 * lengths[windows] >= longest]  # shorter ones would be mostly padding
        mask = np.arange(longest) < lengths[windows, None]
        yield starts[windows, None] + np.where(mask, np.arange(longest), 0), mask
        waiting = waiting[len(windows) :]

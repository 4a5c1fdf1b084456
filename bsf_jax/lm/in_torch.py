"""The PyTorch back end, for any other Hugging Face model. Hooks on its modules read and replace activations."""

import contextlib
import functools
import importlib.util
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
from bsf_jax.lm.model import Edit, Gradient, LanguageModel, Prompts, Replacement, Targets
from bsf_jax.lm.repository import Repository, is_passing
from bsf_jax.lm.weights import check_nothing_alters
from bsf_jax.torch.sites import (
    StopForward,
    check_chained,
    check_layer,
    find_layers,
    find_sublayers,
    hook_output,
    some_tokens,
)

_POSITIONS_A_PASS = 8192  # the GPUs that share a model take turns, so a pass must fit on one
_TO_USE_THE_CPU = "To run it on the CPU, slowly, give --backend torch, or set data.backend."
_PADDING_TOLERANCE = {"float32": 1e-3, "bfloat16": 3e-2}  # for the relative change of a token, from rounding alone
_LARGE = 1024  # the size of the inputs that test a norm, so that its epsilon does not matter
_NORM_TOLERANCE = 0.03  # for the relative error of the logit lens, which bfloat16 alone makes 0.005


class TorchModel(LanguageModel):
    """A model that runs in transformers. All its weights are loaded on first use, over this host's GPUs if any."""

    backend = "torch"

    def __init__(self, repository: Repository, dtype: str, may_use_cpu: bool = True):
        """Without `may_use_cpu`, it refuses to run on the CPU of a host that has accelerators."""
        # JAX would take three quarters of each GPU. It reads this when it first looks for its devices.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        super().__init__(repository, dtype)
        if repository.adapter_files and not importlib.util.find_spec("peft"):  # transformers would leave it out
            raise BsfError(
                f"{repository.name} has an adapter beside its weights. Install peft to apply it, "
                "or delete adapter_config.json if it is already merged into them."
            )
        self._may_use_cpu = may_use_cpu
        self._modules: dict[tuple[int, str], Any] = {}  # by layer and site
        if not may_use_cpu and not self._has_accelerator() and jax.default_backend() != "cpu":
            raise BsfError(
                f"{repository.name} needs PyTorch, and this PyTorch cannot use the host's "
                f"{jax.default_backend().upper()}s. {_TO_USE_THE_CPU}"
            )

    def cost(self, layer: int, devices: int, context_length: int = 128) -> tuple[int, int]:
        """See `LanguageModel.cost`. The weights of all layers count, since all are loaded."""
        with torch.device("meta"):
            model = self._auto_class.from_config(self.repository.config, trust_remote_code=self.repository.is_trusted)
        used = sum(weight.numel() for weight in find_layers(model)[: layer + 1].parameters())
        attention = (layer + 1) * self.width * context_length  # as if heads filled the width, and saw half the keys
        return model.num_parameters() * getattr(torch, self.dtype).itemsize // devices, 2 * (used + attention)

    def working_bytes(self, positions_per_device: int, context_length: int) -> int:
        """Returns a rough figure, from a typical layer: a few residuals, and three arrays of its MLP's width."""
        mlp_width = np.max(getattr(self.config, "intermediate_size", None) or 4 * self.width)
        positions = max(context_length, _POSITIONS_A_PASS)
        return positions * (4 * self.width + 3 * int(mlp_width)) * getattr(torch, self.dtype).itemsize

    def image_activations(
        self, pixels: Float[np.ndarray, "n 3 H W"], layers: Sequence[int], site: str = "residual"
    ) -> list[Float[np.ndarray, "n T d"]]:
        """Returns each layer's activations for some images. The patches come after any class and register tokens."""
        inputs = {"pixel_values": torch.from_numpy(pixels).to(self._model.device, self._model.dtype)}
        return self._capture(inputs, layers, site)

    def _activations(self, tokens: Prompts, layers: Sequence[int], site: str) -> list[Any]:
        return self._capture(self._inputs(tokens), layers, site)

    def _packed_activations(
        self, ids: np.ndarray, positions: np.ndarray, layers: Sequence[int], site: str
    ) -> list[Any]:
        """Gives each window a row of its own, since not every model can keep the windows of a row apart."""
        found = [np.zeros((ids.size, self.width), np.float32) for _ in layers]
        for slots, mask in _unpacked(positions.ravel(), may_pad=self._ignores_padding):
            captured = self._activations(Prompts(ids.ravel()[slots], mask), layers, site)
            for whole, activations in zip(found, captured, strict=True):
                whole[slots[mask]] = activations[mask]
        return [whole.reshape(*ids.shape, self.width) for whole in found]

    def _logits(self, tokens: Prompts, replacement: Replacement | None) -> Any:
        inputs = self._inputs(tokens)
        with contextlib.ExitStack() as hooks, torch.no_grad():
            if replacement:
                layer, site, activations = replacement
                hooks.enter_context(self._hook(layer, site, inputs, lambda _: torch.tensor(activations)))
            return _to_numpy(self._model(**inputs).logits)

    def _next_logits(self, tokens: Prompts, replacement: Replacement | None) -> np.ndarray:
        return self._logits(tokens, replacement)[np.arange(len(tokens.ids)), tokens.last]

    def _gradient(self, tokens: Prompts, targets: Targets, layer: int, site: str, at: np.ndarray | None) -> Gradient:
        inputs = self._inputs(tokens)
        leaves = []

        def start_graph(activations: torch.Tensor) -> torch.Tensor:
            leaf = activations.to(torch.float32, copy=True) if at is None else torch.tensor(at)
            leaves.append(leaf.requires_grad_())
            return leaf.clone()  # a layer may go on to change it in place

        with self._hook(layer, site, inputs, start_graph), torch.enable_grad():
            logits = self._model(**inputs, use_cache=False).logits
            rows = np.arange(len(logits))
            of_targets = logits[rows, tokens.last].float().log_softmax(-1)[rows[:, None], targets.ids]
            log_probability = (of_targets * torch.tensor(targets.weights).to(of_targets)).sum(1)
            (gradient,) = torch.autograd.grad(log_probability.sum(), leaves)
        return Gradient(_to_numpy(leaves[0]), _to_numpy(gradient), _to_numpy(log_probability))

    def _generate(self, prompts: Prompts, tokens: int, edit: Edit | None, temperature: float, seed: int) -> np.ndarray:
        model = self._model
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
        # The model's own config would bring its penalties and its sampling with it.
        model.generation_config = transformers.GenerationConfig(
            max_new_tokens=tokens, eos_token_id=self.end_tokens or None, pad_token_id=0, **sampling
        )
        inputs = self._inputs(prompts)
        with contextlib.ExitStack() as hooks, torch.no_grad(), torch.random.fork_rng():
            if edit:
                hooks.enter_context(self._editing(edit, inputs))
            torch.manual_seed(seed)
            whole = model.generate(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        return whole[:, prompts.ids.shape[1] :].cpu().numpy()

    def _head_and_final_norm(self) -> tuple[np.ndarray, np.ndarray, bool]:
        """Reads the gain from what reaches the head when chosen vectors leave the last layer, and checks it on another.

        So it does not matter which module is the final norm, or how that stores its gain.
        """
        # These have mean 0 and variance 1, so only the gain changes them.
        signs = np.resize(np.array([1, -1], np.float32), self.width)
        other = np.random.default_rng(0).standard_normal(self.width, np.float32) + 1
        head = self._model.get_output_embeddings()
        seen = self._seen_by(head, _LARGE * np.stack([0 * signs, signs**2, signs, other]))
        if seen and seen[0].shape[1] == self.width:
            (of_zeros, of_ones, of_signs, _), logits = seen
            rows = _to_numpy(head.weight)
            gain = (of_signs - of_zeros) * signs
            centres = np.allclose(of_ones, of_zeros, atol=1e-3)
            expected = rows @ (gain * (other - centres * other.mean()))
            if np.linalg.norm(_unit(logits[3] - logits[0]) - _unit(expected)) < _NORM_TOLERANCE:
                return rows, gain, centres
        raise BsfError(f"{self.repository.name} has no logit lens: it does not end in a norm and one matrix.")

    def _seen_by(self, head: Any, residuals: Float[np.ndarray, "T d"]) -> list[np.ndarray]:
        """Returns the head's input and its output when these leave the last layer, or nothing if it is not called."""
        seen: list[np.ndarray] = []

        def keep(_module: Any, arguments: Any, output: torch.Tensor) -> None:
            seen[:] = [_to_numpy(tensor).reshape(len(residuals), -1) for tensor in (arguments[0], output)]

        if isinstance(getattr(head, "weight", None), torch.Tensor):
            tokens = Prompts(np.ones((1, len(residuals)), np.int32), np.ones((1, len(residuals)), bool))
            with head.register_forward_hook(keep):
                self._logits(tokens, Replacement(self.num_layers - 1, "residual", residuals[None]))
        return seen

    @contextlib.contextmanager
    def _editing(self, edit: Edit, inputs: dict[str, Any]) -> Iterator[None]:
        """Applies an edit in every pass, with the token ids of that pass."""
        ids = []

        def keep_ids(_module: Any, arguments: Any) -> None:
            ids.append(arguments[0].cpu().numpy())

        def apply(activations: torch.Tensor) -> torch.Tensor:
            return torch.tensor(edit.apply(_to_numpy(activations), ids[-1]))

        embedding = self._model.get_input_embeddings()
        with self._hook(edit.layer, edit.site, inputs, apply), embedding.register_forward_pre_hook(keep_ids):
            yield

    def _capture(self, inputs: dict[str, Any], layers: Sequence[int], site: str) -> list[np.ndarray]:
        found = {}

        def keep(layer: int, activations: torch.Tensor) -> None:
            found[layer] = _to_numpy(activations)
            if layer == max(layers):
                raise StopForward

        with contextlib.ExitStack() as hooks, contextlib.suppress(StopForward), torch.no_grad():
            for layer in sorted(layers, reverse=True):  # finding a sublayer runs the layers before it, still unhooked
                hooks.enter_context(self._hook(layer, site, inputs, functools.partial(keep, layer)))
            self._model(**inputs)
        return [found[layer] for layer in layers]

    def _hook(
        self, layer: int, site: str, inputs: dict[str, Any], function: Callable[[torch.Tensor], torch.Tensor | None]
    ) -> Any:
        """Calls `function` on the activations [n, T, d] at a site. It may return others to take their place.

        `inputs` are those of the coming pass. Returns the hook's handle.
        """
        count = len(next(iter(inputs.values())))
        module = self._module_at(layer, site, inputs)

        def with_three_axes(output: torch.Tensor) -> torch.Tensor | None:
            changed = function(output.reshape(count, -1, self.width))
            return None if changed is None else changed.to(output).reshape(output.shape)

        return hook_output(module, with_three_axes)

    def _module_at(self, layer: int, site: str, inputs: dict[str, Any]) -> Any:
        """Finds a site by running the model on some tokens, or on the first image of `inputs`."""
        if (layer, site) not in self._modules:
            layers = find_layers(self._whole_model)
            is_text = "input_ids" in inputs
            ids = some_tokens(self.vocabulary_size).to(self._model.device)
            sample = (
                {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
                if is_text
                else {"pixel_values": inputs["pixel_values"][:1]}
            )
            run_model = functools.partial(self._model, **sample)
            check_layer(layers[layer], run_model, self.width, tokens=ids.numel() if is_text else None)
            if not self._modules:
                check_chained(layers, run_model)
            found = {"residual": layers[layer]} if site == "residual" else find_sublayers(layers[layer], run_model)
            self._modules |= {(layer, name): module for name, module in found.items()}
        return self._modules[layer, site]

    @functools.cached_property
    def _ignores_padding(self) -> bool:
        """Whether the mask hides padding wholly. It does not from a convolution that looks ahead, for one."""
        layers = [min(1, self.num_layers - 1)]
        ids = some_tokens(self.vocabulary_size).numpy()
        (alone,) = self._activations(Prompts(ids[:, :4], np.ones((1, 4), bool)), layers, "residual")
        (padded,) = self._activations(Prompts(ids, np.arange(ids.size)[None] < 4), layers, "residual")
        errors = np.linalg.norm(padded[:, :4] - alone, axis=-1) / np.linalg.norm(alone, axis=-1)
        return errors.max() < _PADDING_TOLERANCE[self.dtype]

    def _inputs(self, tokens: Prompts) -> dict[str, Any]:
        inputs = {"input_ids": tokens.ids, "attention_mask": tokens.mask}
        # Only left padding needs positions. Otherwise the model's own are right, even where they do not start at 0.
        if not tokens.mask[:, 0].all() and "position_ids" in inspect.signature(self._model.forward).parameters:
            inputs["position_ids"] = np.maximum(tokens.positions, 0)
        return {name: torch.from_numpy(array).long().to(self._model.device) for name, array in inputs.items()}

    def _knows_quantization(self) -> bool:
        """transformers skips a quantization that config.json does not declare, or that it does not know."""
        for config in (self.repository.config, self.config):
            if declared := getattr(config, "quantization_config", None):
                with contextlib.suppress(ValueError):  # it names no method
                    return AutoHfQuantizer.supports_quant_method(declared)
        return False

    def _has_accelerator(self) -> bool:
        return torch.cuda.is_available()

    @property
    def _has_head(self) -> bool:
        """Of an encoder-decoder only the encoder is run, and a model of speech has no class that continues a text."""
        config = self.repository.config
        continues_text = self._reads_images or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        has_own_code = self.repository.is_trusted and "AutoModelForCausalLM" in getattr(config, "auto_map", ())
        return super()._has_head and (continues_text or has_own_code) and not config.is_encoder_decoder

    @property
    def _reads_images(self) -> bool:
        return type(self.repository.config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    @property
    def _auto_class(self) -> Any:
        if not self._has_head:
            return transformers.AutoModel
        return transformers.AutoModelForImageTextToText if self._reads_images else transformers.AutoModelForCausalLM

    @property
    def _model(self) -> Any:
        """The part that is run."""
        return self._whole_model.get_encoder() if self.repository.config.is_encoder_decoder else self._whole_model

    @functools.cached_property
    def _whole_model(self) -> Any:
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
        return model.eval().requires_grad_(False)


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float32, copy=True).numpy()


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)


def _unpacked(
    positions: Int[np.ndarray, " N"], may_pad: bool
) -> Iterator[tuple[Int[np.ndarray, "n T"], Bool[np.ndarray, "n T"]]]:
    """Yields passes with one window a row, longest first: where each token lies in `positions`, and the mask."""
    starts = np.flatnonzero(positions == 0)
    lengths = np.bincount(np.cumsum(positions == 0)[positions >= 0] - 1)
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        longest = lengths[waiting[0]]
        windows = waiting[: max(1, _POSITIONS_A_PASS // longest)]
        shortest = longest / 2 if may_pad else longest  # shorter ones would be mostly padding
        windows = windows[lengths[windows] >= shortest]
        mask = np.arange(longest) < lengths[windows, None]
        yield starts[windows, None] + np.where(mask, np.arange(longest), 0), mask
        waiting = waiting[len(windows) :]

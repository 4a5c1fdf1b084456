"""The PyTorch back end, for any other Hugging Face model. Hooks on its modules read and replace activations."""

import contextlib
import functools
import importlib.util
import inspect
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
import transformers
from jaxtyping import Bool, Float, Int
from transformers.quantizers import AutoHfQuantizer

from bsf_jax.errors import BsfError, cause_of
from bsf_jax.lm.model import LanguageModel
from bsf_jax.lm.reads_and_edits import (
    LOGITS,
    NEXT_LOGITS,
    AnyEdit,
    Cotangent,
    Edit,
    Output,
    PulledBack,
    Read,
    Tokens,
    cotangent_at,
)
from bsf_jax.lm.repository import Repository, is_passing
from bsf_jax.lm.weights import check_nothing_alters
from bsf_jax.place import Place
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
        self._modules: dict[Place, Any] = {}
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

    def run_images(
        self, pixels: Float[np.ndarray, "n 3 H W"], reads: Sequence[Place]
    ) -> list[Float[np.ndarray, "n T d"]]:
        """Like `run`, for images. The patches come after any class and register tokens."""
        inputs = {"pixel_values": torch.from_numpy(pixels).to(self._model.device, self._model.dtype)}
        with torch.no_grad():
            found = self._forward(inputs, reads)
        return [found[place].numpy() for place in reads]

    def _run(self, tokens: Tokens, reads: Collection[Read], edits: Sequence[AnyEdit]) -> dict[Read, Any]:
        if edits or any(isinstance(read, Output) for read in reads):
            return self._run_rows(tokens, reads, edits)
        # Each window gets a row of its own, since not every model can keep the windows of a row apart.
        found = {read: np.zeros((tokens.ids.size, self.width), np.float32) for read in reads}
        for slots, mask in _unpacked(tokens.positions.ravel(), may_pad=self._ignores_padding):
            windows = Tokens.from_mask(tokens.ids.ravel()[slots], mask)
            for read, activations in self._run_rows(windows, reads).items():
                found[read][slots[mask]] = activations[mask]
        return {read: array.reshape(*tokens.ids.shape, self.width) for read, array in found.items()}

    def _run_rows(
        self, tokens: Tokens, reads: Collection[Read], edits: Sequence[AnyEdit] = ()
    ) -> dict[Read, np.ndarray]:
        """Runs rows of one window each, in one pass."""
        with torch.no_grad():
            return {read: value.numpy() for read, value in self._forward(self._inputs(tokens), reads, edits).items()}

    def _pull_back(
        self, tokens: Tokens, cotangents: Mapping[Read, Cotangent], reads: Collection[Place], edits: Sequence[AnyEdit]
    ) -> PulledBack:
        with torch.enable_grad():
            found = self._forward(self._inputs(tokens) | {"use_cache": False}, {*reads, *cotangents}, edits)
        values = {read: _to_numpy(value) for read, value in found.items()}
        gradients = torch.autograd.grad(
            outputs=[found[read] for read in cotangents],
            inputs=[found[place] for place in reads],
            grad_outputs=[torch.tensor(cotangent_at(values[read], given)) for read, given in cotangents.items()],
            materialize_grads=True,
        )
        return PulledBack(values, dict(zip(reads, map(_to_numpy, gradients), strict=True)))

    def _generate(
        self, prompts: Tokens, count: int, edits: Sequence[Edit], temperature: float, seed: int
    ) -> Int[np.ndarray, "n new"]:
        model = self._model
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {}
        # The model's own config would bring its penalties and its sampling with it.
        model.generation_config = transformers.GenerationConfig(
            max_new_tokens=count, eos_token_id=self.end_tokens or None, pad_token_id=0, **sampling
        )
        inputs = self._inputs(prompts)
        ids: list[torch.Tensor] = []  # of each pass so far

        def edit(place: Place, activations: torch.Tensor) -> torch.Tensor:
            return _edited(activations, place, edits, ids[-1])

        with (
            self._hooked({edit.place for edit in edits}, inputs, edit),
            model.get_input_embeddings().register_forward_pre_hook(lambda _, arguments: ids.append(arguments[0])),
            torch.no_grad(),
            torch.random.fork_rng(),
        ):
            torch.manual_seed(seed)
            whole = model.generate(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"])
        return whole[:, prompts.ids.shape[1] :].cpu().numpy()

    def _forward(
        self, inputs: dict[str, Any], reads: Collection[Read], edits: Sequence[AnyEdit] = ()
    ) -> dict[Read, torch.Tensor]:
        """Runs the model as far as the last read, and returns the values at the reads, in float32 on the CPU.

        If gradients are enabled, the rest of the model is computed from those very tensors.
        """
        found: dict[Read, torch.Tensor] = {}
        edited_places = {edit.place for edit in edits}

        def visit(place: Place, activations: torch.Tensor) -> torch.Tensor | None:
            x = activations.to("cpu", torch.float32, copy=True)
            if place in edited_places:
                x = _edited(x, place, edits, inputs["input_ids"])
            if place in reads:
                found[place] = x.requires_grad_() if torch.is_grad_enabled() else x
            if found.keys() == set(reads):
                raise StopForward
            # It is copied, since a layer may go on to change it in place.
            return x.clone() if place in edited_places or x.requires_grad else None

        places = edited_places | {read for read in reads if isinstance(read, Place)}
        with self._hooked(places, inputs, visit), contextlib.suppress(StopForward):
            logits = self._model(**inputs).logits
            if LOGITS in reads:
                found[LOGITS] = logits.to("cpu", torch.float32)
            if NEXT_LOGITS in reads:
                last = inputs["attention_mask"].cumsum(1).argmax(1).cpu()
                found[NEXT_LOGITS] = logits[torch.arange(len(last)), last].to("cpu", torch.float32)
        return found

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
            with head.register_forward_hook(keep):
                self.logits(np.ones((1, len(residuals)), np.int32), replace=(self.num_layers - 1, residuals[None]))
        return seen

    @contextlib.contextmanager
    def _hooked(
        self,
        places: Collection[Place],
        inputs: dict[str, Any],
        function: Callable[[Place, torch.Tensor], torch.Tensor | None],
    ) -> Iterator[None]:
        """Calls `function` on each place and its activations [n, T, d]. It may return others to take their place.

        `inputs` are those of the coming pass.
        """
        count = len(next(iter(inputs.values())))
        modules = {place: self._module_at(place, inputs) for place in places}  # this runs the model, so it comes first

        def with_three_axes(place: Place, output: torch.Tensor) -> torch.Tensor | None:
            changed = function(place, output.reshape(count, -1, self.width))
            return None if changed is None else changed.to(output).reshape(output.shape)

        with contextlib.ExitStack() as hooks:
            for place, module in modules.items():
                hooks.enter_context(hook_output(module, functools.partial(with_three_axes, place)))
            yield

    def _module_at(self, place: Place, inputs: dict[str, Any]) -> Any:
        """Finds a site by running the model on some tokens, or on the first image of `inputs`."""
        if place not in self._modules:
            layer, site = place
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
            self._modules |= {Place(layer, name): module for name, module in found.items()}
        return self._modules[place]

    @functools.cached_property
    def _ignores_padding(self) -> bool:
        """Whether the mask hides padding wholly. It does not from a convolution that looks ahead, for one."""
        place = Place(min(1, self.num_layers - 1))
        ids = some_tokens(self.vocabulary_size).numpy()
        alone = self._run_rows(Tokens.from_mask(ids[:, :4]), [place])[place]
        padded = self._run_rows(Tokens.from_mask(ids, np.arange(ids.size)[None] < 4), [place])[place]
        errors = np.linalg.norm(padded[:, :4] - alone, axis=-1) / np.linalg.norm(alone, axis=-1)
        return errors.max() < _PADDING_TOLERANCE[self.dtype]

    def _inputs(self, tokens: Tokens) -> dict[str, Any]:
        mask = tokens.positions >= 0
        inputs = {"input_ids": tokens.ids, "attention_mask": mask}
        # Only left padding needs positions. Otherwise the model's own are right, even where they do not start at 0.
        if not mask[:, 0].all() and "position_ids" in inspect.signature(self._model.forward).parameters:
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


def _edited(x: torch.Tensor, place: Place, edits: Sequence[AnyEdit], token_ids: torch.Tensor) -> torch.Tensor:
    """Returns the activations at a place after its edits. A gradient passes through them unchanged."""
    values: Any = _to_numpy(x)
    for edit in edits:
        if edit.place == place:
            values = edit.apply(values, token_ids.cpu().numpy()) if isinstance(edit, Edit) else edit.activations
            values = np.array(values, np.float32)
    edited = torch.from_numpy(values)
    return edited + (x - x.detach()) if x.requires_grad else edited


def _to_numpy(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().to("cpu", torch.float32, copy=True).numpy()


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)


def _unpacked(
    positions: Int[np.ndarray, " N"], may_pad: bool
) -> Iterator[tuple[Int[np.ndarray, "n T"], Bool[np.ndarray, "n T"]]]:
    """Yields passes with one window a row, longest first: where each token lies in `positions`, and the mask."""
    slots = np.flatnonzero(positions >= 0)
    starts = np.flatnonzero(positions[slots] == 0)
    lengths = np.diff(starts, append=len(slots))
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        longest = lengths[waiting[0]]
        windows = waiting[: max(1, _POSITIONS_A_PASS // longest)]
        shortest = longest / 2 if may_pad else longest  # shorter ones would be mostly padding
        windows = windows[lengths[windows] >= shortest]
        mask = np.arange(longest) < lengths[windows, None]
        yield slots[starts[windows, None] + np.where(mask, np.arange(longest), 0)], mask
        waiting = waiting[len(windows) :]

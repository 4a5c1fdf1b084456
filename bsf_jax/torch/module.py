"""A dictionary of any kind as a PyTorch module. It encodes by the same `bsf_jax.kinds.Rule` as NumPy does."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from bsf_jax.analysis.dictionary import load_dictionary
from bsf_jax.codes import Codes
from bsf_jax.errors import BsfError
from bsf_jax.formats.dictionary import DictionaryRecord
from bsf_jax.formats.paths import PathLike
from bsf_jax.formats.site import Delimiters

_WORKING_FLOATS = 2**25  # the most codes that exist at once, for tokens times latents: 128 MiB in float32

CodeEdit = Callable[[Codes], Codes]


class DictionaryModule(torch.nn.Module):
    """A dictionary of any kind. Calling it on raw activations [..., d] gives their reconstruction.

    Gradients flow to the activations, through the blocks that were chosen. The weights are frozen until you call
    `requires_grad_()`. It computes in its weights' type, on their device, and returns the input's type and device.

    Attributes:
        reads: Where in a model its input comes from, or None if that is unknown. `site` is the same.
        writes: Where its output belongs.
        k: How many blocks are active for a token, or None where thresholds decide.
    """

    def __init__(self, dictionary: DictionaryRecord):
        super().__init__()
        self.kind = dictionary.kind
        self.rule = dictionary.rule
        self.site = self.reads = dictionary.reads
        self.writes = dictionary.writes
        self.k = dictionary.k
        self.max_norm = float(dictionary.normalization.max_norm)
        self.frames = _frozen(dictionary.frames)
        self.gain = _frozen(dictionary.gain)
        self.encoder = _frozen(dictionary.encoder)  # None where the frames encode
        self.bias = _frozen(dictionary.bias)
        self.threshold = _frozen(dictionary.threshold)
        self.register_buffer("mean", torch.tensor(dictionary.normalization.mean))
        self.register_buffer("scale", torch.tensor(dictionary.normalization.scale))
        self.register_buffer("output_mean", torch.tensor(dictionary.output_normalization.mean), persistent=False)
        self.register_buffer("output_scale", torch.tensor(dictionary.output_normalization.scale), persistent=False)

    def extra_repr(self) -> str:
        """Returns what `print` shows of the module."""
        num_blocks, size, width = self.frames.shape
        return f"{self.kind}, G={num_blocks}, b={size}, d={width}, k={self.k}"

    def forward(self, x: Float[Tensor, "... d"]) -> Float[Tensor, "... d"]:
        """Returns the reconstruction of every token, even of those that training would have masked."""
        return self.decode(self.encode(x)).to(x)

    def encode(self, x: Float[Tensor, "... d"]) -> Codes:
        """Returns each token's active blocks and coordinates.

        Where thresholds decide, there are as many slots as the busiest token needs.

        Args:
            x: Raw activations, with any leading axes.
        """
        self._check_activations(x)
        rows = x.reshape(-1, x.shape[-1]).to(self.frames)
        codes = Codes.join([self._encode_rows(chunk) for chunk in rows.split(self._rows_at_once)])
        return Codes(*(part.view(*x.shape[:-1], *part.shape[1:]) for part in codes))

    def decode(self, codes: Codes) -> Float[Tensor, "... d"]:
        """Returns the raw activations that the codes stand for, in the module's type and on its device.

        Args:
            codes: What `encode` returned, or a changed copy. A block that appears twice for a token counts twice.
        """
        if not (isinstance(codes, Codes) and all(isinstance(part, Tensor) for part in codes)):
            raise BsfError(
                f"codes must be a Codes of two tensors, not {type_and_shape(codes)}. "
                "NumPy's codes need converting, and an `edit` must return the codes."
            )
        num_blocks, size, width = self.frames.shape
        codes.check(num_blocks, size)
        *leading, slots = codes.blocks.shape
        blocks = codes.blocks.reshape(-1, slots).to(self.frames.device, torch.int64)
        coordinates = codes.coordinates.reshape(-1, slots, size).to(self.frames)
        chunks = zip(blocks.split(self._rows_at_once), coordinates.split(self._rows_at_once), strict=True)
        normalized = torch.cat([self._decode_rows(*chunk) for chunk in chunks])
        return (self.output_mean + normalized / self.output_scale).view(*leading, width)

    def keeps(self, x: Float[Tensor, "... d"]) -> Bool[Tensor, "..."]:
        """Returns the mask that training used: False for tokens of outlying norm, and for rows of zeros."""
        self._check_activations(x)
        norms = x.detach().float().norm(dim=-1)
        return (norms > 0) & (norms <= self.max_norm) & norms.isfinite()

    def splice(
        self,
        x: Float[Tensor, "... T d"],
        where: Bool[Tensor, "... T"] | None = None,
        edit: CodeEdit | None = None,
        keep_error: bool = False,
        target: Float[Tensor, "... T d"] | None = None,
    ) -> Float[Tensor, "... T d"]:
        """Returns the activations, with the reconstruction in place of each token that the dictionary is meant for.

        This is what a hook should return. Tokens that training would have masked always pass through unchanged.

        Args:
            x: Raw activations.
            where: True for the tokens to replace. By default, each sequence is taken for a whole window, and its
                delimiters are left out. For most models that is only the first token, BOS.
            edit: Takes the `Codes` of all the tokens, and returns those to decode in their place.
            keep_error: Add back what the dictionary fails to reconstruct, so that only `edit` changes anything.
            target: The activations to replace, from the place that the dictionary writes. By default they are `x`.
        """
        target = x if target is None else target
        is_replaced = self.keeps(x)
        if where is None:
            if x.ndim < 2:
                raise BsfError(f"Without `where`, x must have shape [..., T, d], not {tuple(x.shape)}.")
            is_replaced &= self._between_delimiters(x.shape[-2]).to(x.device)
        elif isinstance(where, Tensor) and where.shape == is_replaced.shape:
            is_replaced &= where.to(is_replaced)
        else:
            raise BsfError(
                f"`where` must be a tensor of shape {tuple(is_replaced.shape)}, not {type_and_shape(where)}."
            )
        is_replaced = is_replaced[..., None]
        codes = self.encode(torch.where(is_replaced, x, 0))  # padding may hold NaN, which would reach the gradients
        edited = codes
        if edit:  # it gets a copy, which it may change in place
            edited = edit(Codes(codes.blocks.clone(), codes.coordinates.clone()))
        replacement = self.decode(edited)
        if keep_error:
            replacement = target + (replacement - self.decode(codes)).to(target.device)
        return torch.where(is_replaced, replacement.to(target), target)

    def _between_delimiters(self, length: int) -> Bool[Tensor, " T"]:
        delimiters = self.site and self.site.delimiters
        opening, closing = map(len, delimiters) if isinstance(delimiters, Delimiters) else (1, 0)
        positions = torch.arange(length)
        return (positions >= opening) & (positions < length - closing)

    def _encode_rows(self, x: Float[Tensor, "N d"]) -> Codes:
        encoder = self.frames if self.encoder is None else self.encoder
        normalized = self.scale * (x - self.mean)
        z = (normalized @ encoder.flatten(0, 1).T).unflatten(1, encoder.shape[:2]) * self.gain[:, None]
        if self.bias is not None:
            z = z + self.bias
        precise = z.detach().to(torch.promote_types(z.dtype, torch.float32))  # in bfloat16, many scores would tie
        blocks = self.rule.choose(precise, self.k, self.threshold)
        # Unlike `gather`, indexing does not keep all the blocks' codes for the backward pass.
        return self.rule.codes(blocks, z[torch.arange(len(x))[:, None], blocks], self.threshold)

    def _decode_rows(self, blocks: Int[Tensor, "N k"], coordinates: Float[Tensor, "N k b"]) -> Float[Tensor, "N d"]:
        """Uses a dense matmul, which every device has in every type. Gathering frames would take [N, k, b, d]."""
        tokens = torch.arange(len(blocks), device=blocks.device)[:, None]
        codes = coordinates.new_zeros(len(blocks), *self.frames.shape[:2])
        codes.index_put_((tokens, blocks.clamp(min=0)), coordinates * (blocks >= 0)[..., None], accumulate=True)
        return codes.flatten(1) @ self.frames.flatten(0, 1)

    @property
    def _rows_at_once(self) -> int:
        return max(1, _WORKING_FLOATS // self.frames.shape[:2].numel())

    def _check_activations(self, x: object) -> None:
        width = self.frames.shape[2]
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.shape[-1:] == (width,)):
            raise BsfError(f"x must be a tensor of floats with shape [..., {width}], not {type_and_shape(x)}.")


def load_module(
    dictionary: PathLike | DictionaryRecord, device: Any = "cpu", dtype: Any = torch.float32
) -> DictionaryModule:
    """Opens a dictionary as a PyTorch module.

    Args:
        dictionary: Anything that `load_dictionary` opens, or a dictionary that it has opened.
        device: Where to put the weights.
        dtype: The type to compute in. Keep float32 for a bfloat16 model too, unless memory is short.

    >>> from bsf_jax.analysis import toy_codes
    >>> module = load_module(toy_codes().dictionary)
    >>> x = torch.randn(2, 5, module.frames.shape[2], requires_grad=True)
    >>> module(x).shape == x.shape
    True
    >>> module.encode(x).coordinates.sum().backward()
    """
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise BsfError(f"dtype must be one of PyTorch's types of float, such as torch.float32, not {dtype!r}.")
    if not isinstance(dictionary, DictionaryRecord):
        dictionary = load_dictionary(dictionary)
    return DictionaryModule(dictionary).to(device=device, dtype=dtype)


def _frozen(array: np.ndarray | None) -> Any:
    return None if array is None else torch.nn.Parameter(torch.tensor(array), requires_grad=False)


def type_and_shape(value: object) -> str:
    """Returns what an error message says of an argument that is wrong."""
    return f"{value.dtype} of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"

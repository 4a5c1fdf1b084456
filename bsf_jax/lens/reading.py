"""Reads text through a dictionary: which blocks fire on which token, and where inside them."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float, Int
from tqdm import tqdm

from bsf_jax import left_out
from bsf_jax.analysis import Codes
from bsf_jax.analysis.blocks.axes import BlockAxes
from bsf_jax.analysis.encoded import Firing
from bsf_jax.data.passes import Capacity, pack
from bsf_jax.errors import BsfError
from bsf_jax.formats.windows import edges_of
from bsf_jax.lens import display
from bsf_jax.lens.resources import Resources
from bsf_jax.lens.texts import TextTokens
from bsf_jax.lm import Tokens

_SHOWN_BLOCKS = 4  # for each token
_SHOWN_TOKENS = 256
_PRINTED_TOKENS = 32
_HIGHLIGHTED_TOKENS = 4096
NO_BLOCKS = "masked for an outlying norm, so no block is active there, and the activation counts as error"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Reading:
    """A text, and the blocks that are active on each of its tokens. BOS is not among them.

    Attributes:
        tokens: Each token's text. Joined, they give the text, so one that holds only the start of a character is "".
        token_ids: Each token's id.
        blocks: Each token's active blocks, strongest first. An empty slot holds -1.
        coordinates: The code of each of those blocks.
        kept: False for a token that the mask leaves out, such as an attention sink. The dictionary was not trained on
            such tokens, so all their slots are empty.
        activations: What the model computed at the dictionary's site.
    """

    tokens: list[str]
    token_ids: Int[np.ndarray, " T"]
    blocks: Int[np.ndarray, "T k"]
    coordinates: Float[np.ndarray, "T k b"]
    kept: Bool[np.ndarray, " T"]
    activations: Float[np.ndarray, "T d"]
    _resources: Resources

    @functools.cached_property
    def norms(self) -> Float[np.ndarray, "T k"]:
        """How strongly each active block fires."""
        return np.linalg.norm(self.coordinates, axis=-1)

    @functools.cached_property
    def errors(self) -> Float[np.ndarray, "T d"]:
        """Each activation minus its reconstruction. That of a masked token is only the dictionary's mean."""
        return self.activations - self._resources.dictionary.decode(Codes(self.blocks, self.coordinates))

    def code(self, block: int) -> Float[np.ndarray, "T b"]:
        """Returns one block's code on every token, with zeros where it is not active."""
        return code_of(Codes(self.blocks, self.coordinates), self._resources.block_id(block))

    def highlight(self, block: int) -> "Highlight":
        """Returns the text with one block marked in it. Depth of colour is strength, and hue is direction."""
        return Highlight(self.tokens, self.code(block), int(block), self._resources)

    def __len__(self) -> int:
        return len(self.tokens)

    def __repr__(self) -> str:
        lines = [f"Reading of {len(self):,} tokens. Each has its strongest blocks, with their norms in brackets."]
        for position, token in enumerate(self.tokens[:_PRINTED_TOKENS]):
            blocks = "  ".join(f"{block} ({norm:.1f})" for block, norm in self._strongest(position))
            lines.append(f"{position:>4} {token!r:<16} {blocks if self.kept[position] else 'masked'}")
        if len(self) > _PRINTED_TOKENS:
            lines.append(f"and {len(self) - _PRINTED_TOKENS:,} more tokens")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        rows = [self._strongest(position) for position in range(min(len(self), _SHOWN_TOKENS))]
        labels = {block: self._resources.label(block, 3) for block in {block for row in rows for block, _ in row}}
        largest = max(float(self.norms[: len(rows)].max()), 1e-30)
        return display.html("reading", reading=self, rows=rows, labels=labels, largest=largest)

    def _strongest(self, position: int) -> list[tuple[int, float]]:
        """Returns a token's few strongest blocks, each with its norm."""
        pairs = zip(self.blocks[position].tolist(), self.norms[position].tolist(), strict=True)
        return [(block, norm) for block, norm in pairs if block >= 0][:_SHOWN_BLOCKS]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Highlight:
    """A text, and one block's code on each of its tokens. Its colours are those of the block's own display."""

    tokens: list[str]
    codes: Float[np.ndarray, "T b"]
    block: int
    _resources: Resources

    def __repr__(self) -> str:
        norms = np.linalg.norm(self.codes, axis=1)
        marked = [f"<<{token}>>" if norm else token for token, norm in zip(self.tokens, norms, strict=True)]
        return f"Block {self.block} fires on the tokens in << >>: {''.join(marked[:_HIGHLIGHTED_TOKENS])!r}"

    def _repr_html_(self) -> str:
        fires = int(self.codes.any(1).sum())
        return display.html("highlight", highlight=self, spans=self.spans(), fires=fires)

    def spans(self) -> list[display.Span]:
        """Returns the first few thousand tokens, each with its colour."""
        codes = self.codes[:_HIGHLIGHTED_TOKENS]
        coordinates = codes @ self._resources.dictionary.stretches[self.block]
        active = np.flatnonzero(codes.any(1))
        # Strength and hue are relative to the block's codes in the corpus, or else to those in this text.
        reference = Firing(active, coordinates[active])
        if self._resources.has_examples(self.block):
            reference = self._resources.corpus.firing(self.block)
        strengths = np.linalg.norm(coordinates, axis=1) / reference.norms.max(initial=1e-30)
        hues = np.full(len(codes), display.ORANGE)
        if len(active) and codes.shape[1] > 1:
            hues = display.hues(BlockAxes.of(reference).plane(coordinates))
        notes = [f"code ({', '.join(f'{value:.1f}' for value in code)})" for code in codes]
        return display.spans(self.tokens[: len(codes)], strengths.clip(max=1), hues, notes)


def code_of(codes: Codes, block: int) -> Float[np.ndarray, "N b"]:
    """Returns one block's code on every token, with zeros where it is not active."""
    return (codes.coordinates * (codes.blocks == block)[..., None]).sum(1)


def read(resources: Resources, texts: Sequence[TextTokens], context_length: int) -> list[Reading]:
    """Reads texts as training did: in windows of `context_length` positions, each with its own delimiters."""
    window = context_length - resources.delimiters.positions
    if window < 1:
        raise BsfError(f"context_length must be over {resources.delimiters.positions}, which the delimiters take.")
    lengths = [min(window, len(text.ids) - start) for text in texts for start in range(0, len(text.ids), window)]
    token_ids = np.concatenate([text.ids for text in texts])
    # Unlike in a harvest, a short text gets a small pass, and the activations are not rounded.
    enough = 2 ** (len(token_ids) + len(lengths) * resources.delimiters.positions - 1).bit_length()
    capacity = Capacity.of_this_host()
    capacity = capacity._replace(positions=min(capacity.positions, enough))
    passes = pack(token_ids, np.array(lengths), resources.delimiters, context_length, capacity)
    activations = np.empty((len(token_ids), resources.model.width), np.float32)
    for each in tqdm(passes, desc="Running the model", unit="pass", delay=5, leave=False):
        is_token = each.rows >= 0
        activations[each.rows[is_token]] = resources.activations(Tokens(each.token_ids, each.positions))[is_token]
    return readings_of(resources, texts, activations)


def readings_of(
    resources: Resources, texts: Sequence[TextTokens], activations: Float[np.ndarray, "N d"]
) -> list[Reading]:
    """Encodes the activations of several texts, which lie one after another."""
    codes, kept = resources.encode(activations)
    left_out.report(int((~kept).sum()), "token", NO_BLOCKS)
    edges = edges_of(np.array([len(text.ids) for text in texts]))
    readings = []
    for text, rows in zip(texts, map(slice, edges[:-1], edges[1:]), strict=True):
        arrays = codes.blocks[rows], codes.coordinates[rows], kept[rows], activations[rows]
        readings.append(Reading(text.strings, text.ids, *arrays, resources))
    return readings

"""One block: where it fires in the corpus, and which tokens each direction inside it promotes."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from bsf_jax.analysis.blocks.axes import BlockAxes
from bsf_jax.analysis.device import top_k
from bsf_jax.analysis.encoded import Firing
from bsf_jax.errors import BsfError
from bsf_jax.lens import checks, display
from bsf_jax.lens.reading import Highlight
from bsf_jax.lens.resources import Resources
from bsf_jax.lens.search import find_words
from bsf_jax.report.drawing import as_url
from bsf_jax.report.figures import block_figure

_TOKENS_BEFORE = 16  # in an example
_TOKENS_AFTER = 6
_SECTORS = 8  # of the block's plane; the display gives each a row and an example
_LISTED_TOKENS = 5
_DRAWN_POINTS = 300


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Example(Highlight):
    """A passage of the corpus in which a block fires.

    Attributes:
        tokens: The passage.
        codes: The block's code on each of those tokens.
        position: Which of them the example is about.
        origin: The file and line of its document.
    """

    position: int
    origin: str

    @property
    def code(self) -> Float[np.ndarray, " b"]:
        """The block's code on the token that the example is about."""
        return self.codes[self.position]

    @property
    def norm(self) -> float:
        """How strongly the block fires on that token."""
        return float(np.linalg.norm(self.code))


@dataclasses.dataclass(frozen=True, repr=False)
class Logits:
    """The tokens that a code promotes and suppresses most, each with the change in its logit.

    The final norm's gain is applied, and its division by the activation's length is not. So compare the changes with
    each other, and not with the model's real logits.
    """

    promoted: list[tuple[str, float]]
    suppressed: list[tuple[str, float]]

    def __repr__(self) -> str:
        promoted = display.quoted([token for token, _ in self.promoted])
        suppressed = display.quoted([token for token, _ in self.suppressed])
        return f"Promotes:   {promoted}\nSuppresses: {suppressed}"

    def _repr_html_(self) -> str:
        return display.html("logits", logits=self)


class _Direction(NamedTuple):
    """A row of a block's display: one direction inside the block."""

    name: str
    hue: float | None
    tokens: list[str]  # on which the block's code points this way
    code: Float[np.ndarray, " b"]  # for the logit lens


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Block:
    """One block of a dictionary. `logits` needs only the model, and the rest needs only the encoded corpus.

    >>> from bsf_jax import Lens
    >>> from bsf_jax.analysis import toy_codes
    >>> months = Lens(toy_codes()).block(0)
    >>> (example,) = months.examples(1, direction=months.mean_code("July") - months.mean_code())
    >>> example.tokens[example.position]
    ' July'
    """

    id: int
    _resources: Resources

    @property
    def size(self) -> int:
        """The number of its dimensions."""
        return int(self._resources.dictionary.sizes[self.id])

    @property
    def frequency(self) -> float:
        """The share of the corpus's tokens on which it fires."""
        return len(self._firing.rows) / self._resources.corpus.num_tokens

    @functools.cached_property
    def codes(self) -> Float[np.ndarray, "n b"]:
        """Its code on each token of the corpus on which it fires."""
        # A `Firing` has orthonormal coordinates. They differ from the dictionary's own if it was imported.
        return self._firing.coordinates @ np.linalg.pinv(self._resources.dictionary.stretches[self.id])

    @functools.cached_property
    def tokens(self) -> list[str]:
        """The token that each row of `codes` belongs to."""
        return self._resources.corpus.labels.at(self._firing.rows)

    def top_tokens(self, count: int = 10) -> list[str]:
        """Returns the tokens that account for most of its strong firing."""
        return self._resources.main_tokens(self._firing, checks.whole_number("count", count))

    def mean_code(self, word: str | None = None) -> Float[np.ndarray, " b"]:
        """Returns its mean code where it fires in the corpus.

        Args:
            word: Take only this whole word or phrase, such as "March". By default, every token counts.
        """
        is_taken = np.ones(len(self.codes), bool)
        if word is not None:
            is_taken = np.isin(self._firing.rows, find_words(self._resources.corpus, "word", [word]).rows)
        if not is_taken.any():
            raise BsfError(f"Block {self.id} never fires on {repr(word) if word else 'any token'} in the corpus.")
        return self.codes[is_taken].mean(0)

    def examples(self, count: int = 10, direction: ArrayLike | None = None) -> list[Example]:
        """Returns the passages of the corpus in which it fires most strongly. No two of them overlap.

        Args:
            count: The most passages to return.
            direction: b numbers. If given, the passages are those whose code reaches furthest in this direction.
        """
        count = checks.whole_number("count", count)
        scores = self._firing.norms
        if direction is not None:
            scores = self.codes @ checks.code("direction", direction, self.codes.shape[1])
        examples: list[Example] = []
        shown_rows: set[int] = set()
        for index in np.argsort(-scores, kind="stable"):
            rows = self._rows_around(self._firing.rows[index])
            if shown_rows.isdisjoint(rows.tolist()):
                shown_rows.update(rows.tolist())
                examples.append(self.example(index))
            if len(examples) == count:
                break
        return examples

    def example(self, index: int) -> Example:
        """Returns the passage around the token that `codes[index]` belongs to."""
        corpus = self._resources.corpus
        row = self._firing.rows[checks.whole_number("index", index, 0, len(self.codes) - 1)]
        rows = self._rows_around(row)
        codes = Firing(self._firing.rows, self.codes).at(rows)
        origin = corpus.documents[corpus.codes.document_ids[row]].origin
        return Example(corpus.tokens(rows), codes, self.id, self._resources, int(row - rows[0]), origin)

    def logits(self, direction: ArrayLike | None = None, count: int = 10) -> Logits:
        """Returns the logit lens: the tokens that a code promotes and suppresses, if later layers are skipped.

        Args:
            direction: b numbers, such as a code, or the difference of two codes. By default it is the block's mean
                code in the corpus, or its first axis if there is none.
            count: How many tokens to return at each end.
        """
        count = checks.whole_number("count", count)
        axes = self._axes
        if direction is None:
            direction = self.mean_code() if self._resources.has_examples(self.id) else axes[0]
        code = checks.code("direction", direction, len(axes))
        if not self._resources.contribution(self.id, code).any():
            raise BsfError(f"This code is zero in block {self.id}, of size {self.size}, so it changes no logit.")
        changes = self._logits_of_axes @ code
        changes -= changes.mean()  # a change to all logits alters no probability
        _, ends = top_k(np.stack([changes, -changes]), min(count, len(changes)))
        return Logits(*([(self._resources.vocabulary[token], float(changes[token])) for token in end] for end in ends))

    def __repr__(self) -> str:
        if not self._resources.has_corpus:
            return f"Block {self.id}, of size {self.size}"
        tokens = display.quoted(self.top_tokens())
        return f"Block {self.id}, of size {self.size}, fires on {self.frequency:.3%} of tokens: {tokens}"

    def _repr_html_(self) -> str:
        """Shows the codes, the logit lens in each direction, and examples, as far as the corpus and model allow."""
        problem = ""
        try:
            self.logits()
        except BsfError as error:
            problem = str(error)
        picture = ""
        examples: list[Example] = []
        if not self._resources.has_examples(self.id):
            axes = self._axes[: 0 if problem else self.size]
            directions = [_Direction(f"Axis {index}", None, [], axis) for index, axis in enumerate(axes)]
        else:
            picture = as_url(block_figure(self._resources.corpus, self.id, _DRAWN_POINTS))
            sectors, examples = self._sectors() if self.size > 1 else ([], self.examples(_SECTORS))
            directions = [_Direction("Mean", None, self.top_tokens(_LISTED_TOKENS), self.mean_code()), *sectors]
        logits = [
            None if problem or not each.code.any() else self.logits(each.code, _LISTED_TOKENS) for each in directions
        ]
        values = {"picture": picture, "directions": directions, "logits": logits, "examples": examples}
        return display.html("block", block=self, has_corpus=self._resources.has_corpus, problem=problem, **values)

    def _sectors(self) -> tuple[list[_Direction], list[Example]]:
        """Cuts the picture into sectors. Returns a row and the strongest example of each that has codes."""
        firing = self._firing
        hues = display.hues(BlockAxes.of(firing).plane(firing.coordinates))
        degrees = 360 / _SECTORS
        sector_hues = np.round(hues / degrees) % _SECTORS * degrees
        weights = firing.norms.astype(float) ** 4 + 1e-30  # weak codes are many, and say little
        mean = self.mean_code()
        directions = []
        examples = []
        for hue in np.unique(sector_hues):
            inside = np.flatnonzero(sector_hues == hue)
            code = np.average(self.codes[inside], axis=0, weights=weights[inside])
            code -= mean * (code @ mean) / max(mean @ mean, 1e-30)  # what all sectors share would fill every row
            sector = Firing(firing.rows[inside], firing.coordinates[inside])
            directions.append(_Direction(f"{hue:.0f}°", hue, self._resources.main_tokens(sector, _LISTED_TOKENS), code))
            examples.append(self.example(inside[weights[inside].argmax()]))
        return directions, examples

    @functools.cached_property
    def _firing(self) -> Firing:
        return self._resources.corpus.firing(self.id)

    @property
    def _axes(self) -> Float[np.ndarray, "b b"]:
        return np.eye(self._resources.dictionary.frames.shape[1], dtype=np.float32)

    @functools.cached_property
    def _logits_of_axes(self) -> Float[np.ndarray, "V b"]:
        return self._resources.unembedding @ self._resources.contribution(self.id, self._axes).T

    def _rows_around(self, row: int) -> Int[np.ndarray, " n"]:
        """Returns the rows of the passage around a token, which stays inside its document."""
        document_ids = self._resources.corpus.codes.document_ids
        rows = np.arange(max(0, row - _TOKENS_BEFORE), min(len(document_ids), row + _TOKENS_AFTER + 1))
        return rows[document_ids[rows] == document_ids[row]]

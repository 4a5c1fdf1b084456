"""Says which fields of a file hold the text, its prompt, its label and its group: those named, or the usual ones."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from bsf_jax.errors import BsfError
from bsf_jax.formats.listing import listed
from bsf_jax.readers.records import key_in

_TEXT = ("text", "statement", "sentence", "answer", "response", "output", "completion")
_LABEL = ("label", "labels", "spans", "class", "target")
PROMPT_FIELDS = ("prompt", "question", "instruction", "input")


@dataclasses.dataclass(frozen=True)
class Fields:
    """The names of a file's fields. One that is None is not known yet."""

    text: str | None = None
    label: str | None = None
    prompt: Sequence[str] | None = None  # their texts are joined, in this order
    group: str | None = None

    @property
    def header_names(self) -> list[str]:
        """A table's header has at least one of these."""
        return [*([self.text] if self.text else _TEXT), *([self.label] if self.label else _LABEL)]

    def as_spelled_in(self, names: Sequence[str], path: Path) -> "Fields":
        """Returns the same fields in a file's own letter case, and refuses one that the file lacks."""

        def spelled(name: str, flag: str) -> str:
            if key := key_in(names, name):
                return key
            raise BsfError(f"{path} has no field {name!r}, which {flag} names. Its fields are {listed(names)}.")

        return Fields(
            text=self.text and spelled(self.text, "--text-field"),
            label=self.label and spelled(self.label, "--label-field"),
            prompt=self.prompt and [spelled(name, "--prompt-field") for name in self.prompt if name],
            group=self.group and spelled(self.group, "--group-by"),
        )

    def text_and_label(self, names: Sequence[str], path: Path) -> tuple[str, str]:
        """Returns the text's field and the label's. One with no usual name is found only if no other field is left."""
        free = [name for name in names if name not in (self.text, self.label, *(self.prompt or ()))]
        texts = [self.text] if self.text else _usual(free, _TEXT)
        labels = [self.label] if self.label else _usual(free, _LABEL)
        others = [name for name in free if name not in (*texts, *labels)]
        others = [name for name in others if name != self.group] or others  # the labels may be the groups too
        text = _only(texts or others, "text", names, path)
        others = [name for name in others if name not in (text, *_usual(others, PROMPT_FIELDS))]
        label = _only(labels or others, "label", names, path)
        if text == label:
            raise BsfError(f"--text-field and --label-field both name {text!r}.")
        return text, label

    def prompt_among(self, names: Sequence[str], path: Path) -> Sequence[str]:
        """Returns the prompt's fields, if there are any. `names` are the fields that hold neither text nor label."""
        if self.prompt is not None:
            return self.prompt
        usual = _usual(names, PROMPT_FIELDS)
        if len(usual) > 1:
            raise BsfError(
                f"{path} has the fields {listed(usual)}. Name the prompt with --prompt-field, which takes one or more."
            )
        return usual


def _usual(names: Sequence[str], usual: Sequence[str]) -> list[str]:
    return [name for name in names if name.strip().lower() in usual]


def _only(candidates: Sequence[str], what: str, names: Sequence[str], path: Path) -> str:
    if len(candidates) == 1:
        return candidates[0]
    raise BsfError(
        f"{path} has the fields {listed(names)}. It is not clear which is the {what}: name it with --{what}-field."
    )

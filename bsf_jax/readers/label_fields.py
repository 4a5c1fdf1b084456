"""Says which fields of a file hold the text, its prompt, its label and its group: those named, or the usual ones."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from bsf_jax.errors import BsfError
from bsf_jax.formats.listing import listed
from bsf_jax.readers.records import key_in

TEXT_FIELDS = ("text", "statement", "sentence", "answer", "response", "output", "completion")
LABEL_FIELDS = ("label", "labels", "spans", "class", "target")
_PROMPT_FIELDS = ("prompt", "question", "instruction", "input")
_GROUP_FIELDS = ("topic", "source_id")


class Fields(NamedTuple):
    """The names of a file's fields. One that is empty or None is not known yet, or does not exist."""

    text: str = ""
    label: str = ""
    prompt: Sequence[str] | None = None  # their texts are joined, in this order
    group: str = ""

    def __str__(self) -> str:
        prompt = f" The prompt is in {listed(self.prompt)}." if self.prompt else ""
        group = f"value of {self.group!r}" if self.group else "prompt, or else each text,"
        return (
            f"The text is in {self.text!r}, and the labels are in {self.label!r}.{prompt} Each {group} is a group. "
            "A random half of the groups is held out, and a file's own split is not used."
        )


def find_fields(named: Fields, names: Sequence[str], path: Path) -> Fields:
    """Completes the fields that the user has named, from the `names` that a file has, and spells them as it does."""

    def choose(what: str, flag: str, given: str, candidates: Sequence[str]) -> str:
        """Returns the field that the flag gives, or else the only candidate."""
        if given and (key := key_in(names, given)):
            return key
        if given:
            raise BsfError(f"{path} has no field {given!r}, which {flag} names. Its fields are {listed(names)}.")
        if len(candidates) != 1:
            raise BsfError(
                f"{path} has the fields {listed(names)}. It is not clear which is the {what}: name it with {flag}."
            )
        return candidates[0]

    taken = {key_in(names, name) for name in (named.label, *(named.prompt or ()))}
    text = choose("text", "--text-field", named.text, usual([name for name in names if name not in taken], TEXT_FIELDS))
    others = [name for name in names if name != text]
    labels = usual(others, LABEL_FIELDS)
    if len(others) == 1 and not usual(others, _PROMPT_FIELDS):
        labels = others  # the file holds nothing else to predict
    label = choose("label", "--label-field", named.label, labels)
    if text == label:
        raise BsfError(f"--text-field and --label-field both name {text!r}.")

    others.remove(label)
    prompt = [choose("prompt", "--prompt-field", name, []) for name in named.prompt or () if name]
    if named.prompt is None and (prompts := usual(others, _PROMPT_FIELDS)):
        prompt = [choose("prompt", "--prompt-field", "", prompts)]
    groups = usual(others, _GROUP_FIELDS)
    group = choose("group", "--group-by", named.group, groups) if named.group or groups else ""
    return Fields(text, label, prompt, group)


def usual(names: Sequence[str], usual_names: Collection[str]) -> list[str]:
    """Returns those of the names that are usual ones, in any letter case."""
    return [name for name in names if name.strip().lower() in usual_names]

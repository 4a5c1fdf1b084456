"""Where activations were taken: the model, the layer, and the place in that layer."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Final, Literal, NamedTuple

from bsf_jax.errors import BsfError
from bsf_jax.place import SITE_KINDS, Place

_PLACES = {"residual": "layer", "mlp": "the MLP output of layer", "attention": "the attention output of layer"}


class Delimiters(NamedTuple):
    """The token ids that the model reads before and after the text of every window. They get no row."""

    opening: tuple[int, ...]
    closing: tuple[int, ...] = ()

    @property
    def positions(self) -> int:
        """How many of a window's positions they take."""
        return len(self.opening) + len(self.closing)


# Versions 0.1 and 0.2 recorded no delimiters. They opened a window with the tokenizer's BOS, CLS or EOS, and no more.
UNRECORDED: Final = "unrecorded"
# None means that they are not known, as for an imported dictionary. The model's own are then used.
KnownDelimiters = Delimiters | Literal["unrecorded"] | None


def unknown_site(name: str = "The dictionary") -> BsfError:
    """Returns the error for a dictionary that is used with a model, and has no site."""
    return BsfError(
        f"{name} does not say where in a model it reads. `bsf import` it with --model, --layer and --site: "
        "--site=residual for the stream that leaves the layer, or mlp or attention for what that sublayer adds to the "
        "stream. If it reads anything else, apply it to arrays, with --data."
    )


def delimiters_in(header: Mapping[str, Any]) -> KnownDelimiters:
    """Returns the delimiters that a file's header records."""
    if "delimiters" not in header:
        return UNRECORDED
    found = header["delimiters"]
    return found and Delimiters(tuple(found["opening"]), tuple(found["closing"]))


@dataclasses.dataclass(frozen=True)
class Site:
    """A place in a model, with all that says which model it is and how that was run.

    Attributes:
        model: The model's name on the Hub, or its folder. Empty if unknown.
        revision: The Hub's commit, or `local-` and a digest for a folder. Empty if unknown.
        layer: The transformer layer, counted from zero.
        context_length: The positions in a window, with its delimiters. 0 if unknown.
        compute_dtype: The type of the model's matmuls. `auto` if unknown.
        fingerprint: A digest of the weights, which a model on the Hub shares with its local copies. Empty if unknown.
        kind: `residual`, `mlp` or `attention`, as `bsf_jax/place.py` defines them.
        delimiters: The tokens around each window, as far as they are known.
        branch: The branch, tag or commit that was asked for. Empty for the main branch.

    >>> Site("openai-community/gpt2", "", 6, 128, kind="mlp").describe()
    'the MLP output of layer 6 of openai-community/gpt2'
    """

    model: str
    revision: str
    layer: int
    context_length: int
    compute_dtype: str = "auto"
    fingerprint: str = dataclasses.field(default="", compare=False)
    kind: str = "residual"
    delimiters: KnownDelimiters = None
    branch: str = dataclasses.field(default="", compare=False)

    def __post_init__(self) -> None:
        if self.kind not in SITE_KINDS:
            raise BsfError(f"The site must be residual, mlp or attention, not {self.kind!r}.")

    @classmethod
    def from_header(cls, header: Mapping[str, Any]) -> "Site":
        """Reads the keys that `to_header` writes. A header without `site` means the residual stream."""
        return cls(
            header["model"],
            header["revision"],
            header["layer"],
            header["context_length"],
            header.get("compute_dtype") or "auto",
            header.get("fingerprint") or "",
            header.get("site") or "residual",
            delimiters_in(header),
            header.get("branch") or "",
        )

    def to_header(self) -> dict[str, Any]:
        """Returns the keys that stand for this site in a file's header. `kind` is written as `site`."""
        header = {"site" if name == "kind" else name: value for name, value in vars(self).items()}
        if isinstance(self.delimiters, Delimiters):
            header["delimiters"] = {name: list(ids) for name, ids in self.delimiters._asdict().items()}
        elif self.delimiters == UNRECORDED:
            del header["delimiters"]
        if not self.branch:
            del header["branch"]
        return header

    def identity(self) -> dict[str, Any]:
        """Returns the keys that must be unchanged for a job to resume.

        Older files record neither a fingerprint nor `site`, and must still resume. So the fingerprint is left out
        (the revision tells models apart), and so is `site` for the residual stream.
        """
        keys = self.to_header()
        del keys["fingerprint"]
        if self.kind == "residual":
            del keys["site"]
        return keys

    @property
    def place(self) -> Place:
        """Where in the model it is."""
        return Place(self.layer, self.kind)

    @property
    def added_positions(self) -> int:
        """How many of a window's positions hold its delimiters."""
        return self.delimiters.positions if isinstance(self.delimiters, Delimiters) else 1

    @property
    def is_local(self) -> bool:
        """Whether the model was read from a folder, and not by its name on the Hub."""
        return self.revision.startswith("local-")

    def matches(self, other: "Site") -> bool:
        """Returns whether both are the same place in the same model, as far as both are known."""
        return self.place == other.place and self._is_same_model(other)

    def describe(self) -> str:
        """Returns a phrase for messages, such as "the MLP output of layer 3 of EleutherAI/pythia-70m"."""
        revision = f" at {self.revision}" if self.revision else ""
        return f"{_PLACES[self.kind]} {self.layer} of {self.model or 'an unnamed model'}{revision}"

    def _is_same_model(self, other: "Site") -> bool:
        if not (self.revision and other.revision):
            # An imported dictionary may know only its model's name, or not even that.
            names = {site.model.rstrip("/").rpartition("/")[2].lower() for site in (self, other) if site.model}
            return len(names) < 2
        is_same_revision = self.revision == other.revision
        if not (self.fingerprint and other.fingerprint):
            return is_same_revision
        # A folder's revision says nothing of the Hub's commit, and a commit may change no more than a README.
        may_be_a_copy = self.is_local != other.is_local or (not self.is_local and self.model == other.model)
        return (is_same_revision or may_be_a_copy) and self.fingerprint == other.fingerprint

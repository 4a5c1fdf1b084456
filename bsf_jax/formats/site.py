"""Where activations were taken."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Site:
    """The residual stream leaving block `layer` of a model, on windows of `context_length` that open with BOS."""

    model: str
    revision: str
    layer: int
    context_length: int
    compute_dtype: str = "auto"  # of the model's matmuls; an imported dictionary does not say
    fingerprint: str = dataclasses.field(default="", compare=False)  # a model on the Hub shares it with its copies

    @classmethod
    def from_header(cls, header: Mapping[str, Any]) -> "Site":
        dtype = header.get("compute_dtype") or cls.compute_dtype
        fingerprint = header.get("fingerprint") or ""
        return cls(header["model"], header["revision"], header["layer"], header["context_length"], dtype, fingerprint)

    @property
    def is_local(self) -> bool:
        """Whether the model was read from a folder, and not by its name on the Hub."""
        return self.revision.startswith("local-")

    def matches(self, other: "Site") -> bool:
        """An imported dictionary may know only its model's name, or not even that."""
        if self.revision and other.revision:
            is_same = self.revision == other.revision
            if self.fingerprint and other.fingerprint and (self.is_local or other.is_local):
                is_copy = self.is_local != other.is_local  # a folder's revision says nothing of the Hub's commit
                is_same = (is_same or is_copy) and self.fingerprint == other.fingerprint
            return is_same and self.layer == other.layer
        names = {site.model.rstrip("/").rpartition("/")[2].lower() for site in (self, other) if site.model}
        return len(names) < 2 and self.layer == other.layer

    def describe(self) -> str:
        revision = f" at {self.revision}" if self.revision else ""
        return f"layer {self.layer} of {self.model or 'an unnamed model'}{revision}"

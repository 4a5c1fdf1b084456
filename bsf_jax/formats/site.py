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
    compute_dtype: str = "float32"  # of the model's matmuls

    @classmethod
    def from_header(cls, header: Mapping[str, Any]) -> "Site":
        dtype = header.get("compute_dtype") or cls.compute_dtype
        return cls(header["model"], header["revision"], header["layer"], header["context_length"], dtype)

    def matches(self, other: "Site") -> bool:
        """An imported dictionary may know only its model's name, or not even that."""
        if self.revision and other.revision:
            return (self.revision, self.layer) == (other.revision, other.layer)
        names = {site.model.rstrip("/").rpartition("/")[2].lower() for site in (self, other) if site.model}
        return len(names) < 2 and self.layer == other.layer

    def describe(self) -> str:
        revision = f" at {self.revision}" if self.revision else ""
        return f"layer {self.layer} of {self.model or 'an unnamed model'}{revision}"

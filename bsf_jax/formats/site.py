"""Where activations were taken."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Site:
    """The residual stream leaving block `layer` of a model, on windows of `context_length` that open with BOS."""

    model: str
    revision: str
    layer: int
    context_length: int

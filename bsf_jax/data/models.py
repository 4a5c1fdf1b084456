"""Opens a language model, and recognises it as the one that a run, a store or a dictionary was made with."""

from pathlib import Path
from typing import TYPE_CHECKING

from ml_collections import ConfigDict

from bsf_jax.data.earlier_releases import may_be_a_copy
from bsf_jax.formats.site import Site

if TYPE_CHECKING:
    from bsf_jax.lm import LanguageModel


def open_model(data: ConfigDict, earlier: Site | None = None) -> "LanguageModel":
    """Opens the model of a config's `data` section. `earlier` is the site of the work that it is to go on with.

    The model then keeps that work's type, unless `data` names one. It stays at the commit that the work recorded,
    wherever its branch has moved since. A copy of that work's model goes by its name.
    """
    # transformers takes seconds to import, which runs from disk need not wait for.
    from bsf_jax import lm

    dtype = earlier.compute_dtype if earlier and data.dtype == "auto" else data.dtype
    is_same_name = earlier and (data.model, data.revision) == (earlier.model, earlier.branch)
    is_on_hub = earlier and not earlier.is_local and not Path(data.model).expanduser().is_dir()
    revision = earlier.revision if earlier and is_same_name and is_on_hub else data.revision
    model = lm.load(data.model, revision or None, dtype, data.backend, data.trust_remote_code)
    if earlier and earlier.revision and _is_the_model_of(earlier, model, data):
        model.repository.stands_for = earlier.model, earlier.revision, earlier.branch
    return model


def site_of(model: "LanguageModel", layer: int, context_length: int, kind: str = "residual") -> Site:
    """Returns a site of this model. It reads samples of the weights, for the fingerprint."""
    repository = model.repository
    name, revision, branch = repository.stands_for or (repository.name, repository.revision, repository.branch)
    return Site(name, revision, layer, context_length, model.dtype, model.fingerprint(layer), kind, branch=branch)


def _is_the_model_of(earlier: Site, model: "LanguageModel", data: ConfigDict) -> bool:
    # An imported dictionary, or one trained on arrays, may record a branch such as `step1000` in place of a commit.
    if not earlier.fingerprint and (data.model, data.revision) == (earlier.model, earlier.revision):
        return True
    found = site_of(model, earlier.layer, earlier.context_length, earlier.kind)
    return found.matches(earlier) or may_be_a_copy(earlier, found, model)

import pytest

from bsf_jax.config import load_config
from bsf_jax.training.defaults import shuffle_tokens


@pytest.mark.parametrize(("width", "tokens"), [(768, 10**7), (5120, 4 * 10**9)])
def test_a_buffer_has_a_thousand_windows_at_any_context(width, tokens):
    for context_length in (128, 1024, 2048):
        config = load_config("base", {"data.text": "a", "data.context_length": context_length, "train.tokens": tokens})
        assert shuffle_tokens(config, width, reuse=1) >= 1000 * context_length


def test_a_store_gives_its_own_context_and_the_buffer_stays_within_memory():
    config = load_config("base", {"data.path": "store"})
    assert shuffle_tokens(config, 768, reuse=1, context_length=1024) == 1024 * 1024
    assert 2 * 4096 * shuffle_tokens(config, 4096, reuse=1, context_length=8192) == 4 * 2**30

"""Arguments of the lens that could pass in silence: masks, absent words and codes of zeros."""

import numpy as np
import pytest

from bsf_jax import Lens, lm
from bsf_jax.analysis import toy_codes
from bsf_jax.errors import BsfError

PROMPT = "abc de fgh ab"


@pytest.fixture(scope="module")
def lens(trained, codes, tiny_gpt2):
    return Lens(trained, codes, lm.load(tiny_gpt2[0]))


def test_a_mask_changes_the_same_tokens_as_its_positions(lens):
    mask = np.isin(np.arange(len(lens.read(PROMPT).tokens)), [2, 3])
    by_positions = lens.steer(PROMPT, 3, direction=[9, 9], at=[2, 3], tokens=0)
    for at in (mask, mask.tolist()):
        by_mask = lens.steer(PROMPT, 3, direction=[9, 9], at=at, tokens=0)
        np.testing.assert_array_equal(by_mask.changed, mask)
        np.testing.assert_array_equal(by_mask.log_probabilities, by_positions.log_probabilities)
    with pytest.raises(BsfError, match=f"mask of {len(mask) - 1} tokens"):
        lens.ablate(PROMPT, 3, at=mask[1:])


def test_a_search_names_the_words_that_are_absent(caplog):
    found = Lens(toy_codes()).search(["cat", "zebra", "dog", " cat", "okapi"])
    assert (found.blocks, found.absent) == ([1], ["zebra", "okapi"])
    assert "not hold 'zebra' 'okapi'" in repr(found)
    assert "not hold 'zebra' 'okapi'" in caplog.text
    assert "does not hold" in found._repr_html_()


def test_a_code_of_zeros_has_no_logits(lens):
    with pytest.raises(BsfError, match="code is zero"):
        lens.block(3).logits([0, 0])

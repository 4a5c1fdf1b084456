import numpy as np
import pytest

from bsf_jax.data.tokenizer import Tokenizer
from bsf_jax.formats.text import Document
from bsf_jax.lm.repository import Repository


@pytest.mark.parametrize(
    ("ids", "expected"),
    [([7, 8, 1, 1, 1], [7, 8]), ([1, 1, 0, 7, 0, 8, 0, 0, 0], [7, 0, 8, 0]), ([7, 8], [7, 8]), ([1, 1], [])],
)
def test_padding_is_dropped_from_token_ids_that_have_no_mask(ids, expected):
    tokenizer = Tokenizer(Repository("EleutherAI/pythia-70m-deduped"))  # 0 is its BOS and EOS, and 1 its padding
    (tokenized,) = tokenizer.tokenize([Document("", "", {}, token_ids=np.array(ids))])
    assert tokenized.token_ids.tolist() == expected

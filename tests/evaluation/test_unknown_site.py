import dataclasses

import pytest

from bsf_jax.formats.dictionary import write_dictionary
from tests.helpers import random_dictionary


@pytest.mark.parametrize("flag", ["--data", "--text"])
def test_a_dictionary_of_an_unknown_site_is_not_applied_to_the_residual(run, store, text_file, tmp_path, flag):
    write_dictionary(tmp_path, dataclasses.replace(random_dictionary(width=store.contents.width), site=None))
    exit_code, _, errors = run("eval", tmp_path, flag, store.folder if flag == "--data" else text_file)
    assert exit_code == 2 and "does not say where in a model it reads" in errors

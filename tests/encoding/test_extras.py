import shutil

import numpy as np
import pytest

from bsf_jax.analysis import load_codes
from bsf_jax.encoding import device
from bsf_jax.encoding.extras import save_effects
from bsf_jax.formats.codes import EFFECTS, CodesFolder


@pytest.mark.parametrize("has_accelerator", [False, True])
def test_a_block_promotes_what_its_strong_codes_add_to_the_logits(codes, tmp_path, monkeypatch, has_accelerator):
    monkeypatch.setattr(device, "has_accelerator", lambda: has_accelerator)
    folder = CodesFolder(shutil.copytree(codes, tmp_path / "codes"))
    encoded = load_codes(codes)
    unembedding = np.random.default_rng(0).standard_normal((len(encoded.vocabulary) + 50, 32), "f")
    save_effects(folder, encoded.dictionary, unembedding)
    effects = load_codes(folder.folder).effects
    for block in np.flatnonzero(encoded.uses):
        added = encoded.codes.coordinates[encoded.codes.blocks == block] @ encoded.dictionary.frames[block]
        logits = unembedding[:-50] @ (np.linalg.norm(added, axis=1) ** 3 @ added)
        assert effects.promoted[block, 0, 0] == logits.argmax() and effects.suppressed[block, 0, 0] == logits.argmin()


def test_codes_are_whole_without_the_model(run, trained, tmp_path):
    command = "encode", trained, "--out", tmp_path / "codes", "--tokens=500", "--json"
    (tmp_path / "empty").mkdir()
    code, output, _ = run(*command, "--model", tmp_path / "empty")
    assert code == 0 and EFFECTS in output and load_codes(tmp_path / "codes").effects is None
    assert run(*command, "--codes-only")[0] == 0 and load_codes(tmp_path / "codes").effects is None
    assert run(*command)[0] == 0 and load_codes(tmp_path / "codes").effects is not None

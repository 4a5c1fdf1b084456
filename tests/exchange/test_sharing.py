"""`bsf export --share`: what it writes, and what it keeps private."""

import ast
import collections
import dataclasses
import json
import shutil

import huggingface_hub
import hypothesis
import markdown_it
import numpy as np
import pytest
from hypothesis import strategies as st

from bsf_jax.analysis import load_codes, load_dictionary
from bsf_jax.formats.dictionary import write_dictionary
from bsf_jax.formats.site import Site
from bsf_jax.sharing.blocks import summarize_blocks
from bsf_jax.sharing.card import model_card
from tests.helpers import random_dictionary

SECRET = "/home/ada/secret"


def all_bytes(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*"))


def test_a_shared_run_loads_again_and_holds_nothing_private(run, codes, trained, store, texts, tmp_path):
    copy = shutil.copytree(codes, tmp_path / "codes")
    quote = max(texts[:20], key=len).split()[2:9]
    rows = [
        {"block": 0, "description": "Short words"},
        {"block": 1, "description": f"As in {', '.join(quote).upper()}"},
    ]
    (copy / "descriptions.json").write_text(json.dumps({"explainer": f"{SECRET}/judge", "blocks": rows}))
    exit_code, output, _ = run("export", copy, "--share", "--license=mit", "--out", tmp_path / "out", "--json")
    result = json.loads(output)
    assert (exit_code, result["files"]) == (
        0,
        ["README.md", "blocks.json", "dictionary.json", "dictionary.safetensors"],
    )
    assert ("description", 1) in [(each["unit"], each["count"]) for each in result["left_out"]]

    original = load_dictionary(trained)
    shared = load_dictionary(tmp_path / "out")
    assert shared.digest == original.digest and shared.metrics == original.metrics
    assert shared.config["model"] == original.config["model"]
    assert shared.site.matches(original.site) and shared.trained_on is None
    content = all_bytes(tmp_path / "out")
    for private in (SECRET, "pytest-", store.folder.name, original.data["token_digest"], quote[3].upper()):
        assert private.encode() not in content

    blocks = json.loads((tmp_path / "out/blocks.json").read_text())
    assert [row["description"] for row in blocks["blocks"][:3]] == ["Short words", None, None]
    assert blocks["labels"] == "model-labelled"
    card = huggingface_hub.ModelCard.load(tmp_path / "out/README.md")
    assert (card.data.license, card.data.library_name, card.data.base_model) == ("mit", "bsf_jax", None)
    assert "Short words" in card.text and f"{original.metrics['eval_fvu']:.4f}" in card.text
    assert (
        "would be uploaded too" in run("export", copy, "--share", "--out", copy / "dictionary", "--format=saelens")[2]
    )


def test_top_tokens_are_the_strongest_of_those_in_two_documents(run, codes, tmp_path, monkeypatch):
    monkeypatch.setattr("bsf_jax.sharing.blocks._TOKENS_PER_BLOCK", 1000)  # the rare tokens rank low here
    assert run("export", codes, "--share", "--out", tmp_path)[0] == 0
    encoded = load_codes(codes)
    has_left_some_out = False
    for row in json.loads((tmp_path / "blocks.json").read_text())["blocks"]:
        firing = encoded.firing(row["block"])
        weights = collections.Counter()
        documents = collections.defaultdict(set)
        for place, token, norm in zip(firing.rows, encoded.labels.at(firing.rows), firing.norms, strict=True):
            weights[token] += float(norm) ** 4
            documents[token].add(encoded.codes.document_ids[place])
        ranked = [token for token, _ in weights.most_common()]
        assert row["tokens"] == [token for token in ranked if len(documents[token]) > 1]
        assert row["frequency"] == pytest.approx(len(firing.rows) / encoded.codes.kept.sum(), rel=5e-3)
        has_left_some_out |= row["tokens"] != ranked
    assert has_left_some_out


def test_the_hashes_and_the_models_name_are_added_only_if_asked(run, trained, tmp_path):
    assert run("export", trained, "--share", "--keep-training-hashes", "--model=some/model", "--out", tmp_path)[0] == 0
    shared = load_dictionary(tmp_path)
    np.testing.assert_array_equal(shared.trained_on.hashes, load_dictionary(trained).trained_on.hashes)
    assert (shared.site.model, shared.site.revision) == ("some/model", "")
    card = huggingface_hub.ModelCard.load(tmp_path / "README.md")
    assert (card.data.base_model, card.data.base_model_relation) == ("some/model", "adapter")


@pytest.mark.parametrize("format", ["bsf", "saelens"])
@pytest.mark.parametrize(("model", "revision"), [(SECRET, ""), ("~/secret", ""), ("models/secret", "local-01")])
def test_a_path_in_any_field_stays_private(run, tmp_path, format, model, revision):
    dictionary = dataclasses.replace(
        random_dictionary(),
        site=Site(model, revision, 6, 128),
        config={"train": {"start_from": SECRET}, "model": {"kind": SECRET}, "saelens": {"dataset_path": SECRET}},
        metrics={"source": SECRET, "sources": [SECRET]},
        data={"files": SECRET},
    )
    write_dictionary(tmp_path / "ours", dictionary)
    assert run("export", tmp_path / "ours", "--share", f"--format={format}", "--out", tmp_path / "out")[0] == 0
    assert b"secret" not in all_bytes(tmp_path / "out")
    assert load_dictionary(tmp_path / "out").site.layer == 6


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--license=mit"], "only for --share"),
        (["--share", "--license=All rights reserved"], "--license must"),
        (["--share", f"--model={SECRET}"], "--model must"),
        (["--share", "--format=saelens", "--keep-training-hashes"], "needs --format=bsf"),
    ],
)
def test_flags_that_cannot_be_met_are_refused(run, tmp_path, flags, message):
    write_dictionary(tmp_path / "ours", random_dictionary())
    exit_code, _, errors = run("export", tmp_path / "ours", *flags, "--out", tmp_path / "out")
    assert exit_code == 2 and message in errors and not (tmp_path / "out").exists()


MARKUP = ["`", "``", "|", "\\", "\n\n# ", "<script>", "![a](b)", "**", "&amp;", "'", '"', "\u202e", " ", "é"]


@hypothesis.given(st.lists(st.lists(st.sampled_from(MARKUP), max_size=5).map("".join), min_size=2, max_size=5))
def test_tokens_and_descriptions_stay_text_in_the_card(texts):
    row = {"block": 0, "frequency": 0.5, "tokens": texts[1:], "description": f"About {texts[0]}"}
    card = model_card(random_dictionary(), {"encoded_tokens": 9, "blocks": [row]}, "bsf", None)
    parsed = markdown_it.MarkdownIt().enable("table").parse(card)
    tokens, description = [each.children for each in parsed if each.type == "inline"][-2:]
    assert all(child.type == "code_inline" or child.content == " " for child in tokens + description)
    shown = [ast.literal_eval(child.content) for child in tokens + description if child.type == "code_inline"]
    assert shown == [*row["tokens"], row["description"]]


def test_word_lists_are_not_shared_as_descriptions(codes):
    rows = [{"block": 0, "description": "Preston, PD"}]
    found = summarize_blocks(load_codes(codes), {"explainer": "a/b", "are_word_lists": True, "blocks": rows})
    assert found["blocks"][0]["description"] is None

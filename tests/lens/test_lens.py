"""The lens, against a transformers model with hooks."""

import contextlib
import dataclasses
import html.parser
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from bsf_jax import Lens, left_out, lm
from bsf_jax.analysis import load_codes, toy_codes
from bsf_jax.corpus.tokenizer import Tokenizer
from bsf_jax.errors import BsfError
from bsf_jax.formats.site import Delimiters, Site
from bsf_jax.formats.spelling import Spelling
from bsf_jax.kinds import KINDS
from bsf_jax.lens.texts import TextTokens
from bsf_jax.place import SITE_KINDS
from tests.helpers import as_dense, random_dictionary

PROMPT = "abc de fgh ab"
LAYER = 1


@pytest.fixture(scope="module")
def model(tiny_gpt2):
    return lm.load(tiny_gpt2[0])


@pytest.fixture(scope="module")
def lens(trained, codes, model):
    return Lens(trained, codes, model)


def random_lens(model, kind="grassmannian", site="residual", max_norm=np.inf):
    dictionary = random_dictionary(kind, width=32)
    normalization = dictionary.normalization._replace(scale=np.float32(3), max_norm=max_norm)
    where = Site("", "", LAYER, 16, "auto", "", site)
    return Lens(dataclasses.replace(dictionary, site=where, normalization=normalization), model=model)


@contextlib.contextmanager
def hooked(reference, site, function):
    """Passes the activations at a site of the transformers model through a function."""
    layer = reference.transformer.h[LAYER]
    module = {"residual": layer, "mlp": layer.mlp, "attention": layer.attn}[site]

    def hook(_module, _inputs, output):
        return (function(output[0]), *output[1:]) if isinstance(output, tuple) else function(output)

    with module.register_forward_hook(hook):
        yield


def run_reference(reference, token_ids, site="residual", added=0.0):
    """Returns the activations without BOS, and the next token's log probabilities after `added` is added to them."""
    seen = []

    def add(x):
        seen.append(x[0, 1:].detach().numpy())
        return torch.cat([x[:, :1], x[:, 1:] + added], dim=1)

    with hooked(reference, site, add):
        logits = reference(torch.tensor([[0, *token_ids]])).logits
    return seen[0], logits[0, -1].log_softmax(-1)


def contributions(dictionary, reading):
    frames = dictionary.frames[reading.blocks].astype(np.float64)
    return np.einsum("tkb,tkbd->tkd", reading.coordinates, frames) / dictionary.normalization.scale


@pytest.mark.parametrize("site", SITE_KINDS)
def test_texts_of_any_length_are_read_as_the_model_reads_each_window_alone(model, tiny_gpt2, site):
    lens = random_lens(model, site=site)
    texts = [PROMPT, "a", "é<|endoftext|> 中文 " + PROMPT * 4]
    readings = lens.read(texts)
    assert len(readings[2]) > 30
    for text, reading in zip(texts, readings, strict=True):
        assert "".join(reading.tokens) == text
        windows = np.split(reading.token_ids, range(15, len(reading), 15))
        x = np.concatenate([run_reference(tiny_gpt2[1], window, site)[0] for window in windows])
        np.testing.assert_allclose(reading.activations, x, atol=1e-4)
        np.testing.assert_allclose(as_dense(reading, 20), as_dense(lens.dictionary.encode(x), 20), atol=1e-3)


def test_a_reading_agrees_with_the_codes_that_were_saved(lens):
    example = lens.block(3).examples(1)[0]
    document = next(each for each in lens.corpus.documents if each.origin == example.origin)
    codes = lens.read(document.text).code(3)
    np.testing.assert_allclose(codes[np.linalg.norm(codes, axis=1).argmax()], example.code, rtol=0.03, atol=0.03)
    assert "".join(example.tokens) in document.text


@pytest.mark.parametrize(
    ("kind", "site"), [*((kind, "residual") for kind in KINDS), ("sae", "mlp"), ("vanilla", "attention")]
)
def test_attribution_and_ablation_match_pytorch(model, tiny_gpt2, kind, site):
    lens = random_lens(model, kind, site)
    found = lens.attribute(PROMPT, 7, versus=9, measure=9)
    reading = found.reading
    np.testing.assert_array_equal(reading.blocks, lens.read(PROMPT).blocks)
    parts = contributions(lens.dictionary, reading)

    def score(added):
        log_probabilities = run_reference(tiny_gpt2[1], reading.token_ids, site, added)[1]
        return log_probabilities[7] - log_probabilities[9]

    added = torch.zeros(reading.activations.shape, requires_grad=True)
    clean = score(added)
    gradient = torch.autograd.grad(clean, added)[0].numpy()
    np.testing.assert_allclose(found.estimates, np.einsum("tkd,td->tk", parts, gradient), atol=1e-3)
    # The blocks and the error together account for the whole activation.
    whole = ((reading.activations - lens.dictionary.normalization.mean) * gradient).sum(1)
    np.testing.assert_allclose(found.estimates.sum(1) + found.error_effects, whole, atol=1e-3)

    np.testing.assert_array_equal(found.effects[~found.is_measured], found.estimates[~found.is_measured])
    assert found.is_measured.sum() == min(9, (reading.blocks >= 0).sum())
    assert abs(found.estimates[found.is_measured]).min() >= abs(found.estimates[~found.is_measured]).max(initial=0)

    pair = [pair for pair in found.top() if pair.is_measured][-1]
    removed = np.zeros_like(gradient)
    removed[pair.position] = parts[pair.position, reading.blocks[pair.position] == pair.block]
    expected = (clean - score(-torch.tensor(removed))).item()
    assert pair.effect == pytest.approx(expected, abs=1e-5)
    ablated = lens.ablate(PROMPT, pair.block, at=pair.position, tokens=0).log_probabilities
    assert found.score - (ablated[1, 7] - ablated[1, 9]) == pytest.approx(expected, abs=1e-5)
    assert abs(expected) > 1e-4


@pytest.mark.parametrize("at", ["all", "active", [1, -1]])
def test_steered_generation_matches_pytorch(model, tiny_gpt2, at):
    lens = random_lens(model)
    dictionary = lens.dictionary
    token_ids = lens.read(PROMPT).token_ids.tolist()
    prompt_length = len(token_ids)
    block = int(np.bincount(lens.read(PROMPT).blocks[:, -1]).argmax())
    goal = np.array([90, -60, 30], np.float32)
    for _ in range(4):
        x = run_reference(tiny_gpt2[1], token_ids)[0]
        codes = as_dense(dictionary.encode(x), 20)[:, block]
        is_changed = {"all": True, "active": codes.any(1)}.get(str(at), np.isin(range(len(x)), [1, prompt_length - 1]))
        added = 0.5 * (goal - codes) @ dictionary.frames[block] / 3 * np.reshape(is_changed, (-1, 1))
        token_ids.append(int(run_reference(tiny_gpt2[1], token_ids, added=torch.tensor(added).float())[1].argmax()))
    found = lens.steer(PROMPT, block, goal, strength=0.5, at=at, tokens=4)
    assert found.steered == model.repository.tokenizer.decode(token_ids[prompt_length:])
    assert found.steered != found.plain


@pytest.mark.parametrize("opening", [(), (5, 6)])
def test_positions_count_from_the_text_whatever_opens_it(model, tiny_gpt2, opening):
    dictionary = random_lens(model).dictionary
    site = dataclasses.replace(dictionary.site, delimiters=Delimiters(opening))
    lens = Lens(dataclasses.replace(dictionary, site=site), model=model)
    found = lens.attribute([20, 21, 22], 7, measure=1)
    np.testing.assert_allclose(lens.read([20, 21, 22]).activations, found.reading.activations, atol=1e-4)
    (pair,) = [pair for pair in found.top() if pair.is_measured]
    removed = torch.zeros(len(opening) + 3, 32)
    code = found.reading.code(pair.block)[pair.position]
    removed[len(opening) + pair.position] = torch.tensor(code @ dictionary.frames[pair.block] / 3)
    with hooked(tiny_gpt2[1], "residual", lambda x: x - removed):
        expected = tiny_gpt2[1](torch.tensor([[*opening, 20, 21, 22]])).logits[0, -1].log_softmax(-1)[7].item()
    assert found.score - pair.effect == pytest.approx(expected, abs=1e-4)
    ablated = lens.ablate([20, 21, 22], pair.block, at=pair.position, tokens=0)
    assert ablated.log_probabilities[1, 7] == pytest.approx(expected, abs=1e-4)


def test_new_tokens_are_told_from_a_prompt_of_one_token_with_no_opening(model, tiny_gpt2):
    dictionary = random_lens(model).dictionary
    site = dataclasses.replace(dictionary.site, delimiters=Delimiters(()))
    lens = Lens(dataclasses.replace(dictionary, site=site), model=model)
    step = np.array([90, -60, 30], np.float32)
    move = torch.tensor(step @ dictionary.frames[3] / 3)
    texts = {}
    for at, moved in ((0, 1), ("all", 5)):
        token_ids = [20]
        for _ in range(4):
            added = move * (torch.arange(len(token_ids)) < moved)[:, None]
            with hooked(tiny_gpt2[1], "residual", added.add):
                token_ids.append(int(tiny_gpt2[1](torch.tensor([token_ids])).logits[0, -1].argmax()))
        found = lens.steer([20], 3, direction=step, at=at, tokens=4)
        assert found.steered == model.repository.tokenizer.decode(token_ids[1:]) != found.plain
        texts[at] = found.steered
    assert texts[0] != texts["all"]


def test_no_change_samples_the_same_text(lens):
    found = lens.steer(PROMPT, 3, direction=[0, 0], tokens=4, temperature=2.0, seed=5)
    assert found.plain == found.steered and not found.changed.any()


def test_the_ways_to_name_a_goal_agree(lens):
    example = lens.block(3).examples(1)[0]
    by_default = lens.steer(PROMPT, 3, tokens=0).log_probabilities
    for towards in (example, example.code):
        np.testing.assert_array_equal(lens.steer(PROMPT, 3, towards, tokens=0).log_probabilities, by_default)
    reading = lens.read(PROMPT)
    block = reading.blocks[0, 0]
    position = np.linalg.norm(reading.code(block), axis=1).argmax()
    plain, steered = lens.steer(PROMPT, block, towards=PROMPT, at=position, tokens=0).log_probabilities
    np.testing.assert_allclose(plain, steered, atol=1e-4)


def test_the_default_strength_sizes_a_move_and_a_given_one_is_kept(model):
    lens = random_lens(model)
    reading = lens.read(PROMPT)
    block = next(block for block in range(20) if block not in reading.blocks)
    distance = np.median(np.linalg.norm(reading.activations - lens.dictionary.normalization.mean, axis=1))

    def steer(share, **options):
        """Steers to a code whose contribution has this share of an activation's distance from the mean."""
        return lens.steer(PROMPT, block, [share * distance * 3, 0, 0], tokens=0, **options)

    assert [steer(share).strength for share in (0, 0.01, 0.3, 5)] == [4, 4, 2.5, 1]
    np.testing.assert_array_equal(steer(0.3).log_probabilities, steer(0.3, strength=2.5).log_probabilities)
    assert "at strength 2.5" in repr(steer(0.3))
    assert [steer(0.3, at=at).strength for at in ("active", -1)] == [3, 3]
    assert [steer(0.3, strength=given).strength for given in (0, 1, -2)] == [0, 1, -2]
    assert lens.steer(PROMPT, block, direction=[1, 0, 0], tokens=0).strength == 1


@pytest.mark.parametrize(("loops_above", "expected"), [(9, 4), (3.5, 3), (2.5, 2.2), (0, 1.6)])
def test_the_default_strength_is_lowered_until_the_text_does_not_loop(model, monkeypatch, loops_above, expected):
    lens = random_lens(model)
    block = next(block for block in range(20) if block not in lens.read(PROMPT).blocks)
    length = 0.01  # so short a move starts at the greatest default strength, 4

    def generate(prompts, tokens, edit, *_):
        zeros = np.zeros((1, len(prompts[0]), 32), np.float32)
        strength = np.linalg.norm(edit.function(zeros, None)[0, -1]) / length if edit else 0
        return [[20, 21] * (tokens // 2) if strength > loops_above else list(range(20, 20 + tokens))]

    monkeypatch.setattr(model, "generate", generate)
    found = lens.steer(PROMPT, block, [3 * length, 0, 0])
    assert (found.strength, found.steered == found.plain) == (expected, loops_above > 0)
    given = lens.steer(PROMPT, block, [3 * length, 0, 0], strength=expected, tokens=0)
    np.testing.assert_array_equal(found.log_probabilities, given.log_probabilities)
    assert lens.steer(PROMPT, block, [3 * length, 0, 0], strength=4).strength == 4


@pytest.mark.parametrize("num_kept", [0, 3])
def test_masked_tokens_count_as_error_and_are_steered(model, tiny_gpt2, num_kept):
    norms = np.linalg.norm(random_lens(model).read(PROMPT).activations, axis=1)
    limit = np.sort([0, *norms])[num_kept : num_kept + 2].mean()
    lens = random_lens(model, max_norm=limit)
    found = lens.attribute(PROMPT, 7)
    is_masked = norms > limit
    np.testing.assert_array_equal(found.reading.kept, ~is_masked)
    assert (found.reading.blocks[is_masked] == -1).all()

    token_ids = found.reading.token_ids
    added = torch.zeros(found.reading.activations.shape, requires_grad=True)
    x, log_probabilities = run_reference(tiny_gpt2[1], token_ids, added=added)
    gradient = torch.autograd.grad(log_probabilities[7], added)[0].numpy()
    whole = ((x - lens.dictionary.normalization.mean) * gradient).sum(1)
    np.testing.assert_allclose(found.estimates.sum(1) + found.error_effects, whole, atol=1e-4)
    for shown in (repr(found), found._repr_html_()):
        assert f"{found.error_effects[is_masked].sum():+.3f}" in shown and "on masked tokens" in shown

    position = int(np.flatnonzero(is_masked)[-1])
    move = np.zeros_like(x)
    move[position] = np.array([90, 0, 0]) @ lens.dictionary.frames[0] / 3
    expected = run_reference(tiny_gpt2[1], token_ids, added=torch.tensor(move))[1].detach()
    steered = lens.steer(PROMPT, 0, [90, 0, 0], strength=1, at=position, tokens=0)
    np.testing.assert_allclose(steered.log_probabilities[1], expected, atol=1e-4)
    assert lens.steer(PROMPT, 0, tokens=0).changed.all()

    with left_out.collecting() as omissions:
        assert not lens.ablate(PROMPT, range(20), at=position, tokens=0).changed.any()
    assert [(each.count, each.unit) for each in omissions] == [(1, "token")]


def test_a_chat_is_rendered_and_a_prompt_ends_where_the_assistant_writes(tiny_gpt2, tmp_path):
    shutil.copytree(tiny_gpt2[0], tmp_path / "chat")
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|endoftext|>{% endfor %}"
    template += "{% if add_generation_prompt %}a:{% endif %}"
    (tmp_path / "chat/chat_template.jinja").write_text(template)
    lens = random_lens(lm.load(tmp_path / "chat"))
    chat = [{"role": "user", "content": "ab"}]
    assert lens.read(chat).tokens[-1] == "<|endoftext|>"
    assert "".join(lens.attribute(chat).reading.tokens) == "u:ab<|endoftext|>a:"
    begun = [*chat, {"role": "assistant", "content": "cd"}]
    assert "".join(lens.attribute(begun).reading.tokens) == "u:ab<|endoftext|>a:cd"
    assert ["".join(each.tokens) for each in lens.read([chat, "ab"])] == ["u:ab<|endoftext|>", "ab"]


def test_the_logit_lens_matches_the_final_norm_and_the_head(model, tiny_gpt2):
    lens = random_lens(model)
    code = np.array([1, -2, 0.5], np.float32)
    vector = torch.tensor(code @ lens.dictionary.frames[4] / 3)
    reference = tiny_gpt2[1]
    logits = reference.lm_head((vector - vector.mean()) * reference.transformer.ln_f.weight).detach().numpy()
    found = lens.block(4).logits(code, count=3)
    np.testing.assert_allclose([rise for _, rise in found.promoted], -np.sort(logits.mean() - logits)[:3], atol=1e-5)
    assert found.suppressed[0][0] == Tokenizer(model.repository).vocabulary()[logits.argmin()]


def test_search_finds_the_block_that_was_planted_on_a_word(codes):
    corpus = load_codes(codes)
    word = next(token for token in corpus.tokens(slice(None)) if len(token) == 6)
    rows = np.flatnonzero(np.array(corpus.tokens(slice(None))) == word)
    corpus.codes.blocks[corpus.codes.blocks == 5] = 6
    corpus.codes.blocks[corpus.codes.edges[rows]] = 5
    corpus.codes.coordinates[corpus.codes.edges[rows]] = [3, 4]
    lens = Lens(corpus.dictionary, corpus)
    found = lens.search(word)
    assert (found.blocks[0], found.occurrences, found.recall[0], found.precision[0]) == (5, len(rows), 1, 1)
    assert lens.block(5).top_tokens() == [word]
    np.testing.assert_allclose(lens.block(5).mean_code(word), [3, 4], atol=1e-4)


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.text = ""
        self.feed(source)

    def handle_data(self, data):
        self.text += data


def test_every_result_displays_itself_and_text_stays_text(lens, model, monkeypatch):
    markup = '"><img src=x>'
    reading = lens.read(markup)
    block = reading.blocks[0, 0]
    assert markup in Page(reading.highlight(block)._repr_html_()).text

    # Now every token is markup, in the prompt, the corpus and the vocabulary.
    monkeypatch.setattr("bsf_jax.lens.texts.TextTokens", lambda ids, _: TextTokens(ids, [markup] * len(ids)))
    spelling = Spelling([f"{markup}{token}" for token in range(model.vocabulary_size)], lens.corpus.codes.token_ids)
    lens = Lens(lens.dictionary, dataclasses.replace(lens.corpus, spelling=spelling), model)
    monkeypatch.setattr(lens, "vocabulary", [markup] * model.vocabulary_size)
    bare = random_lens(model, "sae")
    results = [lens.read(PROMPT), lens.block(block), lens.block(block).examples(1)[0], lens.block(block).logits()]
    results += [
        lens.attribute(PROMPT, 5),
        lens.steer(PROMPT, block, tokens=0),
        bare.read(PROMPT),
        bare.attribute(PROMPT),
    ]
    for result in results:
        source = result._repr_html_()
        assert markup in Page(source).text and "<img src=x" not in source
        assert "object at" not in repr(result)
    assert "Axis 0" in Page(bare.block(0)._repr_html_()).text


def test_a_block_is_shown_without_a_model():
    text = Page(Lens(toy_codes()).block(0)._repr_html_()).text
    assert "July" in text and "There is no logit lens" in text


def test_a_blocks_codes_are_the_dictionarys_own_even_if_its_decoder_is_not_orthonormal():
    corpus = toy_codes()
    sheared = np.array([[2, 1, 0], [0, 1, 0], [0, 1, 3]], np.float32) @ corpus.dictionary.frames
    corpus = dataclasses.replace(corpus, dictionary=dataclasses.replace(corpus.dictionary, frames=sheared))
    saved = corpus.codes.coordinates[corpus.codes.blocks == 0]
    np.testing.assert_allclose(Lens(corpus).block(0).codes, saved, atol=1e-4)


def test_the_pytorch_back_end_agrees(model, tiny_gpt2):
    lenses = [random_lens(each, site="mlp") for each in (model, lm.load(tiny_gpt2[0], backend="torch"))]
    ours, theirs = (lens.attribute(PROMPT, 7, versus=9, measure=9) for lens in lenses)
    np.testing.assert_allclose(theirs.effects, ours.effects, atol=1e-4)
    ours, theirs = (lens.steer(PROMPT, 3, [90, 0, 0], tokens=4) for lens in lenses)
    assert theirs.steered == ours.steered != ours.plain


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lens: lens.read(None), "text must be a string"),
        (lambda lens: lens.read(["ab", ""]), r"text\[1\] is empty"),
        (lambda lens: lens.read([1.5, 2]), "text must be a string"),
        (lambda lens: lens.read("a" * 2_000_000), "use `bsf encode`"),
        (lambda lens: lens.read([{"role": "user", "content": "a"}]), "no chat template"),
        (lambda lens: lens.attribute(["a", "b"]), "prompt must be one text"),
        (lambda lens: lens.attribute("a " * 100), "too long"),
        (lambda lens: lens.attribute("a", " zebra"), "target must be one token"),
        (lambda lens: lens.block(32), "block must be a whole number from 0 to 31"),
        (lambda lens: lens.block(0).logits([1, 2, 3]), "direction must have one finite number"),
        (lambda lens: lens.steer("a", 0, [np.nan, 0]), "towards must have one finite number"),
        (lambda lens: lens.steer("a", 0, lens.block(3).examples(1)[0]), "an example of block 3"),
        (lambda lens: lens.steer("a", 0, at=5), "position of at"),
        (lambda lens: lens.ablate("a", [0, "1"]), "block must be"),
        (lambda lens: lens.search("zebra"), "does not hold"),
        (lambda lens: Lens(lens.dictionary).search("a"), "needs encoded text"),
        (lambda lens: Lens(random_dictionary(), lens.corpus).block(0).codes, "another dictionary"),
        (lambda lens: Lens(random_dictionary(), model=lens.model), "out of range"),
        (lambda lens: Lens(3), "dictionary must be a path"),
    ],
)
def test_bad_input_is_named(lens, call, message):
    with pytest.raises(BsfError, match=message):
        call(lens)


def test_a_folder_of_codes_brings_its_dictionary_and_its_model(codes, lens):
    opened = Lens(codes)
    assert opened.block(3).frequency > 0
    np.testing.assert_array_equal(opened.read(PROMPT).blocks, lens.read(PROMPT).blocks)


def test_the_command_steers_a_block_with_no_family(run, trained, lens):
    def steer(*flags):
        return run("steer", trained, "--block=3", "--prompt", PROMPT, "--tokens=4", *flags)

    found = json.loads(steer("--direction", "-40", "9", "--at=0,-1", "--json")[1])
    expected = lens.steer(PROMPT, 3, direction=[-40, 9], at=[0, -1], tokens=4)
    assert (found["plain"], found["steered"]) == (expected.plain, expected.steered)
    assert found["steered"] != found["plain"]
    assert "Block 3 removed" in steer("--ablate")[1]
    assert "moved towards" in steer()[1]
    assert "--ablate cannot" in steer("--ablate", "--family=months")[2]


def test_importing_the_package_loads_nothing_heavy():
    subprocess.run([sys.executable, "-c", "import sys, bsf_jax; assert 'numpy' not in sys.modules"], check=True)

"""The tokens that the model reads, against `tokenizer(text)` and `apply_chat_template`."""

import dataclasses
import json
import logging

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from bsf_jax import Lens, left_out, lm
from bsf_jax.analysis import load_dictionary
from bsf_jax.corpus.special_tokens import SpecialTokens, delimiters_of
from bsf_jax.corpus.tokenizer import Tokenizer
from bsf_jax.data.harvest import harvest
from bsf_jax.data.passes import Capacity, pack
from bsf_jax.data.stream import TextStream
from bsf_jax.errors import BsfError
from bsf_jax.formats.documents import Document
from bsf_jax.formats.site import UNRECORDED, Site
from bsf_jax.formats.store import Store
from bsf_jax.lm.repository import Repository
from tests.commands import train_flags
from tests.helpers import random_dictionary, worst_token_error

CHAT = [{"role": "user", "content": "bad cafe"}, {"role": "assistant", "content": "a fed hag"}]
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{{ '<think>' if enable_thinking }}{% endif %}"
)
# It refuses a chat that the assistant opens, and a finished turn has a space that the prompt lacks.
STRICT = (
    "{{ raise_exception('The user speaks first') if messages[0].role != 'user' }}{{ bos_token }}"
    "{% for m in messages %}{{ 'Q: ' + m.content + ' A:' if m.role == 'user' else ' ' + m.content + eos_token }}"
    "{% endfor %}"
)


def save(folder, config, tokenizer, auto=transformers.AutoModelForCausalLM):
    torch.manual_seed(0)
    config.vocab_size = len(tokenizer)
    auto.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return lm.load(folder)


@pytest.fixture(scope="module")
def qwen(texts, tmp_path_factory):
    """As Qwen's chat models: the tokenizer has no BOS, its EOS ends a turn, and the separator of documents pads."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    words = tokenizers.ByteLevelBPETokenizer()
    words.train_from_iterator(texts, vocab_size=300, special_tokens=special, show_progress=False)
    roles = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>", "chat_template": CHATML}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words._tokenizer, **roles)
    config = transformers.Qwen3Config(**DECODER, bos_token_id=0, eos_token_id=2)
    return save(tmp_path_factory.mktemp("qwen"), config, tokenizer)


@pytest.fixture(scope="module")
def mistral(texts, tmp_path_factory):
    """As SentencePiece: the first word of a text gets a space, but a word straight after BOS does not."""
    words = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=60, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False
    )
    words.train_from_iterator([*texts, "Q: A:"], trainer)
    words.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "chat_template": STRICT}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, **roles)
    return save(tmp_path_factory.mktemp("mistral"), transformers.LlamaConfig(**DECODER), tokenizer)


def write(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def windows_in(passes):
    """Returns the ids of each window, as the model is given them."""
    ids = np.concatenate([each.token_ids[each.positions >= 0] for each in passes])
    positions = np.concatenate([each.positions[each.positions >= 0] for each in passes])
    return sorted(window.tolist() for window in np.split(ids, np.flatnonzero(positions == 0)[1:]))


def read(model, path):
    """Returns the windows of a file, and how many things of each unit were left out."""
    stream = TextStream(model, 0, [path], 10**4)
    with left_out.collecting() as omissions:
        stream.report_omissions()
    passes = stream.passes_of(np.arange(len(stream.layout.window_edges) - 1))
    return windows_in(passes), {each.unit: each.count for each in omissions}


@pytest.mark.parametrize(
    ("name", "stand_in", "separators"),
    [
        ("openai-community/gpt2", [50256], ["<|endoftext|>"]),
        ("EleutherAI/pythia-70m-deduped", [0], ["<|endoftext|>"]),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", [1], ["<|endoftext|>"]),
        ("distilbert/distilbert-base-uncased", [], ["[CLS]"]),
        ("FacebookAI/roberta-base", [], ["<s>"]),
        ("google-t5/t5-small", [], []),
    ],
)
def test_a_window_is_what_a_real_tokenizer_gives(name, stand_in, separators):
    repository = Repository(name)
    tokenizer = Tokenizer(repository)
    text = f"The goats of Zürich{repository.tokenizer.eos_token or '[MASK]'} ate 1,928 hats."
    expected = stand_in + repository.tokenizer(text)["input_ids"]
    forms = [Document(text, "", {}), Document("", "", {}, token_ids=np.array(expected))]
    for tokenized in tokenizer.tokenize(forms):
        lengths = np.array([len(tokenized.token_ids)])
        passes = pack(tokenized.token_ids, lengths, delimiters_of(repository), 64, Capacity(1, 64))
        assert windows_in(passes) == [expected]
    assert list(tokenizer.special.separators) == separators


def test_qwen_opens_with_its_separator_and_older_files_keep_theirs(qwen, run, text_file, tmp_path):
    tokenizer = qwen.repository.tokenizer
    windows, _ = read(qwen, write(tmp_path / "a.jsonl", {"text": "bad cafe"}, {"messages": CHAT}))
    assert windows == sorted(
        [0, *each["input_ids"]] for each in (tokenizer("bad cafe"), tokenizer.apply_chat_template(CHAT))
    )
    assert delimiters_of(qwen.repository, UNRECORDED) == ((tokenizer.eos_token_id,), ())

    data = {"data__model": qwen.repository.name, "data__layer": 0, "data__text": text_file, "train__tokens": 256}
    assert run("train", *train_flags("", tmp_path / "run", **data))[0] == 0
    assert load_dictionary(tmp_path / "run").site.delimiters == ((0,), ())


def test_a_config_with_no_bos_does_not_lend_its_default(qwen, tmp_path):
    """`LlamaConfig` has a `bos_token_id` even if its file has none. Here that id is a word."""
    qwen.repository.tokenizer.save_pretrained(tmp_path)
    transformers.LlamaConfig(**DECODER, bos_token_id=40).save_pretrained(tmp_path)
    assert delimiters_of(Repository(str(tmp_path))).opening == (0,)


@pytest.mark.parametrize("name", ["distilbert/distilbert-base-uncased", "FacebookAI/roberta-base"])
def test_an_encoder_reads_each_window_as_it_would_a_text(name, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    config = transformers.AutoConfig.from_pretrained(name, hidden_size=24, num_hidden_layers=2, initializer_range=0.3)
    model = save(tmp_path / "model", config, tokenizer, transformers.AutoModel)
    text = "Nobody had fed the goats since the rain began"
    path = write(tmp_path / "a.jsonl", {"text": text})
    store = Store(harvest(TextStream(model, 0, [path], 100, context_length=8), tmp_path / "store").folder)
    reference = transformers.AutoModel.from_pretrained(tmp_path / "model")
    expected = tokenizer(text, max_length=8, truncation=True, return_overflowing_tokens=True)["input_ids"]
    assert len(expected) == len(store.layout.window_edges) - 1 == 2
    for window, ids in enumerate(expected):
        with torch.no_grad():
            right = reference(torch.tensor([ids]), output_hidden_states=True).hidden_states[1][0, 1:-1].numpy()
        assert worst_token_error(store.read(np.array([window])).astype(np.float32), right) < 0.01


def test_a_separator_ends_a_document_in_text_and_in_ids(qwen, tmp_path):
    stories = ["a bad cafe", "he fed\nthe hag", "face"]
    expected = [[0, *ids] for ids in qwen.repository.tokenizer(stories)["input_ids"]]
    plain = tmp_path / "a.txt"
    plain.write_text("".join(f"{story}\n<|endoftext|>\n" for story in stories))
    inline = write(tmp_path / "b.jsonl", {"text": "<|endoftext|>" + "<|endoftext|>".join(stories)})
    assert read(qwen, plain) == read(qwen, inline) == (sorted(expected), {"separator": 3})

    row = [token for ids in expected for token in [*ids[1:], 0]]
    packed = write(tmp_path / "c.jsonl", {"input_ids": row, "attention_mask": [1] * len(row)})
    assert read(qwen, packed) == (sorted(expected), {"token id": 3})


def test_a_long_file_is_cut_between_its_stories(qwen, tmp_path):
    stories = [f"{i}\n" + "bad cafe\n" * 50 + "end" for i in range(400)]
    (tmp_path / "a.txt").write_text("\n<|endoftext|>\n".join(stories))
    stream = TextStream(qwen, 0, [tmp_path / "a.txt"], 10**6)
    assert [document.text for document in stream.documents()] == stories


def test_a_rendered_chat_reads_as_the_chat_does(qwen, mistral, tmp_path, caplog):
    for model, stand_in in ((qwen, [0]), (mistral, [])):
        tokenizer = model.repository.tokenizer
        chat = CHAT + CHAT
        expected = stand_in + tokenizer.apply_chat_template(chat)["input_ids"]
        forms = (
            {"messages": chat},
            {"text": tokenizer.apply_chat_template(chat, tokenize=False)},
            {"input_ids": expected},
        )
        with caplog.at_level(logging.INFO):
            assert read(model, write(tmp_path / f"{len(stand_in)}.jsonl", *forms))[0] == 3 * [expected]
    assert "spells 8 special tokens" in caplog.text


@pytest.mark.parametrize(
    ("name", "row", "has_mask", "expected"),
    [
        # 0 is BOS, EOS and the separator, and 1 pads.
        ("EleutherAI/pythia-70m-deduped", [1, 1, 0, 7, 0, 8, 9, 0, 0, 1], False, [[7], [8, 9]]),
        ("EleutherAI/pythia-70m-deduped", [7, 1, 1, 8], False, [[7], [8]]),
        ("EleutherAI/pythia-70m-deduped", [7, 1, 1, 8], True, [[7, 1, 1, 8]]),
        ("EleutherAI/pythia-70m-deduped", [1, 1], False, []),
        # 0 is the separator, 1 is BOS and opens a turn, and 2 ends a turn and pads.
        ("HuggingFaceTB/SmolLM2-135M-Instruct", [2, 2, 1, 70, 2, 1, 80, 2, 2, 2], False, [[70, 2, 1, 80, 2]]),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", [1, 70, 2, 2, 0, 1, 80], True, [[70, 2, 2], [80]]),
        # 101 is [CLS], 102 is [SEP], and 0 pads.
        ("distilbert/distilbert-base-uncased", [101, 700, 102, 800, 102, 0, 0], False, [[700, 102, 800]]),
    ],
)
def test_a_role_comes_from_the_mask_and_the_place(name, row, has_mask, expected):
    row = np.array(row)
    assert [row[places].tolist() for places in SpecialTokens(Repository(name)).documents_in(row, has_mask)] == expected


def test_a_refused_chat_is_counted_unless_most_are(mistral, tmp_path):
    good, odd = {"messages": CHAT}, {"messages": CHAT[::-1]}
    write(tmp_path / "a.jsonl", good, good)
    write(tmp_path / "b.jsonl", odd)
    windows, counts = read(mistral, tmp_path)
    assert (len(windows), counts) == (2, {"conversation": 1})
    write(tmp_path / "b.jsonl", odd, odd, odd)
    with pytest.raises(BsfError, match=r"refuses 3 of the 5 records.*b\.jsonl, record 1.*The user speaks first"):
        read(mistral, tmp_path)


def lens_of(model):
    site = Site(model.repository.name, "", 0, 128)
    return Lens(dataclasses.replace(random_dictionary(width=model.width), site=site), model=model)


def test_the_lens_prompts_as_transformers_does(qwen, mistral):
    for model, stand_in in ((qwen, [0]), (mistral, [])):
        lens = lens_of(model)
        template = model.repository.tokenizer.apply_chat_template
        asking = {"add_generation_prompt": True}
        thinking = {"enable_thinking": True}
        for prompt, expected in [
            (CHAT[:1], template(CHAT[:1], **asking)),
            (template(CHAT[:1], **asking, tokenize=False), template(CHAT[:1], **asking)),
            ({"messages": CHAT[:1], "chat_template_kwargs": thinking}, template(CHAT[:1], **asking, **thinking)),
            (CHAT, template(CHAT, continue_final_message=True)),
            ({"messages": CHAT, "chat_template_kwargs": asking}, template(CHAT, **asking)),
            ([*template(CHAT)["input_ids"], 0], {"input_ids": [*template(CHAT)["input_ids"], 0]}),
        ]:
            ids = stand_in + expected["input_ids"]
            attribution = lens.attribute(prompt, measure=0)
            assert attribution.reading.token_ids.tolist() == ids[1:]
            np.testing.assert_allclose(attribution.reading.activations, model.residual([ids], 0)[0, 1:], atol=1e-5)
    with pytest.raises(BsfError, match=r"'enable_thinking'.*chat_template_kwargs"):
        lens.read({"messages": CHAT, "enable_thinking": True})


@pytest.mark.parametrize("opening", [(), (0,)])
def test_arrays_record_the_delimiters_that_their_ids_have(qwen, run, tmp_path, opening):
    ids = np.random.default_rng(0).integers(3, 300, (40, 12))
    ids[:, : len(opening)] = opening
    ids[:, -2:] = 0  # padding, which is also the opening token
    activations = np.asarray(qwen.residual(ids, 0))
    np.savez(tmp_path / "x.npz", activations=activations, token_ids=ids)
    data = {"data__model": qwen.repository.name, "data__layer": 0, "train__tokens": 256, "eval__tokens": 0}
    assert run("train", *train_flags(tmp_path / "x.npz", tmp_path / "run", **data))[0] == 0
    reading = Lens(str(tmp_path / "run")).read(ids[0, :-2])
    np.testing.assert_allclose(reading.activations, activations[0, len(opening) : -2], atol=1e-5)

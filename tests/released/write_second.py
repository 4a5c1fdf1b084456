"""Wrote `second_files/` and `second_values.json`, with the second release (commit 2ddefcd) on the path:

    PYTHONPATH=CHECKOUT_OF_2DDEFCD python write_second.py NEW_FOLDER

It is kept to say how the files were made. It runs with that commit only. Never write these files again: they stand for
what users have on their disks.
"""

import errno
import json
import os
import shutil
import signal
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import tokenizers
import torch
import transformers
from helpers import flags
from writing import (
    COMMON,
    WIDTH,
    WORDS,
    bsf,
    neutralise,
    read_codes,
    read_dictionary,
    read_store,
    save_model,
    start_in,
    write_lines,
)

from bsf_jax import Lens
from bsf_jax.analysis import load_dictionary, load_probe
from bsf_jax.cli import sweep
from bsf_jax.data.harvest import harvest_layers
from bsf_jax.errors import Stopped
from bsf_jax.formats.store import Store
from bsf_jax.training import loop

SEPARATOR, TURN_START, TURN_END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn['role'] }}\n{{ turn['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SETTINGS = COMMON | {"kernels.dtype": "float32"}  # only some CPUs would use 16 bits
ON_STORE = SETTINGS | {"data.path": "stores/qwen"}
ON_ARRAYS = SETTINGS | {"data.path": "arrays"}
FROM_QWEN = SETTINGS | {"data.model": "qwen", "data.layer": 1, "data.context_length": 16}
CROWDED = ON_ARRAYS | {"model.num_blocks": 48, "train.tokens": 64 * 108, "seed": 2}
WARM = {key: value for key, value in ON_STORE.items() if not key.startswith("model.")}
# Each run's arguments, and the step after which it was asked to stop.
RUNS = {
    # It stops before step 64, where it restarts blocks that have found the same feature as another.
    "anchored": (["--config=recommended", *flags(CROWDED)], 60),
    "batch_topk": (flags(ON_STORE | {"model.kind": "batch_topk"}), 20),
    "warm_start": (["--config=recommended", *flags(WARM | {"train.start_from": "sweep/k=2"})], 20),
    "growing": (["--config=base", *flags(ON_STORE)], 8),  # its blocks grow until step 16
    "arrays": (flags(ON_ARRAYS), 20),
    "arrays_with_ids": (flags(FROM_QWEN | {"data.path": "with_ids.npz"}), 20),
    "reuse": (flags(FROM_QWEN | {"data.text": "text.jsonl", "data.reuse": 2, "data.shuffle_tokens": 512}), 20),
    "mixed_stream": (flags(FROM_QWEN | {"data.text": "mixed"}), 20),
}
HARVEST = ["harvest", "--layer=1", "--context-length=16"]
HARVESTS = {
    "stores/qwen": [*HARVEST, "--model=qwen", "--text=text.jsonl", "--tokens=900"],
    "stores/bert": [*HARVEST, "--model=bert", "--text=text.jsonl", "--tokens=400"],
    "stores/interrupted": [*HARVEST, "--model=qwen", "--text=mixed", "--tokens=1e6"],
}
SWEPT = {key: value for key, value in ON_STORE.items() if key != "model.k"}
SWEEP = ["sweep", "--workdir=sweep", "--over=model.k=2,3", *flags(SWEPT)]
DICTIONARIES = ("sweep/k=2", "dictionaries/bert", "dictionaries/mlp")
PROBES = {
    "two_classes": ["--label-field=is_spring", "--positive=yes"],
    "many_classes": ["--label-field=month"],
    "number": ["--label-field=day", "--label-type=number"],
}
SCORED = "we met in 東京 near the old tower in April"
LONG_TEXT = "we left the old garden in March, and saw a new red tower near the river in 東京 on a Monday in July."
CHAT = [{"role": "user", "content": "we met in June"}]


def sentence(rng, most_words=20):
    return " ".join(rng.choice(WORDS, rng.integers(3, most_words))) + "."


def write_qwen(texts):
    """Its tokenizer has no BOS, and its EOS ends a turn. The separator of documents pads, and is the config's BOS."""
    inner = tokenizers.ByteLevelBPETokenizer()
    inner.train_from_iterator(texts, vocab_size=330, special_tokens=[SEPARATOR, TURN_START, TURN_END])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(inner.to_str()),
        eos_token=TURN_END,
        pad_token=SEPARATOR,
        chat_template=TEMPLATE,
    )
    config = transformers.Qwen3Config(
        hidden_size=WIDTH,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=8,
        max_position_embeddings=128,
        tie_word_embeddings=True,
        vocab_size=len(tokenizer),
        bos_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        initializer_range=0.2,
    )
    save_model("qwen", transformers.Qwen3ForCausalLM(config), tokenizer)
    return tokenizer


def write_bert(texts):
    tokenizer = transformers.BertTokenizer().train_new_from_iterator(texts, vocab_size=120, show_progress=False)
    config = transformers.BertConfig(
        hidden_size=WIDTH,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=32,
        vocab_size=len(tokenizer),
        initializer_range=0.2,
    )
    save_model("bert", transformers.BertModel(config), tokenizer)


def write_mixed(rng, tokenizer):
    """Writes plain text that spells the separator, chats, and rows of packed ids with separators and padding."""
    Path("mixed").mkdir()
    stories = [f"{sentence(rng, 8)}{SEPARATOR}{sentence(rng, 8)}" for _ in range(4)]
    write_lines("mixed/plain.jsonl", [{"text": text} for text in [*stories, sentence(rng), sentence(rng)]])
    chats = [[{"role": role, "content": sentence(rng, 6)} for role in ("user", "assistant")] for _ in range(4)]
    write_lines("mixed/chats.jsonl", [{"messages": messages} for messages in chats])
    rows = []
    for padding in (0, 0, 2, 5):
        ids = tokenizer(SEPARATOR.join(sentence(rng, 6) for _ in range(3)))["input_ids"]
        mask = [1] * len(ids) + [0] * padding
        rows.append({"input_ids": ids + [tokenizer.pad_token_id] * padding, "attention_mask": mask})
    write_lines("mixed/packed.jsonl", rows)


def write_arrays(rng, tokenizer):
    planes = rng.standard_normal((4, 2, WIDTH))

    def draw(count):
        x = np.einsum("nb,nbd->nd", rng.standard_normal((count, 2)), planes[rng.integers(0, 4, count)])
        return (x + 0.1 * rng.standard_normal(x.shape) + 1).astype(np.float16)

    Path("arrays").mkdir()
    for name in ("0.npy", "1.npy"):
        np.save(Path("arrays", name), draw(384))
    texts = [f"{TURN_END * (i % 2)}{sentence(rng, 5)}{SEPARATOR}{sentence(rng, 5)}" for i in range(24)]
    found = tokenizer(texts, padding="max_length", truncation=True, max_length=16, return_tensors="np")
    ids, mask = found["input_ids"].astype(np.int32), found["attention_mask"].astype(np.int8)
    np.savez("with_ids.npz", activations=draw(24 * 16).reshape(24, 16, WIDTH), token_ids=ids, attention_mask=mask)


def write_inputs():
    rng = np.random.default_rng(1)
    torch.manual_seed(1)
    texts = [sentence(rng) for _ in range(50)]
    write_lines("text.jsonl", [{"text": text, "domain": f"d{i % 3}"} for i, text in enumerate(texts)])
    write_lines("new.jsonl", [{"text": text} for text in [LONG_TEXT, *(sentence(rng) for _ in range(7))]])
    labelled = []
    for i in range(72):
        month = ("March", "April", "July")[i % 3]
        text = f"{' '.join(rng.choice(WORDS[:16], 3))} {month}"
        is_spring = "no" if month == "July" else "yes"
        labelled.append({"text": text, "month": month, "is_spring": is_spring, "day": 30 * (i % 3) + i % 7})
    write_lines("labels.jsonl", labelled)
    tokenizer = write_qwen(texts)
    write_bert(texts)
    write_mixed(rng, tokenizer)
    write_arrays(rng, tokenizer)


def write_stores():
    write_shard = Store.write_shard

    def fail_on_odd_shards(store, shard, *arrays):
        if shard % 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write_shard(store, shard, *arrays)

    bsf(*HARVESTS["stores/qwen"], "--out=stores/qwen")
    bsf(*HARVESTS["stores/bert"], "--out=stores/bert")
    with (
        mock.patch.object(harvest_layers, "__defaults__", (160,)),  # small shards, so that there are several
        mock.patch.object(Store, "write_shard", fail_on_odd_shards),
    ):
        bsf(*HARVESTS["stores/interrupted"], "--out=stores/interrupted", exit_code=os.EX_IOERR)


def interrupt(step, *arguments):
    """Runs a command that trains, and asks it to stop after that step."""
    advance = loop._advance

    def advance_and_stop(run, batch):
        advance(run, batch)
        if run.step == step:
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(loop, "_advance", advance_and_stop):
        bsf(*arguments, exit_code=Stopped.exit_code)


def write_runs():
    def run_tasks(commands, **_):
        bsf(*commands[0])
        interrupt(8, *commands[1])
        return 0

    with mock.patch.object(sweep, "run_locally", run_tasks):
        bsf(*SWEEP)
    for name, (arguments, step) in RUNS.items():
        interrupt(step, "train", f"--workdir=runs/{name}", *arguments)
    finished = {
        "bert": SETTINGS | {"data.path": "stores/bert"},
        "mlp": FROM_QWEN | {"data.text": "text.jsonl", "data.site": "mlp"},
    }
    for name, settings in finished.items():
        bsf("train", f"--workdir=scratch/{name}", *flags(settings))
        shutil.copytree(f"scratch/{name}/export", f"dictionaries/{name}")
    shutil.rmtree("scratch")


def write_studies():
    bsf("encode", "sweep/k=2", "--out=codes/store")
    bsf("export", "codes/store", "--share", "--license=mit", "--model=someone/tiny-qwen", "--out=shared")
    for kind, arguments in PROBES.items():
        for reading in ("last-token", "each-token", "pool"):
            out = Path("probes", f"{kind}-{reading}")
            command = ["probe", "sweep/k=2", "--labels=labels.jsonl", "--units=2", f"--{reading}", f"--out={out}"]
            bsf(*command, *arguments)
            (out / "probe.png").unlink()  # it is large, and nothing reads it


def read_ending(workdir):
    """Returns what a run came to."""
    tensors = {name: tensor.tolist() for name, tensor in load_dictionary(Path(workdir)).tensors.items()}
    return {"tensors": tensors, "metrics": json.loads(Path(workdir, "summary.json").read_text())["metrics"]}


def read_text(lens, text):
    reading = lens.read(text)
    arrays = {name: np.asarray(getattr(reading, name)).tolist() for name in ("token_ids", "blocks", "coordinates")}
    return {"text": text, **arrays}


def read_values():
    """Goes on with all that was interrupted, and returns what this release reads and computes."""
    x = Store("stores/qwen").read(np.arange(4)).astype(np.float32)[:4]
    values = {"x": x.tolist(), "stores": {}, "runs": {}, "new_text": {}, "probes": {}, "scored": SCORED}
    values["status"] = {run["run"]: [run["state"], run["step"]] for run in bsf("status", "runs", "sweep")["runs"]}
    for name, command in HARVESTS.items():
        bsf(*command, f"--out={name}")
        texts = [document.text for document in Store(name).documents()]
        values["stores"][name] = {"command": command, "arrays": read_store(name), "texts": texts}
    values["dictionaries"] = {name: read_dictionary(Path(name), x) for name in (*DICTIONARIES, "shared")}
    values["codes"] = read_codes("codes/store")

    for name, (arguments, _) in RUNS.items():
        bsf("train", f"--workdir=runs/{name}", *arguments)
        values["runs"][name] = {"arguments": arguments, **read_ending(f"runs/{name}")}
    for name in ("arrays", "arrays_with_ids", "mixed_stream"):
        values["runs"][name]["eval"] = bsf("eval", f"runs/{name}")
    bsf("sweep", "--workdir=sweep", "--task", "k=3")
    values["sweep"] = {"command": SWEEP, **read_ending("sweep/k=3")}
    values["eval"] = {name: bsf("eval", name) for name in DICTIONARIES}

    for i, name in enumerate(DICTIONARIES):
        bsf("encode", name, "--text=new.jsonl", f"--out=codes/new-{i}")
        lens = Lens(name)
        readings = [read_text(lens, text) for text in ([LONG_TEXT] if "bert" in name else [LONG_TEXT, CHAT])]
        values["new_text"][name] = {"codes": read_codes(f"codes/new-{i}"), "readings": readings}
    for folder in sorted(Path("probes").iterdir()):
        probe = load_probe(folder)
        values["probes"][str(folder)] = {
            "kind": probe.kind,
            "scores": probe.score(x).tolist(),
            "span": np.asarray(probe.score_span(x)).tolist(),
            "printed": bsf("probe", str(folder), f"--score={SCORED}"),
        }
    return values


if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    start_in(out / "work")
    write_inputs()
    write_stores()
    write_runs()
    write_studies()
    shutil.copytree(".", out / "second_files")
    (out / "second_values.json").write_text(json.dumps(read_values()) + "\n")
    neutralise(out, out / "work")

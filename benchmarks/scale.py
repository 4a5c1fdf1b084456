"""The analyses on made-up codes of a large dictionary. Each runs in a process of its own, for its peak memory."""

import json
import multiprocessing
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.memory import peak_bytes
from bsf_jax.analysis import FAMILIES, Codes, Dictionary, LabelledTokens, compare_probes, load_codes
from bsf_jax.formats import documents, files
from bsf_jax.formats.codes import DICTIONARY, CodesFolder, PackedCodes
from bsf_jax.formats.dictionary import write_dictionary
from bsf_jax.formats.documents import Document
from bsf_jax.formats.normalization import UNCHANGED
from bsf_jax.formats.shards import VOCABULARY
from bsf_jax.formats.store import DTYPE

WORDS = 30000
REPORT_SIZES = (300_000, 2048), (3_000_000, 2048), (1_000_000, 32768), (10_000_000, 32768)  # tokens and blocks


def made_up(tokens, num_blocks, size, k, width):
    """Words follow Zipf's law. Half of a token's blocks follow from its word, and half are random."""
    rng, rows = np.random.default_rng(0), np.arange(tokens)
    frames = np.ascontiguousarray(np.linalg.qr(rng.standard_normal((num_blocks, width, size), "f"))[0].mT)
    dictionary = Dictionary(
        frames, np.ones(num_blocks, "f"), UNCHANGED._replace(mean=np.zeros(width, "f")), k, None, {}, {}
    )
    words = (WORDS ** rng.random(tokens)).astype(int) - 1
    own = rng.integers(0, num_blocks // k, (WORDS, k // 2), np.int32)[words]
    blocks = np.c_[own, rng.integers(0, num_blocks // k, (tokens, k // 2), np.int32)] * k + np.arange(k, dtype=np.int32)
    coordinates = rng.standard_normal((tokens, k, size), "f")
    coordinates[..., 0] += 3
    return dictionary, PackedCodes.pack(Codes(blocks, coordinates), rows >= 0, words, rows // 508, 1 + rows % 127)


def report(arguments):
    from playwright.sync_api import sync_playwright

    for tokens, num_blocks in REPORT_SIZES:
        with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
            _apart(_write_codes, Path(folder), tokens, num_blocks)
            row = _apart(_report, path := Path(folder, "report.html"))
            row["tokens analysed"] = json.loads(path.with_suffix(".json").read_text())
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            start = time.perf_counter()
            page.goto(f"{path.as_uri()}#block={num_blocks - 1}")
            page.wait_for_selector("#block h3")
            row |= {"page (MB)": path.stat().st_size / 1e6, "opens at its last block (s)": time.perf_counter() - start}
        yield {"tokens": tokens, "blocks": num_blocks} | row


def probes(arguments):
    yield {"tokens": 500_000, "blocks": 32768} | _apart(_probes, 500_000, 32768)


def _write_codes(folder, tokens, num_blocks):
    """The folder that `bsf encode` would write."""
    letters = np.random.default_rng(0).choice(list("etaoinshrdlu"), (WORDS, 5))
    vocabulary = [" " + "".join(word) for word in letters]
    vocabulary[100:112] = [f" {month}" for month in FAMILIES["months"].labels]
    dictionary, codes = made_up(tokens, num_blocks, 4, 16, 256)
    starts = range(0, tokens, 2**15)
    header = {"tokens": tokens, "shards": len(starts), "has_text": True, "store": None, "run": None}
    written = CodesFolder.create(folder, header)
    for shard, start in enumerate(starts):
        rows, entries = slice(start, start + 2**15), slice(16 * start, 16 * (start + 2**15))
        arrays = {name: array[entries if len(array) > tokens else rows] for name, array in vars(codes).items()}
        written.write(shard, PackedCodes(**arrays))

    def packed(number):
        words = [vocabulary[token] for token in codes.token_ids[508 * number : 508 * (number + 1)].tolist()]
        document = Document("".join(words), f"a.jsonl:{number}", {"domain": number % 12})
        return documents.pack(document, np.array(list(map(len, words))))

    documents.write_documents(folder, map(packed, range(codes.document_ids[-1] + 1)))
    files.write_json(folder / VOCABULARY, vocabulary)
    write_dictionary(folder / DICTIONARY, dictionary)


def _report(path):
    from bsf_jax.report.page import write_report

    start = time.perf_counter()
    write_report(path, encoded := load_codes(path.parent))
    files.write_json(path.with_suffix(".json"), encoded.num_tokens)
    return time.perf_counter() - start


def _probes(tokens, num_blocks):
    (dictionary, codes), rng = made_up(tokens, num_blocks, 4, 32, 768), np.random.default_rng(1)
    x = np.empty((tokens, 768), DTYPE)
    mixing = rng.standard_normal((768, 768), "f") / np.arange(1, 769, dtype="f")[:, None]
    for start in range(0, tokens, 10000):
        x[start : start + 10000] = rng.standard_normal((10000, 768), "f") @ mixing
    is_claim = (codes.token_ids < 10) | (rng.random(tokens) < 0.3)
    leaning = codes.coordinates[::32, 3] * (codes.token_ids < 10) + x[:, 0].astype("f") + rng.standard_normal(tokens)
    labels, sae = is_claim * (1 + (leaning > 0.7)), made_up(tokens, num_blocks, 1, 64, 8)
    start = time.perf_counter()
    compare_probes(LabelledTokens(dictionary, codes, labels, codes.document_ids, codes.positions, x, sae))
    return time.perf_counter() - start


def _apart(function, *arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measured, (function, *arguments))


def _measured(function, *arguments):
    return {"seconds": function(*arguments), "peak (GB)": peak_bytes() / 1e9}

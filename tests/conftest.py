import gc
import json
import os
from pathlib import Path

import fsspec
import hypothesis
import jax
import numpy as np
import pytest

from tests.bucket import Bucket
from tests.helpers import planted_data, small_config

# Most of the tests' time goes to compiling tiny programs, which XLA's older emitters do three times as fast.
# Later versions of XLA have none, and refuse the flag.
if jax.__version_info__ < (0, 11):
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_use_fusion_emitters=false"
jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(50_000, 10, 100)  # each full collection searches JAX, PyTorch and every program that was traced
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--forbid-skips", action="store_true", help="fail a test that a missing requirement would skip")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: left to `make test-long`; a quicker test covers the same behaviour")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--forbid-skips") and item.get_closest_marker("skipif"):
        report.outcome = "failed"
        report.longrepr = f"It cannot run here. {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session", autouse=True)
def compilation_cache(tmp_path_factory):
    """Tests, their workers and the commands that they start share a cache, and leave the user's own alone."""
    root = tmp_path_factory.getbasetemp()
    folder = str((root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "compiled")
    settings = {
        "jax_compilation_cache_dir": folder,
        "jax_compilation_cache_max_size": -1,  # with a limit, each new entry reads the dates of all the others
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in settings.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.fixture(scope="session", autouse=True)
def bytecode():
    """The commands that tests start do not each compile the package's source again."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    """Tests, and the commands that they start, leave the user's cache of tokenized text alone."""
    os.environ["BSF_TOKEN_CACHE"] = str(tmp_path_factory.mktemp("tokens"))


@pytest.fixture(scope="session", autouse=True)
def bucket(tmp_path_factory):
    """Every gs:// URL, in any test or the commands that it starts, leads to this stand-in."""
    with Bucket() as server:
        os.environ.update(server.environment(tmp_path_factory.mktemp("credentials")))
        fsspec.config.conf["gcs"] = {"token": "anon"}  # it read the environment on import
        yield server
        server.shutdown()


@pytest.fixture
def optimised():
    """For a test that computes for longer than it compiles. `make test` otherwise turns XLA's optimisations off."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def without_torch(monkeypatch):
    """The commands that the test starts find no PyTorch, as in a plain installation. That also halves their start."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "without_torch"), prepend=os.pathsep)


@pytest.fixture
def run(capfd, monkeypatch):
    """`bsf`, in this process. Returns its exit code, its output and its errors."""
    from bsf_jax.cli import main as cli

    monkeypatch.setattr(cli, "_prepare_process", lambda: None)
    return lambda *arguments: (cli.main([str(argument) for argument in arguments]), *capfd.readouterr())


@pytest.fixture(scope="session")
def texts():
    """Documents of made-up words, from one word to a few windows long."""
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abcdefgh"), rng.integers(2, 6))) for _ in range(200)]
    return [f"{i} " + " ".join(rng.choice(words, rng.integers(1, 60))) for i in range(150)]


@pytest.fixture(scope="session")
def text_file(texts, tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "documents.jsonl"
    path.write_text("".join(json.dumps({"text": text, "domain": f"d{i % 3}"}) + "\n" for i, text in enumerate(texts)))
    return path


@pytest.fixture(scope="session")
def save_gpt2(texts, tmp_path_factory):
    """Saves a small random GPT-2 with a tokenizer. Returns its folder and the PyTorch model."""
    import torch
    import transformers

    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator(texts, vocab_size=400, show_progress=False)

    def save(edit=lambda model: None, **options):
        torch.manual_seed(0)
        sizes = {"n_embd": 32, "n_head": 4, "n_layer": 3, "n_positions": 64, "vocab_size": len(tokenizer)}
        config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **options)
        model = transformers.GPT2LMHeadModel(config).eval()
        with torch.no_grad():
            for parameter in model.parameters():  # biases and norms too, which start at 0 and 1
                parameter += 0.1 * torch.randn_like(parameter)
            edit(model)
        folder = tmp_path_factory.mktemp("gpt2")
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        return folder, model

    return save


@pytest.fixture(scope="session")
def tiny_gpt2(save_gpt2):
    return save_gpt2()


@pytest.fixture(scope="session")
def stream(tiny_gpt2, text_file):
    from bsf_jax import lm
    from bsf_jax.data.stream import TextStream

    return TextStream(lm.load(tiny_gpt2[0]), layer=1, text=[text_file], max_tokens=10**6, context_length=32)


@pytest.fixture(scope="session")
def store(stream, tmp_path_factory):
    from bsf_jax.data.harvest import harvest

    return harvest(stream, tmp_path_factory.mktemp("store"), shard_tokens=2048)


@pytest.fixture(scope="session")
def planted_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("planted") / "x.npy"
    np.save(path, planted_data(tokens=8192)[0])
    return path


@pytest.fixture(scope="session")
def trained(store, tmp_path_factory):
    """The workdir of a finished run on the store."""
    from bsf_jax.training import train

    settings = {"train__tokens": 128 * 200, "checkpoint__every_steps": 100, "checkpoint__snapshots": 3, "model__k": 4}
    train(small_config(store.folder, **settings), workdir := tmp_path_factory.mktemp("trained"))
    return workdir


@pytest.fixture(scope="session")
def codes(trained, store, tmp_path_factory):
    from bsf_jax.analysis import load_dictionary
    from bsf_jax.data.sources import StoreSource, whole
    from bsf_jax.encoding.write import write_codes

    return write_codes(
        load_dictionary(trained), whole(StoreSource(store)), tmp_path_factory.mktemp("codes"), run=str(trained)
    ).folder


@pytest.fixture(scope="session")
def latched(tmp_path_factory):
    from tests.planted_latching import labelled_latching

    return labelled_latching(tmp_path_factory.mktemp("latched"))


@pytest.fixture(scope="session")
def comparison(latched):
    from bsf_jax.analysis import compare_probes

    return compare_probes(latched[0])

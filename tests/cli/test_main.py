import contextlib
import io
import json
import random
import re
import signal
import subprocess
import sys
import time

import pytest

from bsf_jax.cli.main import make_parser
from tests.commands import BSF, DEFAULT_RECIPE, train_flags


def train_arguments(data, workdir, **overrides):
    return ["train", *train_flags(data, workdir, **overrides)]


def test_help_imports_nothing_heavy():
    program = "import sys, bsf_jax.cli.main; print({'jax', 'numpy', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
    assert "--config.model.k=16" in subprocess.check_output([BSF, "train", "--help"], text=True)


def test_without_fcntl_the_command_names_the_system_and_numpy_still_applies_a_dictionary(trained):
    program = f"""
import sys
sys.modules["fcntl"] = None  # as on Windows
from bsf_jax.analysis import load_dictionary
from bsf_jax.cli.main import main
dictionary = load_dictionary({str(trained)!r})
print(dictionary.decode(dictionary.encode(dictionary.frames[:3, 0])).shape)
sys.exit(main(["train", "--workdir=unused"]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "(3, 32)\n"), done.stderr
    assert done.stderr == "bsf train: error: bsf runs on Linux. On Windows, run it inside WSL 2.\n"


def test_help_lists_every_command_in_the_order_of_the_work():
    parser = make_parser()
    listed = re.findall(r"^  ([a-z]+) ", parser.format_help(), re.MULTILINE)
    assert [name for name in listed if name in ("report", "train", "encode", "harvest")] == [
        *("harvest", "train", "encode", "report")
    ]
    with pytest.raises(SystemExit), contextlib.redirect_stderr(io.StringIO()) as errors:
        parser.parse_args(["nothing"])
    assert re.findall(r"[a-z]+", errors.getvalue().partition("choose from")[2]) == listed


def test_harvest_then_train(run, tiny_gpt2, text_file, tmp_path):
    harvest = "harvest", "--model", tiny_gpt2[0], "--layer", 2, "--text", text_file, "--context-length", 32
    code, out, _ = run(*harvest, "--tokens", "4e3", "--out", tmp_path / "store", "--json")
    assert (code, json.loads(out)["tokens"]) == (0, 4000)
    arguments = train_arguments(tmp_path / "store", tmp_path / "run", train__tokens="2.56e3")
    code, out, err = run(*arguments)
    assert code == 0
    assert "Held-out FVU: 0." in out and "top tokens" in out and "tok/s" in err
    assert json.loads(run(*arguments, "--json")[1])["metrics"]["tokens"] == 2560


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--config.model.kk=3"], "Did you mean model.k?"),
        (["--config.model.k", "33"], "model.k=33 is more than"),
        (["--config.model.k"], "needs a value"),
        (["--config=nope"], "neither a file nor one of base, cotrain"),
        (["stray.npy"], "Unexpected argument stray.npy"),
        (["--config.data.path=missing.npy"], "missing.npy does not exist"),
        (["--config.mesh.model=8"], "needs 8 devices"),
        (["--config.mesh.data=4", "--config.train.batch_size=126"], "does not divide"),
        (["--config.model.block_size=49"], "width, 48"),
        (["--config.train.batch_size=9000", "--config.train.tokens=9000"], "fewer than train.batch_size"),
        (["--workdir=s3://bucket/run"], "neither a local path nor a gs:// URL"),
        (["--config.data.width=50"], "the data has width 48"),
    ],
)
def test_bad_input_gets_one_line(run, planted_file, tmp_path, extra, message):
    code, out, err = run(*train_arguments(planted_file, tmp_path), *extra)
    assert (code, out, len(err.splitlines())) == (2, "", 1)
    assert message in err


def test_the_export_is_bit_identical_after_kills(planted_file, tmp_path):
    """With a checkpoint every other step, most kills land inside a save or a deletion. Anchors end between two."""
    settings = {"train__tokens": 128 * 60, "checkpoint__every_steps": 2, "model__num_blocks": 256}
    whole, killed = (
        [BSF, *train_arguments(planted_file, tmp_path / name, **settings, **DEFAULT_RECIPE)]
        for name in ("whole", "killed")
    )
    subprocess.run(whole, check=True, capture_output=True)
    rng, checkpoints = random.Random(0), tmp_path / "killed/checkpoints"
    for step in (2, 20, 40):
        with subprocess.Popen(killed, stderr=subprocess.DEVNULL) as process:
            while not any(int(path.name.split(".")[0]) >= step for path in checkpoints.glob("[0-9]*")):
                assert process.poll() is None
                time.sleep(0.005)
            time.sleep(rng.uniform(0, 0.1))
            process.kill()
        assert process.returncode == -signal.SIGKILL
    assert "Resuming" in subprocess.run(killed, check=True, capture_output=True, text=True).stderr
    for name in ("dictionary.safetensors", "dictionary.json"):
        assert (tmp_path / "killed/export" / name).read_bytes() == (tmp_path / "whole/export" / name).read_bytes()


def test_a_reader_that_has_gone_is_no_error(trained):
    with subprocess.Popen([BSF, "status", trained], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)

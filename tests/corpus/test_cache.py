"""The token cache: its checksums, its size limit, and a disk that is read-only."""

import errno
import os
import time
from pathlib import Path

import jax
import numpy as np
import pytest

from bsf_jax.corpus import cache, cache_limit
from bsf_jax.corpus.cache import VARIABLE, Cache
from bsf_jax.data.stream import TextStream
from bsf_jax.devices import hosts
from bsf_jax.errors import BAD_INPUT, BsfError, exit_code_of

KILOBYTE = [bytes(1000)]


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def read_sample(stream, text_file):
    """Returns the token ids and the text of a sample, which it draws through the cache."""

    def read(tokens=3000):
        drawn = TextStream(stream.model, 1, [text_file], tokens, 32)
        token_ids = drawn.read(np.arange(len(drawn.layout.window_edges) - 1), "token_ids")
        return token_ids.tolist(), [document.text for document in drawn.documents()]

    return read


def zero_the_middle(path):
    """Damages a file as a disk would, with no change to its size or its date."""
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(before.st_size // 2)
        file.write(bytes(64))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def make_read_only(monkeypatch, root):
    """Permissions do not bind the superuser, so this fails as a read-only mount does."""
    for method in ("mkdir", "touch", "unlink", "replace"):

        def refusing(path, *arguments, original=getattr(Path, method), **options):  # noqa: B008
            if path.is_relative_to(root):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS), str(path))
            return original(path, *arguments, **options)

        monkeypatch.setattr(Path, method, refusing)


def use(key, days_ago):
    """Leaves a corpus of a kilobyte, as a job did that has ended."""
    Cache(key).write("ids", KILOBYTE)
    then = time.time() - days_ago * 24 * 3600
    os.utime(Path(os.environ[VARIABLE], key, cache_limit._JOBS), (then, then))


def corpora_in(root):
    return sorted(path.name for path in root.iterdir())


@pytest.mark.parametrize("prefixes", [["ids"], ["shard"], ["sample"], ["sample", "survey"]])
def test_a_damaged_file_is_made_again(read_sample, root, prefixes, caplog):
    expected = read_sample()
    paths = [next(root.glob(f"*/{prefix}*")) for prefix in prefixes]
    contents = [path.read_bytes() for path in paths]
    for path in paths:
        zero_the_middle(path)
    assert read_sample() == expected
    assert [path.read_bytes() for path in paths] == contents
    assert "damaged" in caplog.text


@pytest.mark.parametrize("host_count", [1, 5])
def test_hosts_that_share_a_folder_check_each_file_once(host_count, monkeypatch):
    names = [f"shard-{i:02}" for i in range(40)]
    paths = [Cache("a").write(name, KILOBYTE) for name in names]
    checked = []
    monkeypatch.setattr(cache, "_is_sound", lambda path: not checked.append(path))
    monkeypatch.setattr(hosts, "gather", lambda work: host_count * [work()])
    for host in range(host_count):
        monkeypatch.setattr(jax, "process_index", lambda host=host: host)
        assert Cache("a").fetch("shard-") == paths
        assert 0 < len(checked) <= 40 * (host + 2) / host_count  # and no host does most of the work
    assert sorted(checked) == paths


def test_a_read_only_cache_gives_what_it_holds_and_refuses_the_rest(read_sample, root, monkeypatch):
    expected = read_sample()
    make_read_only(monkeypatch, root)
    assert read_sample() == expected
    zero_the_middle(next(root.glob("*/ids.*")))
    for tokens in (3000, 5000):
        with pytest.raises(OSError, match=f"Read-only file system. Set {VARIABLE}") as raised:
            read_sample(tokens)
        assert exit_code_of(raised.value) == BAD_INPUT


def test_the_corpora_that_were_used_longest_ago_make_room(root, monkeypatch):
    for key, days_ago in {"a": 2, "b": 4, "c": 3, "d": 5}.items():
        use(key, days_ago)
    assert Cache("d").fetch("ids")  # reading counts as use
    monkeypatch.setenv(cache_limit.VARIABLE, "3.5e-6")
    Cache("new").check_space(1000)
    assert corpora_in(root) == ["a", "d", "new"]


def test_only_corpora_that_no_living_job_uses_are_deleted(root, monkeypatch):
    use("ended", days_ago=0)
    use("running", days_ago=9)
    use("killed", days_ago=0)
    jobs = [Cache("running"), Cache("killed")]
    (heartbeat,) = (root / "killed" / cache_limit._JOBS).iterdir()
    os.utime(heartbeat, (0, 0))
    (root / "my_model").mkdir()
    (root / "my_model" / "model.safetensors").write_bytes(bytes(100))
    (root / "notes.txt").touch()

    monkeypatch.setenv(cache_limit.VARIABLE, "0")
    Cache("new").write("ids", KILOBYTE)
    assert corpora_in(root) == ["my_model", "new", "notes.txt", "running"]
    assert jobs[0].fetch("ids")


def test_a_stream_keeps_its_corpus_for_as_long_as_it_runs(stream, text_file, root, monkeypatch):
    monkeypatch.setattr(cache_limit, "_HEARTBEAT_SECONDS", 0.01)
    running = TextStream(stream.model, 1, [text_file], 500, 32)
    (heartbeat,) = root.glob(f"*/{cache_limit._JOBS}/*")
    os.utime(heartbeat, (0, 0))
    deadline = time.monotonic() + 60
    while not heartbeat.stat().st_mtime and time.monotonic() < deadline:
        time.sleep(0.01)
    monkeypatch.setenv(cache_limit.VARIABLE, "0")
    Cache("new").check_space(1)
    assert next(running.documents()).text


@pytest.mark.parametrize("limit", ["50GB", "-1", "nan"])
def test_a_limit_that_is_no_number_of_gigabytes_is_refused(limit, monkeypatch):
    monkeypatch.setenv(cache_limit.VARIABLE, limit)
    with pytest.raises(BsfError, match="must be a number of gigabytes"):
        Cache("a").check_space(1)

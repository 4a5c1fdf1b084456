"""The rule for bad input, passing faults and damage, on real errors."""

import errno
import http.server
import threading
import time

import pytest

from bsf_jax.errors import BsfError, Damaged, exit_code_of
from bsf_jax.formats import files, paths
from bsf_jax.left_out import Counts
from bsf_jax.readers import text


def code_of(action):
    with pytest.raises((OSError, BsfError)) as caught:
        action()
    return exit_code_of(caught.value)


def test_a_path_that_cannot_be_used_is_bad_input(tmp_path):
    (tmp_path / "file").touch()
    for path in ("missing/a.json", "file/a.json", 300 * "x"):
        assert code_of(lambda path=path: files.write_json(tmp_path / path, {})) == 2
        assert code_of(lambda path=path: files.read_json(tmp_path / path)) == 2
    assert code_of(lambda: files.write_json(paths.to_path("gs://other/a.json"), {})) == 2


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EIO, errno.ESTALE, errno.ETIMEDOUT])
def test_a_write_that_fails_is_a_passing_fault_and_keeps_the_old_file(tmp_path, number):
    files.write_json(tmp_path / "a.json", "old")

    def write():
        with files.replacing(tmp_path / "a.json"):
            raise OSError(number, "It failed")

    assert code_of(write) == 74
    assert files.read_json(tmp_path / "a.json") == "old"


def test_a_file_that_is_cut_short_is_damaged(tmp_path):
    (tmp_path / "short").write_text('{"a": ')
    for read in (files.read_json, files.read_tensors):
        with pytest.raises(Damaged):
            read(tmp_path / "short")


@pytest.mark.parametrize(("status", "code"), [(503, 74), (429, 74), (401, 74), (403, 2)])
def test_a_buckets_errors_follow_the_same_rule(bucket, monkeypatch, status, code):
    path = paths.to_path("gs://bucket/folder/a.json")
    monkeypatch.setattr("gcsfs.retry.is_retriable", lambda error: False)  # it would try for half a minute
    monkeypatch.setattr(bucket, "refusal", lambda method, url: status)
    actions = [
        lambda: paths.to_path(str(path)),
        lambda: paths.names_in(path.parent),
        lambda: paths.read_range(path, 0, 1),
        lambda: files.read_json(path),
        lambda: files.write_json(path, {}),
    ]
    assert [code_of(action) for action in actions] == [code] * len(actions)


@pytest.mark.parametrize(
    ("status", "headers", "code"),
    [
        (503, {}, 74),
        (429, {}, 74),
        (None, {}, 74),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, 74),
        (401, {"X-Error-Code": "RepoNotFound"}, 2),
        (401, {"X-Error-Code": "GatedRepo"}, 2),
        (403, {}, 2),
    ],
)
def test_a_data_set_on_the_hub_follows_the_same_rule(tmp_path, monkeypatch, status, headers, code):
    import datasets
    import huggingface_hub

    asked = []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if status:  # otherwise it hangs up
                self.send_response(status)
                for name, value in (headers | {"Content-Length": "0"}).items():
                    self.send_header(name, value)
                self.end_headers()

        do_HEAD = do_GET

    monkeypatch.setattr(time, "sleep", lambda seconds: None)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", url)
        found = code_of(lambda: list(text.read_file("dataset:some/text", "text", None, Counts())))
        server.shutdown()
    assert found == code
    assert any("some/text" in path for path in asked)

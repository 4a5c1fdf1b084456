"""Weights & Biases' real client, against a server that fails."""

import contextlib
import http.server
import threading
import types

import pytest

from bsf_jax.config import load_config
from bsf_jax.errors import BsfError
from bsf_jax.training.wandb import open_wandb


@pytest.fixture
def log_a_line(tmp_path, monkeypatch):
    """Returns a function that logs an FVU of 0.4375, while the server answers with a given status."""
    import wandb

    class Failing(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_error(self.server.status)

    def log(status, has_begun):
        server.status = status
        workdir = types.SimpleNamespace(folder=tmp_path, id="abc", is_used=has_begun)
        with contextlib.ExitStack() as stack:
            open_wandb(load_config("base", {"log.wandb_project": "me/mine"}), workdir, stack)(
                {"step": 1, "fvu": 0.4375}
            )

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Failing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        settings = {"BASE_URL": f"http://127.0.0.1:{server.server_port}", "API_KEY": 40 * "a", "INIT_TIMEOUT": "1"}
        settings |= {f"{name}_DIR": str(tmp_path / "home") for name in ("CACHE", "CONFIG", "DATA")}
        for name, value in (settings | {"MODE": "online", "ERROR_REPORTING": "false"}).items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        yield log
        wandb.teardown()
        server.shutdown()


@pytest.mark.parametrize(("status", "has_begun"), [pytest.param(503, False, marks=pytest.mark.long), (401, True)])
def test_a_run_goes_on_offline_and_says_how_to_upload_it(log_a_line, tmp_path, caplog, status, has_begun):
    log_a_line(status, has_begun)
    (record,) = tmp_path.glob("wandb/offline-*/*.wandb")
    assert b"0.4375" in record.read_bytes()
    assert f"wandb sync --id=abc {record.parent}" in caplog.text


def test_a_wrong_key_ends_a_new_run_at_once(log_a_line):
    with pytest.raises(BsfError, match="refused the run"):
        log_a_line(401, has_begun=False)

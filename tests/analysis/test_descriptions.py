"""Descriptions, through the real client, from a server on this machine that knows the truth."""

import http.server
import json
import re
import threading

import pytest

from bsf_jax.analysis import Judge, describe_blocks, discover_manifolds, judge_families
from bsf_jax.errors import BsfError
from tests.planted_text import planted_text


def oracle(question):
    if question.startswith("Do most"):
        return "Yes." if "january" in question else "no, they do not"
    if "between << and >>" in question:
        return "words that begin with " + re.search(r"<<(w\d+x)", question)[1]
    stem = re.search(r"begin with (\w+)", question)[1]
    if "Which domain" in question:
        return "Law." if int(stem[1:-1]) % 2 else "law or medicine"
    return "Yes" if stem in question.partition("Passage:")[2] else "**No**"


class Server(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.calls, self.headers = oracle, [], []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        question = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
        self.server.calls.append(question), self.server.headers.append(str(self.headers))
        answer = self.server.answer(question)
        self.send_response(answer if isinstance(answer, int) else 200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": answer}}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def planted():
    return planted_text()


def describe(planted, server, tmp_path, **options):
    return describe_blocks(
        planted, Judge(server.url, "oracle", tmp_path / "cache"), blocks=range(6, 30, 3), per_decile=1, **options
    )


def test_true_descriptions_score_one_and_shuffled_ones_do_not(planted, server, tmp_path):
    announced = describe(planted, server, tmp_path, dry_run=True)["calls"]
    assert not server.calls
    result = describe(planted, server, tmp_path)
    assert 0.9 * announced < len(server.calls) <= announced
    assert result["score"]["by_decile"] == [1] * 10 and result["score"]["interval"] == [1, 1]
    assert result["shuffled"]["interval"][1] < 1
    assert result["unusable"] == {"descriptions": 0, "domains": 4, "score": 0, "shuffled": 0}
    assert result["labels"] == "model-labelled"


def test_the_scorer_sees_other_documents_and_no_marks(planted, server, tmp_path):
    describe(planted, server, tmp_path)
    shown = "".join(call for call in server.calls if "between <<" in call).replace("<<", "").replace(">>", "")
    passages = [call.split("Passage: ")[1].split("\n")[0] for call in server.calls if "Passage: " in call]
    assert passages and not any("<<" in passage or passage in shown for passage in passages)


def test_failures_are_retried_and_a_stopped_job_resumes(planted, server, tmp_path):
    server.answer = lambda question: (
        401 if len(server.calls) > 50 else 429 if server.calls.count(question) == 1 else oracle(question)
    )
    with pytest.raises(BsfError, match="same command resumes"):
        describe(planted, server, tmp_path)
    with (tmp_path / "cache").open("a") as cache:
        cache.write('\n["cut short", "by a ki')
    server.answer, server.calls = oracle, []
    assert describe(planted, server, tmp_path)["score"]["accuracy"] == 1
    assert not any("between <<" in call for call in server.calls)
    server.calls = []
    describe(planted, server, tmp_path)
    assert not server.calls


def test_unusable_answers_are_counted_and_not_guessed(planted, server, tmp_path):
    server.answer = lambda question: "Not sure, maybe yes" if "Passage:" in question else oracle(question)
    result = describe(planted, server, tmp_path)
    assert (result["score"]["accuracy"], result["unusable"]["score"]) == (None, 8 * 20)
    json.dumps(result, allow_nan=False)


def test_the_judge_is_asked_about_families(planted, server, tmp_path):
    judged = judge_families(discover_manifolds(planted), Judge(server.url, "oracle", tmp_path / "cache"))
    assert {each.shape: each.is_family for each in judged} == {"ring": True, "line": False, "clusters": False}


def test_the_command_sends_no_key_unless_asked(run, codes, server, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID"):
        monkeypatch.setenv(name, "secret")
    server.answer = lambda question: "yes, law"
    command = "describe", codes, "--endpoint", server.url, "--per-decile=1", "--count=2"
    assert "Balanced accuracy: 0.500" in run(*command, "--judge=one")[1]
    assert "secret" not in "".join(server.headers)
    assert run(*command, "--judge=two", "--api-key-env=OPENAI_API_KEY")[0] == 0
    assert "Bearer secret" in server.headers[-1]

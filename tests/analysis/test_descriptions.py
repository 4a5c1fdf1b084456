"""Descriptions, through the real client, from a server on this machine that knows the truth."""

import functools
import hashlib
import http.server
import json
import re
import shutil
import threading

import pytest

from bsf_jax import left_out
from bsf_jax.analysis import Judge, describe_blocks, discover_manifolds, judge_families
from bsf_jax.analysis.descriptions.describing import merge_descriptions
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


def completion(content, finish_reason="stop", usage=None, **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish_reason}
    return 200, {"choices": [choice], "usage": usage}


def refusal(message, status=400, **more):
    return status, {"error": {"message": message, **more}}


def plain_reply(request, answer):
    return refusal("No.", answer) if isinstance(answer, int) else completion(answer)


def budget_of(request):
    return request.get("max_completion_tokens") or request.get("max_tokens") or 10**6


def openai_reasoner(request, answer):
    """Refuses the older options, and spends 900 unseen tokens before it answers."""
    if "max_tokens" in request:
        return refusal("Unsupported parameter: 'max_tokens' is not supported with this model.", param="max_tokens")
    if request.get("temperature", 1) != 1:
        return refusal("Unsupported value: 'temperature' does not support 0 with this model.", param="temperature")
    usage = {"completion_tokens_details": {"reasoning_tokens": min(900, budget_of(request))}}
    return completion("", "length", usage) if budget_of(request) < 950 else completion(answer, usage=usage)


def openai_reasoner_that_fails(request, answer):
    if budget_of(request) < 950:
        return refusal("Could not finish the message because max_tokens or model output limit was reached.")
    return openai_reasoner(request, answer)


def vllm_thinker(opening, request, answer):
    """Has a context of 4,096. `opening` is None with a reasoning parser, and "" if the template writes <think>."""
    if 4096 < budget_of(request) < 10**6:
        return refusal(f"This model's maximum context length is 4096 tokens. You requested {budget_of(request)}.")
    thinking = " ".join(["No, wait."] * min(300, budget_of(request) // 3))
    if budget_of(request) < 950:
        return (
            completion(None, "length", reasoning=thinking)
            if opening is None
            else completion(opening + thinking, "length")
        )
    if opening is None:
        return completion(f"\n\n{answer}", reasoning=thinking)
    return completion(f"{opening}{thinking}\n</think>\n\n{answer}")


class Server(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.answer, self.calls, self.headers = oracle, [], []
        self.reply = plain_reply
        self.requests = []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        question = request["messages"][0]["content"]
        self.server.requests.append(request)
        self.server.calls.append(question)
        self.server.headers.append(str(self.headers))
        status, body = self.server.reply(request, self.server.answer(question))
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Retry-After-Ms", "1")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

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


@pytest.mark.parametrize(
    "reply",
    [
        openai_reasoner,
        openai_reasoner_that_fails,
        *(functools.partial(vllm_thinker, each) for each in (None, "", "<think>")),
    ],
)
def test_models_that_think_are_answered_by_what_follows(server, tmp_path, reply):
    server.reply = reply
    server.answer = str.upper
    questions = [f"yes {i}" for i in range(10)]
    judge = Judge(server.url, "thinker", tmp_path / "cache", concurrency=1)
    assert judge.ask(questions, 4, "Asking") == [question.upper() for question in questions]
    assert len(server.calls) <= len(questions) + 2  # only the first question is asked again


def test_a_plain_model_gets_temperature_0_and_no_room_to_ramble(server, tmp_path):
    server.answer = str
    server.reply = lambda _, answer: completion(answer, "length" if "and" in answer else "stop")
    judge = Judge(server.url, "plain", tmp_path / "cache", concurrency=1)
    assert judge.ask(["yes", "and so on and"], 4, "Asking") == ["yes", ""]
    assert [request["temperature"] for request in server.requests] == [0, 0]


@pytest.mark.parametrize("reply", [completion(""), completion("Yes, bu", "length"), completion("<think> Okay")])
def test_empty_and_cut_off_replies_are_asked_again(server, tmp_path, reply):
    server.answer = str
    server.reply = lambda *_: reply
    assert Judge(server.url, "one", tmp_path / "cache").ask(["No."], 4, "Asking") == [""]
    assert not (tmp_path / "cache").read_text()
    server.reply = plain_reply
    assert Judge(server.url, "one", tmp_path / "cache").ask(["No."], 4, "Asking") == ["No."]


def test_only_whole_answers_are_taken_from_a_first_release_cache(server, tmp_path):
    old = {"a": "It fires on months.", "b": "", "c": "<think> Okay, so", "d": "So the user wants" + " this," * 22}
    with (tmp_path / "cache").open("w") as cache:
        for question, reply in old.items():
            key = hashlib.sha256(json.dumps([server.url, "one", 48, question]).encode()).hexdigest()
            cache.write(f"\n{json.dumps([key, reply])} ")
    server.answer = str.upper
    assert Judge(server.url, "one", tmp_path / "cache").ask(list(old), 48, "Asking") == [old["a"], "B", "C", "D"]
    assert sorted(server.calls) == ["b", "c", "d"]


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        *((refusal("Later.", status), ConnectionError) for status in (408, 429, 500, 503)),
        (refusal("Pay first.", 429, code="insufficient_quota"), BsfError),
        (refusal("No such model.", 404), BsfError),
        (refusal("The prompt has too many tokens."), BsfError),
    ],
)
def test_a_busy_judge_is_a_passing_fault(server, tmp_path, reply, kind):
    server.answer = str
    server.reply = lambda *_: reply
    with pytest.raises(kind, match="same command resumes"):
        Judge(server.url, "one", tmp_path / "cache").ask(["a"], 4, "Asking")


@pytest.mark.parametrize(
    "refused", [refusal("Filtered."), refusal("Over 4096 tokens."), refusal("Flagged.", 403), refusal("Long.", 413)]
)
def test_a_question_that_is_refused_is_unanswered_at_every_run(server, tmp_path, refused):
    server.answer = str
    server.reply = lambda _, answer: refused if "rude" in answer else completion(answer)
    for _ in range(2):
        judge = Judge(server.url, "one", tmp_path / "cache", concurrency=1)
        with left_out.collecting() as omissions:
            assert judge.ask(["rude", "a", "b"], 4, "Asking") == ["", "a", "b"]
        assert [(each.count, each.unit) for each in omissions] == [(1, "question")]
    # The refusal was the question's fault, so the others keep their limit.
    assert all(budget_of(each) < 1000 for each in server.requests if each["messages"][0]["content"] != "rude")
    assert judge.ask(["rude"], 4, "Asking") == [""]
    with pytest.raises(BsfError, match=f"refused every question.*{refused[1]['error']['message']}"):
        judge.ask(["rude", "ruder"], 4, "Asking")


def test_a_refused_passage_is_left_out_of_the_score(planted, server, tmp_path):
    options = {"blocks": [6, 9], "per_decile": 1}
    describe_blocks(planted, Judge(server.url, "first", tmp_path / "cache"), **options)
    passage = next(call.partition("Passage:")[2] for call in server.calls if "Passage:" in call)
    server.answer = lambda question: 400 if question.endswith(passage) else oracle(question)
    server.calls = []
    result = describe_blocks(planted, Judge(server.url, "second", tmp_path / "cache"), **options)
    refused = sum(call.endswith(passage) for call in server.calls)
    assert result["unusable"]["score"] + result["unusable"]["shuffled"] == refused >= 2
    assert result["score"]["accuracy"] == 1


def test_the_headline_covers_every_block_described(run, codes, server, tmp_path):
    shutil.copytree(codes, tmp_path / "codes", ignore=shutil.ignore_patterns("descriptions.json", "answers.jsonl"))
    command = "describe", tmp_path / "codes", "--endpoint", server.url, "--per-decile=1", "--json"
    server.answer = lambda question: "yes" if len(question) % 2 else "no"
    first = json.loads(run(*command, "--judge=one", "--count=3")[1])
    again = [row["block"] for row in first["blocks"]]
    run(*command, "--judge=two", "--blocks", again[0])
    run(*command, "--judge=one", "--blocks", again[0])
    run(*command, "--judge=one", "--blocks", again[1], "--per-decile=0")
    saved = json.loads((tmp_path / "codes" / "descriptions.json").read_text())
    assert (saved["scored_blocks"], saved["score"], saved["shuffled"]) == (3, first["score"], first["shuffled"])
    assert len(saved["other_judges"]["two"]["blocks"]) == 1


def test_scores_are_pooled_over_commands(planted, server, tmp_path):
    judge = Judge(server.url, "oracle", tmp_path / "cache")
    right = describe_blocks(planted, judge, blocks=[6, 9, 12], per_decile=1)
    server.answer = lambda question: "yes" if "Passage:" in question else oracle(question)
    guessed = describe_blocks(planted, judge, blocks=[15], per_decile=1)
    assert merge_descriptions(right, guessed)["score"]["accuracy"] == pytest.approx((3 * 1 + 0.5) / 4)
    without_counts = [{key: row[key] for key in ("block", "description", "domain", "score")} for row in right["blocks"]]
    assert merge_descriptions(right | {"blocks": without_counts}, guessed)["score"] == right["score"]


def test_the_judge_is_asked_about_families(planted, server, tmp_path):
    judged = judge_families(discover_manifolds(planted), Judge(server.url, "oracle", tmp_path / "cache"))
    assert {each.shape: each.is_family for each in judged} == {"ring": True, "line": False, "clusters": False}


def test_the_command_sends_no_key_unless_asked(run, codes, server, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "secret")
    names = ["Authorization", "authorization", "X-Api-Key", "openai-project", "User-Agent", "content-type"]
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "\n".join(f"{name}: secret" for name in names))
    monkeypatch.setenv("MY_KEY", "mine")
    server.answer = lambda question: "yes, law"
    command = "describe", codes, "--endpoint", server.url, "--per-decile=1", "--count=2"
    assert "Balanced accuracy: 0.500" in run(*command, "--judge=one")[1]
    assert "secret" not in "".join(server.headers)
    assert run(*command, "--judge=two", "--api-key-env=MY_KEY")[0] == 0
    assert {"authorization: bearer mine", "content-type: application/json"} <= set(
        server.headers[-1].lower().split("\n")
    )
    assert "secret" not in "".join(server.headers)

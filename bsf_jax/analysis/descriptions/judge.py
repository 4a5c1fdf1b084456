"""Asks a language model behind an OpenAI-compatible endpoint. Answers are saved, so no question is paid for twice."""

import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm.contrib.concurrent import thread_map

from bsf_jax import left_out
from bsf_jax.analysis.descriptions import earlier_releases
from bsf_jax.errors import BsfError, cause_of
from bsf_jax.formats.paths import PathLike

_RETRIES = 5
_ADVICE = "The answers so far are kept, and the same command resumes."
_SPARE_TOKENS = 512  # for a model that says more than it was asked to
_THINKING_TOKENS = 16384
_BUSY_STATUSES = (408, 409, 429)  # HTTP statuses that are worth a later try, as are all from 500
_REFUSING_STATUSES = (400, 403, 413, 422, 451)  # these may be about one question, as from a content filter
_THINKING_STARTS = re.compile(r"<(?:\w+:)?think(?:ing)?>|\[THINK\]")
_THINKING_ENDS = re.compile(r"</(?:\w+:)?think(?:ing)?>|\[/THINK\]")


class Judge:
    """A language model that describes blocks and answers questions about them.

    It is first asked for a short reply at temperature 0. If it turns out to be a reasoning model, it gets a large
    budget of tokens from then on, and only the text after its thinking is read.

    Args:
        endpoint: The server's URL, which usually ends in /v1. Nothing is sent until a question is asked.
        model: The model's name on that server.
        cache: The file in which answers are saved, and from which they are reused.
        api_key: The server's key. No key or other header is taken from the environment.
        concurrency: How many requests to make at once.

    >>> Judge("http://127.0.0.1:8000/v1", "my-model", "answers.jsonl").model
    'my-model'
    """

    def __init__(self, endpoint: str, model: str, cache: PathLike, api_key: str | None = None, concurrency: int = 8):
        import openai

        if not re.match("https?://", endpoint):
            raise BsfError(f"The endpoint must be a URL, such as http://127.0.0.1:8000/v1, not {endpoint!r}.")
        self.model = model
        self._endpoint = endpoint
        self._cache = Path(cache).expanduser()
        self._concurrency = concurrency
        self._client = openai.OpenAI(base_url=endpoint, api_key=api_key or "none", max_retries=_RETRIES)
        # The client fills its default headers from the environment, so each request drops them all, and sets its own.
        own = {
            "Accept": "application/json",
            "Content-Type": "application/json",
            "Authorization": f"Bearer {api_key}" if api_key else openai.omit,
        }
        dropped = {name: openai.omit for name in self._client.default_headers if name not in own}
        self._headers: dict[str, Any] = dropped | own
        self._answers = _read_cache(self._cache)
        self._thinks: bool | None = None  # None until a reply shows which
        self._refused_options: set[str] = set()
        self._has_answered = False

    def ask(self, questions: Sequence[str], most_tokens: int, title: str) -> list[str]:
        """Returns an answer for each question.

        A question that the server refuses gives "", and so does a reply that is empty or cut off. Neither is saved, so
        a later call asks again. It is an error if the server refuses every question.

        Args:
            questions: Each is sent as a chat of one message.
            most_tokens: About how long an answer should be.
            title: The label of the progress bar.
        """
        import openai

        answers = {question: self._saved_answer(question, most_tokens) for question in questions}
        unanswered = [question for question, answer in answers.items() if not answer]
        refusals: dict[str, str] = {}
        self._cache.parent.mkdir(parents=True, exist_ok=True)
        with self._cache.open("ab", buffering=0) as cache:

            def fetch(question: str) -> None:
                try:
                    answers[question] = self._answer(question, most_tokens)
                except openai.APIStatusError as error:
                    if error.status_code not in _REFUSING_STATUSES:
                        raise
                    refusals[question] = cause_of(error)
                if answers[question]:
                    self._answers[self._key(question)] = answers[question]
                    cache.write(f"\n{json.dumps([self._key(question), answers[question]])} ".encode())

            try:
                thread_map(fetch, unanswered, max_workers=self._concurrency, desc=title, unit="call", delay=1)
            except openai.OpenAIError as error:
                kind = ConnectionError if _may_work_later(error) else BsfError
                raise kind(f"The judge at {self._endpoint} failed ({cause_of(error)}). {_ADVICE}") from error
        self._has_answered |= any(answers.values())
        self._report_refusals([refusals[question] for question in unanswered if question in refusals], len(answers))
        return [answers[question] for question in questions]

    def _report_refusals(self, causes: Sequence[str], num_questions: int) -> None:
        """Counts the questions that the server refused. Raises if it refused all, as for a wrong model's name."""
        if not causes:
            return
        is_lone_refusal = len(causes) == 1 and self._has_answered
        if len(causes) == num_questions and not is_lone_refusal:
            raise BsfError(f"The judge at {self._endpoint} refused every question ({causes[0]}). {_ADVICE}")
        left_out.report(len(causes), "question", f"refused by the judge ({causes[0]})")

    def _key(self, *request: object) -> str:
        return hashlib.sha256(json.dumps([self._endpoint, self.model, *request]).encode()).hexdigest()

    def _saved_answer(self, question: str, most_tokens: int) -> str:
        """Returns the cache's answer, or "" if it has none that is whole."""
        earlier = earlier_releases.whole_reply(self._answers.get(self._key(most_tokens, question), ""), most_tokens)
        return self._answers.get(self._key(question)) or _without_thinking(earlier)

    def _answer(self, question: str, most_tokens: int) -> str:
        """Asks one question, with a short budget unless the model is known to think."""
        if not self._thinks:
            answer = self._call(question, {"max_completion_tokens": most_tokens + _SPARE_TOKENS, "temperature": 0})
            # If a model that does not think is cut off, it rambles, and a larger budget would only be slower.
            if answer is not None or self._thinks is False:
                return answer or ""
        # At temperature 0, long thinking tends to repeat itself for ever.
        return self._call(question, {"max_completion_tokens": _THINKING_TOKENS}) or ""

    def _call(self, question: str, wanted: dict[str, Any]) -> str | None:
        """Returns the answer to one request, or None if it is cut off. It drops an option that the endpoint refuses."""
        import openai

        options = {name: value for name, value in wanted.items() if name not in self._refused_options}
        try:
            completion = self._client.chat.completions.create(
                model=self.model,
                messages=[{"role": "user", "content": question}],
                extra_headers=self._headers,
                **options,
            )
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            if "output limit was reached" in str(error):  # OpenAI's error when reasoning takes the whole budget
                self._thinks = True
                return None
            # A server with a short context refuses a large budget. With none, it allows what fits.
            name = "temperature" if "temperature" in str(error) else "max_completion_tokens"
            if name not in options or not re.search("temperature|token", str(error)):
                raise
            answer = self._call(question, {other: value for other, value in options.items() if other != name})
            self._refused_options.add(name)  # only a reply shows that the option was at fault, and not the question
            return answer
        if not getattr(completion, "choices", None):
            raise BsfError(f"{self._endpoint} did not answer with a chat completion. Its URL usually ends in /v1.")
        return self._read(completion)

    def _read(self, completion: Any) -> str | None:
        """Returns a reply's answer, or None if it is cut off. It notes whether the model thinks, if the reply shows."""
        choice = completion.choices[0]
        text = getattr(choice.message, "content", None) or ""  # a filtered reply may have no message
        answer = _without_thinking(text)
        is_cut_off = choice.finish_reason in ("length", "content_filter")
        # Thinking may be in the text, in a field of its own (vLLM), or only counted (OpenAI).
        signs_of_thinking = [
            _THINKING_STARTS.search(text) or _THINKING_ENDS.search(text),
            getattr(choice.message, "reasoning", None) or getattr(choice.message, "reasoning_content", None),
            getattr(getattr(completion.usage, "completion_tokens_details", None), "reasoning_tokens", None),
            is_cut_off and not answer,
        ]
        if any(signs_of_thinking):
            self._thinks = True
        elif not is_cut_off and self._thinks is None:  # cut-off text may be thinking, if the template wrote <think>
            self._thinks = False
        return None if is_cut_off else answer


def yes_or_no(answer: str) -> bool | None:
    """Returns True if an answer starts with "yes", False if it starts with "no", and otherwise None."""
    found = re.match(r"\W*(?:answer\W+)?(yes|no)\b", answer, re.IGNORECASE)
    return found[1].lower() == "yes" if found else None


def _read_cache(path: Path) -> dict[str, str]:
    """Returns the saved answers by key. A line that lacks its last space was cut short, and is skipped."""
    lines = path.read_bytes().split(b"\n") if path.exists() else []
    return dict(json.loads(line) for line in lines if line.endswith(b'"] '))


def _without_thinking(text: str) -> str:
    """Returns the text after the model's thinking, or "" if the thinking never ends."""
    after = _THINKING_ENDS.split(text)[-1]
    return "" if _THINKING_STARTS.search(after) else after.strip()


def _may_work_later(error: Exception) -> bool:
    """Says whether the same request might work later: after a timeout, a rate limit or a server's error."""
    import openai

    if isinstance(error, openai.APIStatusError):
        is_busy = error.status_code in _BUSY_STATUSES and error.code != "insufficient_quota"
        return is_busy or error.status_code >= 500
    return isinstance(error, openai.APIConnectionError)

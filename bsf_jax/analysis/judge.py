"""A language model behind an OpenAI-compatible endpoint. Every answer is kept, so no question is paid for twice."""

import concurrent.futures
import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from bsf_jax.errors import BsfError, cause_of

_RETRIES = 5
_SPARE_TOKENS = 512  # for a model that says more than it was asked to
_THINKING_TOKENS = 16384
_PASSING_STATUSES = (408, 409, 429)  # and all from 500
_THINKING_STARTS = re.compile(r"<(?:\w+:)?think(?:ing)?>|\[THINK\]")
_THINKING_ENDS = re.compile(r"</(?:\w+:)?think(?:ing)?>|\[/THINK\]")


class _Reply(NamedTuple):
    answer: str  # without any thinking
    is_cut_off: bool
    shows_thinking: bool


class Judge:
    """Asks first for a short reply at temperature 0. A model that turns out to think gets room to, from then on."""

    def __init__(self, endpoint: str, model: str, cache: Path, api_key: str | None = None, concurrency: int = 8):
        import openai

        if not re.match("https?://", endpoint):
            raise BsfError(f"The endpoint must be a URL, such as http://127.0.0.1:8000/v1, not {endpoint!r}.")
        self.model = model
        self._endpoint = endpoint
        self._cache = cache
        self._concurrency = concurrency
        # Left unset, these would be taken from the environment, and sent to whatever the endpoint is.
        hidden: Any = {"OpenAI-Organization": openai.omit, "OpenAI-Project": openai.omit}
        self._client = openai.OpenAI(
            base_url=endpoint, api_key=api_key or "none", max_retries=_RETRIES, default_headers=hidden
        )
        lines = cache.read_bytes().split(b"\n") if cache.exists() else []
        self._answers: dict[str, str] = dict(json.loads(line) for line in lines if line.endswith(b'"] '))
        self._thinks: bool | None = None  # None until a reply shows which
        self._refused: set[str] = set()  # the options that the endpoint does not take

    def ask(self, questions: Sequence[str], most_tokens: int, doing: str) -> list[str]:
        """Returns an answer for each question, which should fit in `most_tokens`. `doing` names the progress bar.

        A reply that is empty or cut off gives "". It is not kept, so the next command asks again.
        """
        import openai

        answers = {question: self._kept_answer(question, most_tokens) for question in questions}
        left = [question for question, answer in answers.items() if not answer]
        self._cache.parent.mkdir(parents=True, exist_ok=True)
        with self._cache.open("ab", 0) as cache, concurrent.futures.ThreadPoolExecutor(self._concurrency) as pool:

            def fetch(question: str) -> None:
                answers[question] = self._answer(question, most_tokens)
                if answers[question]:
                    self._answers[self._key(question)] = answers[question]
                    # A line that a kill cuts short lacks its last space, and is skipped when read.
                    cache.write(f"\n{json.dumps([self._key(question), answers[question]])} ".encode())

            try:
                list(tqdm(pool.map(fetch, left), total=len(left), desc=doing, unit="call", delay=1))
            except openai.OpenAIError as error:
                advice = "The answers so far are kept, and the same command resumes."
                kind = ConnectionError if _is_passing(error) else BsfError
                raise kind(f"The judge at {self._endpoint} failed ({cause_of(error)}). {advice}") from error
        return [answers[question] for question in questions]

    def _key(self, *request: object) -> str:
        return hashlib.sha256(json.dumps([self._endpoint, self.model, *request]).encode()).hexdigest()

    def _kept_answer(self, question: str, most_tokens: int) -> str:
        """Returns the cache's answer, or "" if it has none that is whole."""
        if answer := self._answers.get(self._key(question)):
            return answer
        # The first release kept every reply, under a key with its budget. One that comes near that may be cut off.
        reply = self._answers.get(self._key(most_tokens, question), "")
        estimated_tokens = len(re.findall(r"[A-Za-z]{1,8}|\S", reply))
        return _without_thinking(reply) if estimated_tokens < 0.75 * most_tokens else ""

    def _answer(self, question: str, most_tokens: int) -> str:
        if not self._thinks:
            reply = self._call(question, {"max_completion_tokens": most_tokens + _SPARE_TOKENS, "temperature": 0})
            self._learn_from(reply)
            if not reply.is_cut_off:
                return reply.answer
            if self._thinks is False:
                return ""  # it rambles, and more room would only be slower
        # At temperature 0, long thinking tends to repeat itself for ever.
        reply = self._call(question, {"max_completion_tokens": _THINKING_TOKENS})
        self._learn_from(reply)
        return "" if reply.is_cut_off else reply.answer

    def _learn_from(self, reply: _Reply) -> None:
        # Some templates open the thinking themselves, so text that is cut off says nothing either way.
        if reply.shows_thinking or (reply.is_cut_off and not reply.answer):
            self._thinks = True
        elif not reply.is_cut_off and self._thinks is None:
            self._thinks = False

    def _call(self, question: str, wanted: dict[str, Any]) -> _Reply:
        """Makes one request. It drops an option that the endpoint refuses, and tries again."""
        import openai

        options = {name: value for name, value in wanted.items() if name not in self._refused}
        try:
            completion = self._client.chat.completions.create(
                model=self.model, messages=[{"role": "user", "content": question}], **options
            )
        except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
            if "output limit was reached" in str(error):  # OpenAI's error when reasoning takes the whole budget
                return _Reply("", is_cut_off=True, shows_thinking=True)
            # A server with a short context refuses a large budget. With none, it allows what fits.
            name = "temperature" if "temperature" in str(error) else "max_completion_tokens"
            if name not in options or not re.search("temperature|token", str(error)):
                raise
            self._refused.add(name)
            return self._call(question, wanted)
        if not getattr(completion, "choices", None):
            raise BsfError(f"{self._endpoint} did not answer with a chat completion. Its URL usually ends in /v1.")
        return _read(completion)


def yes_or_no(answer: str) -> bool | None:
    """None unless it opens with one of the two."""
    found = re.match(r"\W*(?:answer\W+)?(yes|no)\b", answer, re.IGNORECASE)
    return found[1].lower() == "yes" if found else None


def _read(completion: Any) -> _Reply:
    """Thinking may be in the text, in a field of its own as under vLLM, or only counted, as by OpenAI."""
    choice = completion.choices[0]
    text = choice.message.content or ""
    details = getattr(completion.usage, "completion_tokens_details", None)
    signs = [
        _THINKING_STARTS.search(text) or _THINKING_ENDS.search(text),
        getattr(choice.message, "reasoning", None) or getattr(choice.message, "reasoning_content", None),
        getattr(details, "reasoning_tokens", None),
    ]
    return _Reply(_without_thinking(text), choice.finish_reason in ("length", "content_filter"), any(signs))


def _without_thinking(text: str) -> str:
    after = _THINKING_ENDS.split(text)[-1]
    return "" if _THINKING_STARTS.search(after) else after.strip()


def _is_passing(error: Exception) -> bool:
    """Says whether the same request might work later: after a timeout, a rate limit or a server's error."""
    import openai

    if isinstance(error, openai.APIStatusError):
        is_busy = error.status_code in _PASSING_STATUSES and error.code != "insufficient_quota"
        return is_busy or error.status_code >= 500
    return isinstance(error, openai.APIConnectionError)

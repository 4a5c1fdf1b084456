"""A language model behind an OpenAI-compatible endpoint. Every answer is kept, so no question is paid for twice."""

import concurrent.futures
import hashlib
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from bsf_jax.errors import BsfError, cause_of

_RETRIES = 5


class Judge:
    def __init__(self, endpoint: str, model: str, cache: Path, api_key: str | None = None, concurrency: int = 8):
        import openai

        if not re.match("https?://", endpoint):
            raise BsfError(f"The endpoint must be a URL, such as http://127.0.0.1:8000/v1, not {endpoint!r}.")
        self.model, self._endpoint, self._cache, self._concurrency = model, endpoint, cache, concurrency
        # Left unset, these would be taken from the environment, and sent to whatever the endpoint is.
        hidden: Any = {"OpenAI-Organization": openai.omit, "OpenAI-Project": openai.omit}
        self._client = openai.OpenAI(
            base_url=endpoint, api_key=api_key or "none", max_retries=_RETRIES, default_headers=hidden
        )
        lines = cache.read_bytes().split(b"\n") if cache.exists() else []
        self._answers: dict[str, str] = dict(json.loads(line) for line in lines if line.endswith(b'"] '))

    def ask(self, questions: Sequence[str], most_tokens: int, doing: str) -> list[str]:
        import openai

        keys = [
            hashlib.sha256(json.dumps([self._endpoint, self.model, most_tokens, each]).encode()).hexdigest()
            for each in questions
        ]
        left = {key: question for key, question in zip(keys, questions, strict=True) if key not in self._answers}
        self._cache.parent.mkdir(parents=True, exist_ok=True)
        with self._cache.open("ab", 0) as cache, concurrent.futures.ThreadPoolExecutor(self._concurrency) as pool:

            def fetch(key: str) -> None:
                self._answers[key] = self._call(left[key], most_tokens)
                # A line that a kill cuts short lacks its last space, and is skipped when read.
                cache.write(f"\n{json.dumps([key, self._answers[key]])} ".encode())

            try:
                list(tqdm(pool.map(fetch, left), total=len(left), desc=doing, unit="call", delay=1))
            except openai.OpenAIError as error:
                advice = "The answers so far are kept, and the same command resumes."
                raise BsfError(f"The judge at {self._endpoint} failed ({cause_of(error)}). {advice}") from error
        return [self._answers[key] for key in keys]

    def _call(self, question: str, most_tokens: int) -> str:
        reply = self._client.chat.completions.create(
            model=self.model, messages=[{"role": "user", "content": question}], max_tokens=most_tokens, temperature=0
        )
        if not getattr(reply, "choices", None):
            raise BsfError(f"{self._endpoint} did not answer with a chat completion. Its URL usually ends in /v1.")
        return (reply.choices[0].message.content or "").strip()


def yes_or_no(answer: str) -> bool | None:
    """None unless it opens with one of the two."""
    found = re.match(r"\W*(?:answer\W+)?(yes|no)\b", answer, re.IGNORECASE)
    return found[1].lower() == "yes" if found else None

"""Conversations, as OpenAI, ShareGPT and Arrow tables hold them, in the form that chat templates take."""

import ast
import contextlib
import json
from collections.abc import Callable
from typing import Any

from bsf_jax import left_out
from bsf_jax.errors import BsfError
from bsf_jax.formats.listing import listed
from bsf_jax.readers.records import key_in

FIELDS = ("messages", "conversation", "conversations")
_ROLES = {"human": "user", "gpt": "assistant"}
_SHAREGPT_ROLES = {
    **dict.fromkeys(["bard", "bing", "bot", "chatgpt", "model"], "assistant"),
    **dict.fromkeys(["function", "function_response", "observation"], "tool"),
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_SKIPPED = "the model's chat template skips it"

Messages = list[dict[str, Any]]
Template = Callable[..., str]  # a chat template: from messages, and other inputs such as `tools`, to text


class RefusedChat(BsfError):
    """A chat template does not take a conversation, such as one whose speakers do not take turns."""


def turns_in(value: Any, must_decode: bool, where: str) -> Messages | None:
    """Returns the turns that a field holds, or None if it is no conversation.

    With `must_decode`, a string that starts like a JSON list of objects and is no conversation is refused.
    """
    turns = decoded(value)
    if isinstance(turns, dict) and turns and all(isinstance(column, list) for column in turns.values()):
        # `datasets` used to turn a sequence of dicts into a dict of lists.
        turns = [dict(zip(turns, row, strict=False)) for row in zip(*turns.values(), strict=False)]
    if isinstance(turns, list):
        turns = [decoded(turn) for turn in turns]
        if all(isinstance(turn, dict) for turn in turns) and (not turns or key_in(turns[0], "role", "from")):
            return turns
    if must_decode and isinstance(value, str) and "".join(value[:40].split()).startswith("[{"):
        raise BsfError(f"{where}: its conversation is not a JSON list of messages, each with a `role`.")
    return None


def render_record(
    turns: Messages, record: dict[str, Any], template: Template, from_arrow: bool, counts: left_out.Counts, where: str
) -> str:
    """Returns a conversation's text, and counts what the template skips. It pops from `record` what it uses.

    Arrow gives every dict of a column the same keys, filled with nulls, so `from_arrow` drops nulls at any depth.
    """
    messages = [_message(turn, from_arrow, where) for turn in turns]
    has_system_field = isinstance(record.get("system"), str) and record["system"].strip()
    if has_system_field and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": record.pop("system")})
    variables = _pop_variables(record, from_arrow)
    try:
        text = template(messages, **variables)
    except BsfError as error:
        raise type(error)(f"{where}: {error}") from None
    _count_skipped(messages, variables, template, counts, where)
    return text


def as_messages(turns: Any, where: str) -> Messages:
    """Returns messages with a `role` and a string as `content`. It also reads ShareGPT's `from` and `value`."""
    return [with_text_content(_message(turn, False, where)) for turn in turns]


def with_text_content(message: dict[str, Any]) -> dict[str, Any]:
    """Returns the message with one string as its content: its parts' text, or a tool's result as JSON."""
    content = message.get("content", "")
    if is_parts(content):
        content = "".join(filter(None, map(_text_of_part, content)))
    return {**message, "content": content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)}


def with_decoded_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """Returns the message with each tool call's arguments as a dict. OpenAI gives them as a string of JSON."""
    if "tool_calls" not in message:
        return message
    calls = [_updated(call, arguments=decoded(_function(call).get("arguments", {}))) for call in message["tool_calls"]]
    return {**message, "tool_calls": calls}


def is_parts(content: Any) -> bool:
    """Says whether a message's content is a list of parts, such as `[{"type": "text", "text": "Hello"}]`."""
    return isinstance(content, list) and all(
        isinstance(part, str) or (isinstance(part, dict) and ("type" in part or "text" in part)) for part in content
    )


def _text_of_part(part: Any) -> str | None:
    text = part if isinstance(part, str) else part.get("text")
    return text if isinstance(text, str) else None


def _message(turn: dict[str, Any], from_arrow: bool, where: str) -> dict[str, Any]:
    """Gives a turn the usual keys and role names. It keeps its other keys, since a template may read any."""
    message = {key: _without_nulls(value) if from_arrow else value for key, value in turn.items() if value is not None}
    role_key = key_in(message, "role", "from")
    if not role_key or not key_in(turn, "content", "value", "tool_calls", "function_call", *_REASONING):
        raise BsfError(f"{where}: each message must have a `role` and a `content`, and one has {listed(turn)}.")
    role = str(message.pop(role_key)).strip().lower()
    if content_key := key_in(message, "content", "value"):
        message["content"] = message.pop(content_key)
    if role_key.lower() == "from":
        role = _SHAREGPT_ROLES.get(role, role)
    if role == "function_call":
        role = "assistant"
        if _dicts_in(message.get("content")):
            message["tool_calls"] = message.pop("content")
    calls = message.pop("tool_calls", None) or message.get("function_call")
    if decoded(calls):
        if not _dicts_in(calls):
            raise BsfError(f"{where}: `tool_calls` must be a list of objects, not {calls!r:.60}.")
        message["tool_calls"] = [
            call if "function" in call else {**call, "type": "function", "function": call} for call in _dicts_in(calls)
        ]
    return {"role": _ROLES.get(role, role), **message}


def _pop_variables(record: dict[str, Any], from_arrow: bool) -> dict[str, Any]:
    """Takes out of the record what a template needs besides the messages."""
    variables: dict[str, Any] = {}
    for name in ("chat_template_kwargs", "tools", "documents"):
        key = key_in(record, name)
        if key and (dicts := _dicts_in(_without_nulls(record[key]) if from_arrow else record[key])):
            del record[key]
            variables |= dicts[0] if name == "chat_template_kwargs" else {name: dicts}
    return variables


def _count_skipped(
    messages: Messages, variables: dict[str, Any], template: Template, counts: left_out.Counts, where: str
) -> None:
    """Counts the pieces of a conversation that the template skips.

    It renders the conversation again with a mark on each piece, and looks for the marks.
    Looking for the pieces themselves would not do: templates trim and escape them, and "Yes" may stand anywhere.
    """
    units: list[str] = []  # what kind of piece each mark is on

    def mark(unit: str) -> str:
        units.append(unit)
        return _mark(len(units) - 1)

    marked = []
    turns = []  # the numbers of each turn's marks
    for message in messages:
        first = len(units)
        changes: dict[str, Any] = {}
        content = message.get("content")
        if is_parts(content):
            others = sum(_text_of_part(part) is None for part in content or [])
            counts.add("content part", "not text", where, count=others)
        if text := with_text_content(message)["content"].strip():
            text += mark("message text")
            changes["content"] = [{"type": "text", "text": text}] if is_parts(content) else text
        if reasoning := [key for key in _REASONING if message.get(key)]:
            changes |= dict.fromkeys(reasoning, mark("reasoning trace"))
        if "tool_calls" in message:
            changes["tool_calls"] = [_updated(call, name=mark("tool call")) for call in message["tool_calls"]]
        marked.append(message | changes)
        turns.append(range(first, len(units)))
    if "tools" in variables:
        variables = variables | {"tools": [_updated(tool, name=mark("tool definition")) for tool in variables["tools"]]}
    try:
        text = template(marked, **variables)
    except BsfError:  # the template refuses a mark, but it has accepted the real conversation
        return
    missing = {number for number in range(len(units)) if _mark(number) not in text}
    for turn in turns:
        if turn and missing.issuperset(turn):
            counts.add("turn", _SKIPPED, where)
            missing.difference_update(turn)
    for number in sorted(missing):
        counts.add(units[number], _SKIPPED, where)


def _mark(number: int) -> str:
    return f"bsfmark{number}x"


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    """Returns the dict with a tool's or a call's name and arguments. It may be nested under `function`."""
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def _updated(tool: dict[str, Any], **changes: Any) -> dict[str, Any]:
    """Returns a tool or a call with these fields changed, wherever it keeps them."""
    if _function(tool) is tool:
        return tool | changes
    outer_changes = {key: value for key, value in changes.items() if key in tool}
    return tool | outer_changes | {"function": _function(tool) | changes}


def _dicts_in(value: Any) -> list[dict[str, Any]]:
    """Returns a list of dicts, or a lone dict in a list, from either or from their JSON. Anything else gives none."""
    value = decoded(value)
    items = [decoded(item) for item in value] if isinstance(value, list) else [value]
    return items if all(isinstance(item, dict) for item in items) else []


def decoded(value: Any) -> Any:
    """Parses a cell that holds a list or a dict, as JSON or as pandas prints it. Other values come back unchanged."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(value)
    return value


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value

"""Tools, calls and results in a chat. What a template would drop is written into the messages."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from modelkiln.contract.errors import InputError
from modelkiln.engine.text.call_formats import FORMATS, HERMES, CallFormat
from modelkiln.engine.text.content import Messages, Tools, parts_of

Message = dict[str, Any]

_DESCRIPTION = """\
You can call these tools, each described in JSON:
{tools}

To call one, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
Its result comes back between <tool_response> and </tool_response>."""
# A model that was not taught to call tools does not stop repeating a call.
_UNTAUGHT = replace(HERMES, between=None)
_RESULT = ("<tool_response>\n", "\n</tool_response>")
_EXAMPLE = '{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}'

_ID, _NAME, _ARGUMENTS, _ANSWER = "probe0001", "probe_name", {"key": "probe_value"}, "probe_answer"
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Any."}}}
_FUNCTION = {"name": _NAME, "description": "Any.", "parameters": _PARAMETERS}
_USER = {"role": "user", "content": "Hi"}
_CALL = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
_CALLER = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_TOOL = {"role": "tool", "content": _ANSWER, "tool_call_id": _ID, "name": _NAME}


class ToolChat:
    """Finds out what a template shows by trying it."""

    def __init__(self, source: str, render: Callable[[Messages, Tools | None], str]) -> None:
        def tried(*messages: Mapping[str, Any]) -> str:
            try:
                return render(messages, [{"type": "function", "function": _FUNCTION}])
            except InputError:
                return ""

        history = tried(_USER, _CALLER, _TOOL) or tried(_USER, _CALLER, _USER)
        self._shows_calls, self._shows_results = "probe_value" in history, _ANSWER in history
        self._shows_system = _ANSWER in tried({"role": "system", "content": _ANSWER}, _USER)
        known = (found for sign, found in FORMATS if sign in source and self._fits(found, history))
        own = next(known, None) if _NAME in tried(_USER) else None
        self.described = own is None  # whether tools are told to the model in words
        self.format = own or _UNTAUGHT

    def suit(self, messages: list[Message], tools: Tools | None) -> list[Message]:
        """For a template that gets `tools` too, unless they are `described`."""
        in_words = self.described and (bool(tools) or not self._shows_calls)
        if in_words or not self._shows_calls:
            messages = [self._with_calls_written(message) for message in messages]
        elif self.format.id_length:
            messages = [_with_ids_of(self.format.id_length, message) for message in messages]
        if in_words or not self._shows_results:
            messages = _with_results_from_the_user(messages)
        return self._with_description(messages, tools) if tools and self.described else messages

    def _fits(self, found: CallFormat, history: str) -> bool:
        expected = found.opening + found.start(_NAME, _ARGUMENTS)
        return not self._shows_calls or "".join(expected.split()) in "".join(history.split())

    def _with_calls_written(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        message = dict(message)
        calls = self.format.write(call["function"] for call in message.pop("tool_calls"))
        return message | {"content": _joined(message["content"], "\n", calls)}

    def _with_description(self, messages: list[Message], tools: Tools) -> list[Message]:
        lines = (json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        text, first = _DESCRIPTION.format(tools="\n".join(lines)), messages[0]
        if first["role"] == "system":
            return [first | {"content": _joined(first["content"], "\n\n", text)}, *messages[1:]]
        if self._shows_system:
            return [{"role": "system", "content": text}, *messages]
        return [first | {"content": _joined(text, "\n\n", first["content"])}, *messages[1:]]


def with_calls_parsed(message: Mapping[str, Any], index: int) -> Message:
    """OpenAI's API has a call's arguments as a string, and templates want the object."""
    found = dict(message)
    if not (calls := found.pop("tool_calls", None)):
        return found
    if not isinstance(calls, list | tuple):
        raise InputError(f"tool_calls of message {index} should be a list, as in [{_EXAMPLE}].")
    parsed = [_parsed(call, f"Call {at} of message {index}") for at, call in enumerate(calls)]
    return found | {"content": found.get("content") or "", "tool_calls": parsed}


def _parsed(call: object, where: str) -> Message:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f"{where} should be like {_EXAMPLE}.")
    assert isinstance(call, Mapping)
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments if isinstance(arguments, str) else json.dumps(arguments))
    except (TypeError, ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise InputError(f"{where} needs a JSON object as its arguments, as in {_EXAMPLE}.")
    function = {"name": function["name"], **function, "arguments": arguments}  # in this order
    return {**(call if "function" in call else {**call, **function}), "function": function}


def _with_ids_of(length: int, message: Message) -> Message:
    def suited(name: object) -> str:
        if isinstance(name, str) and len(name) == length:
            return name
        return hashlib.sha256(ascii(name).encode()).hexdigest()[:length]

    if "tool_calls" in message:
        calls = [call | {"id": suited(call.get("id"))} for call in message["tool_calls"]]
        return message | {"tool_calls": calls}
    if message["role"] == "tool":
        return message | {"tool_call_id": suited(message.get("tool_call_id"))}
    return message


def _with_results_from_the_user(messages: list[Message]) -> list[Message]:
    """In one turn with any message that follows them, as some templates insist on alternation."""
    found: list[Message] = []
    previous = None
    for message in messages:
        role = message["role"]
        if role == "tool":
            content = _joined(_joined(_RESULT[0], "", message["content"]), "", _RESULT[1])
            message = {"role": "user", "content": content}
        if previous == "tool" and role in ("tool", "user"):
            message = message | {
                "content": _joined(found.pop()["content"], "\n", message["content"])
            }
        found.append(message)
        previous = role
    return found


def _joined(first: str | Messages, between: str, second: str | Messages) -> str | Messages:
    if not first or not second:
        return first or second
    if isinstance(first, str) and isinstance(second, str):
        return first + between + second
    return [*parts_of(first), *parts_of(between or None), *parts_of(second)]

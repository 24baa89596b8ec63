"""Chat messages, whose content is a string or a list of text and image parts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from modelkiln.contract.errors import InputError

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]]

_EXAMPLE = '{"role": "user", "content": "Hi"}'
_PARTS = '{"type": "text", "text": "Hi"} or {"type": "image", "image": "photo.jpg"}'


def check_messages(messages: object) -> None:
    if not isinstance(messages, Sequence) or isinstance(messages, str | bytes) or not messages:
        raise InputError(f"A chat needs a list of one or more messages, such as [{_EXAMPLE}].")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise InputError(
                f"Message {index} should be like {_EXAMPLE}, not of type {type(message).__name__}."
            )
        if not isinstance(message.get("role"), str) or not message["role"]:
            raise InputError(f"Message {index} needs a role, as in {_EXAMPLE}.")
        content = message.get("content")
        if isinstance(content, list | tuple) and content:
            for place, part in enumerate(content):
                _check_part(part, f"Part {place} of message {index}")
        elif not isinstance(content, str) and not (content is None and message.get("tool_calls")):
            raise InputError(
                f"Message {index} needs a string as its content, as in {_EXAMPLE}, "
                f"or a list of parts such as {_PARTS}."
            )


def texts_in(messages: Messages) -> list[str]:
    return list(_values(messages, "text"))


def images_in(messages: Messages) -> list[object]:
    return list(_values(messages, "image"))


def parts_of(content: str | Messages | None) -> Messages:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or ()


def _values(messages: Messages, kind: str) -> Iterator[Any]:
    parts = (part for message in messages for part in parts_of(message.get("content")))
    return (part[kind] for part in parts if part["type"] == kind)


def _check_part(part: object, where: str) -> None:
    if not isinstance(part, Mapping):
        raise InputError(f"{where} should be like {_PARTS}, not of type {type(part).__name__}.")
    kind = part.get("type")
    if kind not in ("text", "image"):
        raise InputError(f"{where} has the type {kind!r}, but should be like {_PARTS}.")
    for key in part.keys() - {"type", kind}:
        raise InputError(f"{where} has {key!r}, which is not supported. Make it like {_PARTS}.")
    if part.get(kind) is None or (kind == "text" and not isinstance(part[kind], str)):
        wanted = "a string" if kind == "text" else "an image"
        raise InputError(f'{where} needs {wanted} under "{kind}", as in {_PARTS}.')

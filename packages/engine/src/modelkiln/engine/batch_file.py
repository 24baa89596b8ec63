"""Reading a file of requests: TensorRT-Edge-LLM's, or JSON Lines."""

import difflib
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.contract.errors import DamagedFileError, InputError
from modelkiln.contract.textfiles import parse_json, parse_json_lines, read_text
from modelkiln.engine.admission import check_options
from modelkiln.engine.limits import check_limit
from modelkiln.engine.options import Options
from modelkiln.engine.prompts import Prompt
from modelkiln.engine.text.content import check_messages, images_in, parts_of, texts_in

# The file's name for each option of `Engine.generate` that it can set.
OPTIONS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "max_generate_length": "max_tokens",
}
_KEYS = ("requests", "batch_size", *OPTIONS, "apply_chat_template", "available_lora_weights")
_REQUEST_KEYS = ("messages", "lora_name", "response_format")
_MESSAGE_KEYS = ("role", "content")
_ROLES = ("system", "user", "assistant")


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    adapter: str | None
    has_images: bool
    options: dict[str, Any]  # its own keywords of `Engine.generate`


@dataclass(frozen=True)
class Batch:
    requests: list[Request]
    size: int | None
    options: dict[str, Any]  # by the file's names
    adapters: dict[str, Path]
    lines: bool  # whether the file has a request on each line


def read_batch(path: Path, raw: bool = False) -> Batch:
    """Finds every fault that can be seen without an engine. A null is the same as no key."""
    found, lines = _parse(path)
    with _blaming(str(path)):
        found = _object(found, _KEYS)
        if (size := found.get("batch_size")) is not None:
            check_limit("batch_size", size)
        options = {key: found[key] for key in OPTIONS if key in found}
        for key, value in options.items():
            try:
                Options(**{OPTIONS[key]: value})
            except InputError as error:
                raise InputError(str(error).replace(OPTIONS[key], key, 1)) from None
        if not isinstance(template := found.get("apply_chat_template", not raw), bool):
            raise InputError(f"apply_chat_template must be true or false, not {template!r}.")
        if raw and template:
            raise InputError("apply_chat_template is true, but --raw was given. Drop either.")
        adapters = _adapters(found.get("available_lora_weights", {}), path.parent)
        if not isinstance(listed := found.get("requests"), list):
            raise InputError('requests must be a list, as in {"requests": [{"messages": [...]}]}.')
    requests = []
    for index, request in enumerate(listed):
        with _blaming(f"{path}, line {lines[index]}" if lines else f"{path}, request {index}"):
            requests.append(_request(request, template, adapters, path.parent))
    return Batch(requests, size, options, adapters, lines is not None)


def is_jsonl(path: Path) -> bool:
    return path.suffix.lower() == ".jsonl"


def _parse(path: Path) -> tuple[dict[str, Any], list[int] | None]:
    """The file as one object, and for JSON Lines the number of each request's line."""
    text = read_text(path)
    if not is_jsonl(path) or not text.strip():  # an empty file is refused in either form
        return parse_json(text, path), None
    with suppress(DamagedFileError):
        if "requests" in (whole := parse_json(text, path)):
            return whole, None
    rows, settings = parse_json_lines(text, path), {}
    if rows and "messages" not in (first := rows[min(rows)]) and first.keys() & _KEYS[1:]:
        with _blaming(f"{path}, line {min(rows)}"):
            settings = _object(rows.pop(min(rows)), _KEYS[1:])
    return settings | {"requests": list(rows.values())}, list(rows)


def _adapters(found: object, folder: Path) -> dict[str, Path]:
    if not isinstance(found, dict):
        raise InputError("available_lora_weights must map each name to an adapter's folder.")
    adapters = {
        name: _locate(path, folder, f"The adapter {name!r}") for name, path in found.items()
    }
    for name, path in adapters.items():
        if not path.is_dir():
            raise InputError(f"The adapter {name!r} is a file, {path}. Give the PEFT folder.")
    return adapters


def _request(found: object, template: bool, adapters: Collection[str], folder: Path) -> Request:
    request = _object(found, _REQUEST_KEYS)
    adapter = request.get("lora_name", "")
    if adapter != "" and (not isinstance(adapter, str) or adapter not in adapters):
        names = ", ".join(map(repr, adapters)) or "none"
        raise InputError(f"lora_name is {adapter!r}, but available_lora_weights has {names}.")
    messages: Any = request.get("messages")
    check_messages(messages)
    for message in messages:
        role = _object(message, _MESSAGE_KEYS)["role"]
        # A template may have other roles, and silently drop a message whose role it does not know.
        if role not in _ROLES and (meant := role.strip(" .").lower()) in _ROLES:
            raise InputError(f"The role {role!r} must be spelt {meant!r}.")
        for part in parts_of(message["content"]):
            if isinstance(part, dict) and part["type"] == "image":
                part["image"] = _locate(part["image"], folder, "An image")
    has_images = bool(images_in(messages))
    if has_images and not template:
        raise InputError("An image needs the chat template to place it, and that is turned off.")
    prompt = messages if template else "".join(texts_in(messages))
    own = {key: request[key] for key in request.keys() & {"response_format"}}
    check_options(own)
    return Request(prompt, adapter or None, has_images, own)


def _object(found: object, keys: Collection[str]) -> dict[str, Any]:
    if not isinstance(found, dict):
        raise InputError(f"Expected an object with {' and '.join(keys)}, not {found!r:.60}.")
    for key in found:
        if key not in keys:
            close = difflib.get_close_matches(key, keys, 1, 0.8)
            hint = f"Did you mean {close[0]!r}?" if close else f"The keys are {', '.join(keys)}."
            raise InputError(f"The key {key!r} is not supported. {hint}")
    return {key: value for key, value in found.items() if value is not None}


def _locate(name: object, folder: Path, what: str) -> Path:
    """In the working folder, as TensorRT-Edge-LLM has it, or else beside the file."""
    if not isinstance(name, str) or not name:
        raise InputError(f"{what} must be given as a path, not {name!r:.60}.")
    for path in (Path(name), folder / name):
        if os.path.exists(path):  # noqa: PTH110 - pathlib's raises on a name that is too long
            return path
    raise InputError(f"{what} is to be at {name!r:.200}, but there is no such file or folder.")


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None

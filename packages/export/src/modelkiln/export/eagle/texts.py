"""The text that a head is trained on, as the user gives it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modelkiln.contract import DamagedFileError, InputError
from modelkiln.contract.textfiles import parse_json_lines, pieces_of, read_text

TEXT_TOKENS = 1024  # a longer text is read in pieces of this length
_JSON = (".jsonl", ".ndjson", ".json")

# Chat messages, or raw text.
Entry = list[dict[str, str]] | str


def read_entries(path: Path) -> list[Entry]:
    """A .jsonl file has a chat or a text on each line. Any other file is one text."""
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path} is empty, so there is nothing to train on.")
    if path.suffix.lower() not in _JSON:
        return [text]
    rows = parse_json_lines(text, path)
    return [_entry(row, f"{path}, line {number}") for number, row in rows.items()]


def read_prompts(path: Path) -> list[str]:
    if path.suffix.lower() in _JSON:
        raise InputError(
            f"--prompts takes plain text, a prompt on each line, and {path} is JSON. Write them "
            "out as a .txt file, or give whole chats to --text."
        )
    prompts = [line.strip() for line in read_text(path).split("\n") if line.strip()]
    if not prompts:
        raise InputError(f"{path} is empty. Put a prompt on each line.")
    return prompts


def tokenized(entries: list[Entry], tokenizer: Any, positions: int) -> Iterator[list[int]]:
    size = min(TEXT_TOKENS, positions)
    for entry in entries:
        if isinstance(entry, str):
            ids = _ids(tokenizer, entry, special=True)
        else:
            ids = _ids(tokenizer, render(tokenizer, entry), special=False)
        yield from (ids[at : at + size] for at in range(0, len(ids) - 1, size))


def render(tokenizer: Any, chat: list[dict[str, str]], *, to_answer: bool = False) -> str:
    from jinja2 import TemplateError

    if not tokenizer.chat_template:
        raise InputError('This model has no chat template. Give "text" in place of "messages".')
    try:
        return str(
            tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=to_answer)
        )
    except TemplateError as error:
        raise InputError(f"The model's chat template refuses a chat: {error}") from error


def _ids(tokenizer: Any, text: str, *, special: bool) -> list[int]:
    """With `special`, the tokenizer's opening and closing tokens go round the whole text."""
    first, *rest = pieces_of(text)
    found = tokenizer(
        first, add_special_tokens=special, return_special_tokens_mask=True, verbose=False
    )
    end = len(bytes(found.special_tokens_mask).rstrip(b"\1"))
    ids: list[int] = found.input_ids[:end]
    for piece in rest:
        ids += tokenizer(piece, add_special_tokens=False, verbose=False).input_ids
    return [*ids, *found.input_ids[end:]]


def _entry(found: dict[str, Any], where: str) -> Entry:
    try:
        json.dumps(found, ensure_ascii=False).encode()  # half a surrogate pair stops a tokenizer
    except UnicodeEncodeError as error:
        raise DamagedFileError(f"{where} is not valid JSON: {error}.") from error
    match found:
        case {"messages": [_, *_] as chat} if all(map(_is_message, chat)):
            return list(chat)
        case {"text": str(text)} if "messages" not in found:
            return text
    raise DamagedFileError(
        f'{where} must be an object with a "text", or with "messages" that each have a "role" and '
        'a "content", all strings.'
    )


def _is_message(value: object) -> bool:
    return isinstance(value, dict) and all(
        isinstance(value.get(key), str) for key in ("role", "content")
    )

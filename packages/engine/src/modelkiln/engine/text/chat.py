"""Chat templates. They come with the model, so they run in Jinja's sandbox."""

import json
import time
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from modelkiln.contract.errors import DamagedFileError, InputError
from modelkiln.contract.textfiles import read_json, read_text
from modelkiln.engine.text.content import Messages, check_messages, parts_of

if TYPE_CHECKING:
    import jinja2

# The tab does not survive a template that prints a list whole.
_PROBE = "one\ttwo"


def find_template(folder: Path, tokenizer_config: Mapping[str, Any]) -> str | None:
    """The template's source, from the newest of the three places that has one."""
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja") or None
    path = folder / "chat_template.json"
    found = read_json(path).get("chat_template") if path.exists() else None
    if found is None:
        path, found = folder / "tokenizer_config.json", tokenizer_config.get("chat_template")
    if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        found = {str(entry.get("name")): entry.get("template") for entry in found}
    if isinstance(found, dict):
        found = found.get("default")
    if found is not None and not isinstance(found, str):
        raise DamagedFileError(f"chat_template in {path} should be text, not {found!r}.")
    return found or None


class ChatTemplate:
    """Compiled at first use: raw completion needs neither Jinja nor a valid template."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._source = source
        self._special_tokens = special_tokens

    def render(self, messages: Messages) -> str:
        """The conversation as text, ending with the opening of the assistant's turn."""
        check_messages(messages)
        return self._render([self._suited(message) for message in messages])

    def _suited(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Many templates read only strings or only lists, and silently garble the other."""
        content = message.get("content")
        parts = parts_of(content)
        if not parts or (
            isinstance(content, str) and (self._reads_strings or not self._reads_lists)
        ):
            return dict(message)
        if not self._reads_lists and all(part["type"] == "text" for part in parts):
            return {**message, "content": "".join(part["text"] for part in parts)}
        shown = [dict(part) if part["type"] == "text" else {"type": "image"} for part in parts]
        return {**message, "content": shown}

    @cached_property
    def _reads_strings(self) -> bool:
        return self._shows(_PROBE)

    @cached_property
    def _reads_lists(self) -> bool:
        return self._shows(parts_of(_PROBE))

    def _shows(self, content: object) -> bool:
        try:
            return _PROBE in self._render([{"role": "user", "content": content}])
        except InputError:
            return False

    def _render(self, messages: list[dict[str, Any]]) -> str:
        template = self._compiled
        try:
            return template.render(
                self._special_tokens,
                messages=messages,
                add_generation_prompt=True,
                tools=None,
                documents=None,
            )
        except InputError:
            raise
        except Exception as error:  # a template is a program, and can fail as any program can
            raise InputError(
                f"The model's chat template failed on these messages: {error}. "
                "Check them, or use --raw."
            ) from error

    @cached_property
    def _compiled(self) -> "jinja2.Template":
        from modelkiln.engine.text.sandbox import compile_template

        template = compile_template(self._source, filters={"tojson": _to_json})
        template.globals.update(raise_exception=_refuse, strftime_now=time.strftime)
        return template


def _refuse(reason: object) -> NoReturn:
    raise InputError(f"The model's chat template refuses these messages: {reason}")


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, which is not what models saw."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )

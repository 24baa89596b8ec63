"""Chat templates. They come with the model, so they run in Jinja's sandbox."""

import json
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from modelkiln.contract.errors import DamagedFileError, InputError
from modelkiln.contract.textfiles import read_json, read_text
from modelkiln.engine.text.content import Messages, Tools, check_messages, parts_of

if TYPE_CHECKING:
    import jinja2

    from modelkiln.engine.text.escaping import Escaper
    from modelkiln.engine.text.tool_chats import ToolChat

# The tab does not survive a template that prints a list whole.
_PROBE = "one\ttwo"
_OWN_FILE = "chat_template.jinja"


def find_templates(
    folder: Path, tokenizer_config: Mapping[str, Any], names: Sequence[str]
) -> tuple[str, list[str]]:
    """The newest of the three files that has a template, and each name's source, or else ""."""
    if (path := folder / _OWN_FILE).exists():
        return path.name, [read_text(path)] * len(names)
    path = folder / "chat_template.json"
    found = read_json(path).get("chat_template") if path.exists() else None
    if found is None:
        path, found = folder / "tokenizer_config.json", tokenizer_config.get("chat_template")
    if isinstance(found, list) and all(isinstance(entry, dict) for entry in found):
        found = {str(entry.get("name")): entry.get("template") for entry in found}
    sources = []
    for name in names:
        source = found.get(name, found.get("default")) if isinstance(found, dict) else found
        if source is not None and not isinstance(source, str):
            raise DamagedFileError(f"chat_template in {path} should be text, not {source!r}.")
        sources.append(source or "")
    return path.name, sources


class ChatTemplate:
    """Compiled at first use: raw completion needs neither Jinja nor a valid template."""

    def __init__(
        self, source: str, special_tokens: Mapping[str, str], file: str = _OWN_FILE
    ) -> None:
        self._source, self._file = source, file
        self._special_tokens = special_tokens

    def render(self, messages: Messages, tools: Tools | None, escaper: "Escaper") -> str:
        """The conversation as text, ending with the opening of the assistant's turn."""
        check_messages(messages)
        if has_tools := bool(tools) or any("tool_calls" in message for message in messages):
            from modelkiln.engine.text.tool_chats import with_calls_parsed

            messages = [with_calls_parsed(message, at) for at, message in enumerate(messages)]
        try:
            escaped, tools = list(map(escaper.message, messages)), escaper.value(tools or None)
        except RecursionError:
            raise InputError("The messages are nested too deeply.") from None
        if not has_tools:
            return self._render_suited(escaped, None)
        shown = None if self.tool_chat.described else tools
        text = self._render_suited(self.tool_chat.suit(escaped, tools), shown)
        if any(tool["function"]["name"] not in text for tool in tools or ()):
            raise InputError(
                "The model's chat template leaves the tools out of these messages. "
                "Check that they have a user's message."
            )
        return text

    @cached_property
    def tool_chat(self) -> "ToolChat":
        from modelkiln.engine.text.tool_chats import ToolChat

        _ = self._compiled  # a broken template is an error, not one that shows nothing
        return ToolChat(self._source, self._render_suited)

    def _render_suited(self, messages: Messages, tools: Tools | None) -> str:
        return self._render([self._suited(message) for message in messages], tools)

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

    def _render(self, messages: list[dict[str, Any]], tools: Tools | None = None) -> str:
        template = self._compiled
        try:
            return template.render(
                self._special_tokens,
                messages=messages,
                add_generation_prompt=True,
                tools=tools,
                documents=None,
            )
        except InputError:
            raise
        except Exception as error:  # a template is a program, and can fail as any program can
            raise InputError(
                f"The model's chat template in {self._file} failed on these messages: {error}. "
                "Check them, or use --raw."
            ) from error

    @cached_property
    def _compiled(self) -> "jinja2.Template":
        from modelkiln.engine.text.sandbox import compile_template

        template = compile_template(self._source, self._file, filters={"tojson": _to_json})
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

"""From a request's fields to prompts that are ready for the batch. None of this is quick."""

import base64
import json
from typing import Any

from modelkiln.contract.errors import LimitError, ModelkilnError, RunnerError
from modelkiln.engine.admission import Admitted
from modelkiln.engine.driving import Driver
from modelkiln.engine.errors import PromptTooLongError
from modelkiln.engine.options import OptionError
from modelkiln.engine.server.errors import ApiError
from modelkiln.engine.server.fields import Asking, ChatFields, Message, Part, TextFields
from modelkiln.engine.server.settings import max_characters

_DATA_URL = "data:image/png;base64,..."


def prompts_of(fields: Asking) -> list[Any]:
    """In the engine's forms: chat messages, text or token ids."""
    if isinstance(fields, ChatFields):
        return [[_message(each, f"messages[{at}]") for at, each in enumerate(fields.messages)]]
    assert isinstance(fields, TextFields)
    prompt = fields.prompt
    prompts = prompt if isinstance(prompt, list) and not _is_ids(prompt) else [prompt]
    if not all(isinstance(each, str) or _is_ids(each) for each in prompts):
        raise ApiError("prompt must be text, token ids, or a list of either.", "prompt")
    return prompts


def has_images(fields: Asking) -> bool:
    messages = fields.messages if isinstance(fields, ChatFields) else []
    return any(part.image_url for message in messages for part in message.content)


def admit(driver: Driver, fields: Asking, prompt: Any, adapter: str | None) -> Admitted:
    try:
        _check_length(prompt, getattr(fields, "tools", None), driver.limits.max_input_len)
        return driver.read(prompt, **fields.options(), adapter=adapter)
    except OptionError as error:
        raise ApiError(str(error), fields.field_of(error.option), code="invalid_value") from None
    except LimitError as error:
        too_long = isinstance(error, PromptTooLongError)
        code = "context_length_exceeded" if too_long else "image_too_large"
        raise ApiError(str(error), fields.PROMPT, code=code) from None
    except RunnerError:
        raise
    except ModelkilnError as error:
        hint = " Here, raw text goes to /v1/completions." if "--raw" in str(error) else ""
        raise ApiError(f"{error}{hint}", fields.PROMPT) from None
    except RecursionError:
        raise ApiError("The body's JSON is nested too deeply.") from None


def _is_ids(prompt: object) -> bool:
    return isinstance(prompt, list) and all(type(token) is int for token in prompt)


def _check_length(prompt: Any, tools: object, max_input_len: int) -> None:
    if _is_ids(prompt):
        return
    if not isinstance(prompt, str):  # the images' bytes are left out
        prompt = json.dumps([prompt, tools], ensure_ascii=False, default=lambda _image: None)
    if len(prompt) > (most := max_characters(max_input_len)):
        raise PromptTooLongError(
            f"The prompt has {len(prompt):,} characters, over the limit of {most:,} for an engine "
            f"that takes {max_input_len:,} tokens. Shorten it."
        )


def _message(message: Message, where: str) -> dict[str, Any]:
    for name, role in [
        ("tool_calls", "assistant"),
        ("refusal", "assistant"),
        ("tool_call_id", "tool"),
    ]:
        if getattr(message, name) and message.role != role:
            raise ApiError(f"{where}.{name} is only for the role {role}.", f"{where}.{name}")
    parts = [_part(part, f"{where}.content[{at}]") for at, part in enumerate(message.content)]
    if message.refusal:
        parts.append({"type": "text", "text": message.refusal})
    if not parts and not message.tool_calls:
        raise ApiError(f"{where}.content is required.", f"{where}.content")
    only_text = len(parts) == 1 and parts[0]["type"] == "text"
    return {
        "role": "system" if message.role == "developer" else message.role,
        "content": parts[0]["text"] if only_text else parts or None,
        **message.model_dump(include={"name", "tool_call_id"}, exclude_none=True),
        **(
            {"tool_calls": [c.model_dump() for c in message.tool_calls]}
            if message.tool_calls
            else {}
        ),
    }


def _part(part: Part, where: str) -> dict[str, Any]:
    for name in (part.model_fields_set - {"type"}) ^ {part.type}:
        message = f"{where} has the type {part.type}, so it needs that field and no other."
        raise ApiError(message, f"{where}.{name}")
    if part.image_url is None:
        return {"type": "text", "text": getattr(part, part.type)}
    return {"type": "image", "image": _image(part.image_url.url, f"{where}.image_url.url")}


def _image(url: str, where: str) -> bytes:
    """Only ever bytes: the engine's library interface would take a string for a path."""
    header, _, data = url.partition(",")
    if header[:5].lower() != "data:" or header[-7:].lower() != ";base64":
        message = f"{where} must be like {_DATA_URL} This server opens no URL and no file."
        raise ApiError(message, where, code="invalid_image_url")
    try:
        return base64.b64decode(data.replace("\n", "").replace("\r", ""), validate=True)
    except ValueError as error:
        raise ApiError(f"{where} is not base64: {error}.", where, code="invalid_base64") from None

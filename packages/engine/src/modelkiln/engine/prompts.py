"""From what a caller passes as a prompt to token ids that the engine can take."""

import operator
from collections.abc import Iterable, Mapping, Set
from typing import TYPE_CHECKING, Any, SupportsIndex

from modelkiln.contract.errors import InputError
from modelkiln.engine.errors import PromptTooLongError
from modelkiln.engine.options import OptionError
from modelkiln.engine.plan import Plan
from modelkiln.engine.text.content import Tools
from modelkiln.engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from modelkiln.engine.vision.processor import Prepared, Processor

Prompt = str | Iterable[SupportsIndex] | Iterable[Mapping[str, Any]]


def read_prompt(
    prompt: Prompt,
    tokenizer: Tokenizer | None,
    plan: Plan,
    processor: "Processor | None",
    tools: Tools = (),
) -> "tuple[list[int], Prepared | None]":
    """The ids, checked against the limits, and any images, which are not yet encoded."""
    ids, prepared = _encode(prompt, tokenizer, processor, tools)
    limit = plan.limits.max_input_len
    if not ids:
        raise InputError(f"The prompt is empty: it has 0 tokens, and needs from 1 to {limit:,}.")
    if len(ids) > limit:
        count, remedy = f"{len(ids):,} tokens", "Shorten it"
        if prepared is not None:
            count += f", {sum(len(each.places) for each in prepared.pictures):,} of them for images"
            remedy += ", lower --max-image-tokens"
        raise PromptTooLongError(
            f"The prompt has {count}, and this engine takes at most {limit:,}. "
            f"{remedy}, or build the engine with a larger --max-input-len if the model allows."
        )
    table = table_size(plan)
    if wrong := [token for token in ids if not 0 <= token < table]:
        raise InputError(
            f"The prompt holds token id {wrong[0]}, but the model's ids are 0 to {table - 1}."
        )
    return ids, prepared


def table_size(plan: Plan) -> int:
    """The number of token ids that the model takes."""
    tables = (op.weight.rows for op in plan.ops if op.kind == "embed" and op.weight)
    return min(tables, default=plan.logits.width)


def _encode(
    prompt: Prompt, tokenizer: Tokenizer | None, processor: "Processor | None", tools: Tools
) -> "tuple[list[int], Prepared | None]":
    if isinstance(prompt, str):
        _refuse_tools(tools)
        if processor is not None:
            processor.check_text(prompt)
        return _required(tokenizer).encode(prompt), None
    try:
        if isinstance(prompt, bytes | bytearray | Set | Mapping):
            raise TypeError(f"it is of type {type(prompt).__name__}")
        items: list[Any] = list(prompt)
        if not any(isinstance(item, Mapping) for item in items):
            _refuse_tools(tools)
            return [operator.index(item) for item in items], None
    except TypeError as error:
        raise InputError(
            f"A prompt is a string, a list of token ids or a list of chat messages, but {error}."
        ) from None
    if processor is None:
        return _required(tokenizer).encode_chat(items, tools), None
    prepared = processor.prepare(items, tools)
    return prepared.ids, prepared if prepared.pictures else None


def _refuse_tools(tools: Tools) -> None:
    if tools:
        raise OptionError("tools go through the chat template, so they need messages.", "tools")


def _required(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise InputError(
            "This engine has no tokenizer.json, so its prompts must be token ids. "
            "For text, export a checkpoint that has that file."
        )
    return tokenizer

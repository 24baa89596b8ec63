"""How each family of models writes a call of a tool."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class CallFormat:
    """A call is `before`, the name, `middle`, the arguments as JSON, and `after`."""

    marker: str  # ends the answer's text. Without one, a call is bare JSON and the whole answer
    before: str = '{"name": "'
    middle: str = '", "arguments": '
    after: str = "}"
    opening: str = ""  # of all the calls
    between: str | None = None  # None if a turn has only one
    closing: str = ""
    lead: str = ""  # what the model may write before a bare call
    id_length: int = 0  # that the template insists on

    def write(self, calls: Iterable[Mapping[str, Any]]) -> str:
        """Each has a name and its arguments."""
        written = (self.start(call["name"], call["arguments"]) + self.after for call in calls)
        between = "\n" if self.between is None else self.between
        return self.opening + between.join(written) + self.closing

    def start(self, name: str, arguments: object) -> str:
        return self.before + name + self.middle + json.dumps(arguments, ensure_ascii=False)


_LIST: dict[str, Any] = {"between": ", ", "closing": "]"}

HERMES = CallFormat(
    "<tool_call>", before='<tool_call>\n{"name": "', after="}\n</tool_call>", between="\n"
)

# With what the source of such a template holds. The first that a template agrees with is its own.
FORMATS = (
    ("[ARGS]", CallFormat("[TOOL_CALLS]", "[TOOL_CALLS]", "[ARGS]", "", between="")),
    ("[TOOL_CALLS]", CallFormat("[TOOL_CALLS]", opening="[TOOL_CALLS] [", id_length=9, **_LIST)),
    ("<|tool_call|>", CallFormat("<|tool_call|>", opening="<|tool_call|>[", **_LIST)),
    ("<tool_call>", HERMES),
    ("<|start_header_id|>", CallFormat("", middle='", "parameters": ', lead="<|python_tag|>")),
)

# What a tokenizer may have as a special token, though it is part of a call's text.
MARKUP = (
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<|tool_call|>",
    "<|python_tag|>",
)

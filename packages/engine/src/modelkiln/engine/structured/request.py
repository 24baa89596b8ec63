"""Reading `response_format`, `tools` and `tool_choice`, which have the shapes of OpenAI's API."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from modelkiln.engine.options import OptionError, Options
from modelkiln.engine.structured.schemas import check_size, schema_rule
from modelkiln.engine.text.content import Tools

MAX_TOOLS = 128

_NAME = re.compile(r"[A-Za-z0-9_.:-]{1,128}")
_FORMAT = '{"type": "json_schema", "json_schema": {"schema": {...}}}'
_TOOL = '{"type": "function", "function": {"name": "f", "parameters": {...}}}'
_NAMED = '{"type": "function", "function": {"name": "f"}}'


@dataclass(frozen=True)
class Structure:
    """What an answer may be. Each rule is in llguidance's Lark."""

    answer: str | None  # the rule for one that is no call, or None for any text
    tools: Tools  # that the model is shown
    calls: dict[str, str]  # the tools that it may call, each with the rule for its arguments
    must_call: bool
    parallel: bool


def read_structure(options: Options) -> Structure | None:
    """None if the options leave the answer free."""
    answer = _answer(options.response_format)
    tools = [] if options.tools is None else options.tools
    functions, choice = _functions(tools), options.tool_choice
    if not isinstance(options.parallel_tool_calls, bool):
        raise OptionError(
            f"parallel_tool_calls must be true or false, not {options.parallel_tool_calls!r:.60}.",
            "parallel_tool_calls",
        )
    if choice == "none":
        tools, functions = [], {}
    elif isinstance(choice, Mapping):
        functions = _named(choice, functions)
    elif choice not in (None, "auto", "required"):
        raise OptionError(
            f'tool_choice must be "none", "auto", "required" or {_NAMED}, not {choice!r:.60}.',
            "tool_choice",
        )
    elif choice == "required" and not functions:
        raise OptionError('tool_choice is "required", but there are no tools.', "tool_choice")
    if answer is None and not functions:
        return None
    must_call = choice not in (None, "none", "auto")
    if options.ignore_eos:
        raise OptionError("ignore_eos cannot go with response_format or tools.", "ignore_eos")
    if options.stop and answer is not None and not must_call:
        raise OptionError("stop could cut response_format's JSON short. Leave it out.", "stop")
    calls = {name: _arguments(name, function) for name, function in functions.items()}
    parallel = options.parallel_tool_calls and not isinstance(choice, Mapping)
    return Structure(answer, tools, calls, must_call, parallel)


def _answer(found: object) -> str | None:
    option = "response_format"
    if found is None:
        return None
    kind = found.get("type") if isinstance(found, Mapping) else None
    if kind not in ("text", "json_object", "json_schema"):
        raise OptionError(
            f'{option} must be {{"type": "text"}}, {{"type": "json_object"}} or {_FORMAT}, '
            f"not {found!r:.80}.",
            option,
        )
    keys = ("type", "json_schema") if kind == "json_schema" else ("type",)
    given = _object(found, keys, option, option, _FORMAT)
    if kind != "json_schema":
        return None if kind == "text" else schema_rule({"type": "object"}, option, option)
    inner = ("name", "description", "schema", "strict")
    given = _object(given.get("json_schema"), inner, f"{option}'s json_schema", option, _FORMAT)
    where = f"The schema of {option}"
    check_size(given.get("schema"), where, option)
    return schema_rule(given.get("schema"), where, option)


def _functions(tools: object) -> dict[str, dict[str, Any]]:
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        raise OptionError(f"tools must be a list of at most {MAX_TOOLS}, like [{_TOOL}].", "tools")
    check_size(tools, "tools", "tools")
    functions: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(tools):
        where = f"tools[{index}]"
        function = _function(tool, ("name", "description", "parameters", "strict"), where, "tools")
        if not isinstance(function.get("description", ""), str):
            raise OptionError(f"The description of {where} must be a string.", "tools")
        if not isinstance(function.get("strict", False), bool):
            raise OptionError(f"strict in {where} must be true or false.", "tools")
        if functions.setdefault(function["name"], function) is not function:
            raise OptionError(f"Two tools are called {function['name']!r}. Rename one.", "tools")
    return functions


def _named(choice: object, functions: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    name = _function(choice, ("name",), "tool_choice", "tool_choice")["name"]
    if name not in functions:
        known = ", ".join(functions) or "none"
        raise OptionError(f"tool_choice names {name!r}, but tools has {known}.", "tool_choice")
    return {name: functions[name]}


def _function(found: object, keys: Collection[str], where: str, option: str) -> dict[str, Any]:
    example = _TOOL if option == "tools" else _NAMED
    if isinstance(found, Mapping) and (kind := found.get("type")) != "function":
        raise OptionError(f"{where} has the type {kind!r:.40}, but must be like {example}.", option)
    outer = _object(found, ("type", "function"), where, option, example)
    function = _object(outer.get("function"), keys, f"The function of {where}", option, example)
    if not isinstance(name := function.get("name"), str) or not _NAME.fullmatch(name):
        raise OptionError(
            f"The name in {where} must be 1 to 128 letters, digits and _.:-, not {name!r:.60}.",
            option,
        )
    return function


def _arguments(name: str, function: Mapping[str, Any]) -> str:
    where = f"The parameters of {name!r} in tools"
    schema = function.get("parameters") or {"properties": {}}
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise OptionError(f'{where} must be a JSON schema of "type": "object".', "tools")
    schema = {**schema, "type": "object"}
    return schema_rule(schema, where, "tools", strict=function.get("strict", False))


def _object(
    found: object, keys: Collection[str], where: str, option: str, example: str
) -> dict[str, Any]:
    """A null is the same as no key."""
    if not isinstance(found, Mapping):
        raise OptionError(f"{where} must be an object, as in {example}.", option)
    given = {key: value for key, value in found.items() if value is not None}
    for key in given.keys() - keys:
        raise OptionError(f"{where} has {key!r:.40}, but takes only {', '.join(keys)}.", option)
    return given

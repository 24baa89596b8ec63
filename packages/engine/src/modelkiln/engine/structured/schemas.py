"""From a JSON schema to a rule of a grammar, or a refusal that says what is wrong with it."""

import json
import re
from collections.abc import Iterator, Mapping, Set
from functools import lru_cache
from itertools import islice
from typing import Any
from urllib.parse import unquote

from modelkiln.engine.extras import require
from modelkiln.engine.options import OptionError
from modelkiln.engine.structured.extra import parser_limits

MAX_DEPTH = 64  # of objects and arrays inside one another
MAX_BYTES = 256 << 10
# llguidance recurses along a chain of $refs and along an object's keys. A few times these
# overflow a stack of 8 MiB, which ends the process.
MAX_VALUES, MAX_REFERENCE_LEVELS = 6000, 512

Schema = dict[str, Any]

_KEPT_BYTES = 16 << 10
_SETTINGS = "x-guidance"
# As json.dumps writes it. A model cannot get lost in whitespace, and most of the syntax is forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_IN_PLACE = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_COMBINING = {"$ref", "anyOf", "oneOf", "allOf"}
_OPEN = {"additionalProperties", "patternProperties", "minProperties"}


def check_size(value: object, where: str, option: str) -> None:
    for depth, each in islice(_values(value), MAX_BYTES):
        if depth > MAX_DEPTH and isinstance(each, Mapping | list | tuple):
            raise OptionError(f"{where} is nested deeper than the limit of {MAX_DEPTH}.", option)
    try:
        size = len(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"{where} is not JSON: {error}.", option) from None
    if size > MAX_BYTES:
        raise OptionError(f"{where} has {size:,} bytes, over the limit of {MAX_BYTES:,}.", option)


def schema_rule(schema: object, where: str, option: str, strict: bool = True) -> str:
    """Unless `strict`, a keyword that cannot be enforced is only shown to the model."""
    if not isinstance(schema, Mapping):
        raise OptionError(f"{where} must be a JSON object, not {schema!r:.60}.", option)
    text = json.dumps(schema)
    rule, problem = (_kept_rule if len(text) < _KEPT_BYTES else _rule)(text, strict)
    if problem:
        raise OptionError(f"{where} cannot be enforced: {problem.rstrip('.')}.", option)
    return rule


def _rule(text: str, strict: bool) -> tuple[str, str]:
    schema, settings = json.loads(text), dict(_LAYOUT)
    if _SETTINGS in schema:
        return "", f"{_SETTINGS} is not supported"
    if problem := _excess(schema):
        return "", problem
    if (problem := _problem(schema, settings)) and not strict:
        settings["lenient"] = True
        problem = _problem(schema, settings)
    if problem:
        return "", problem
    if not _has_finite_value(schema):
        return "", "it is unsatisfiable, as every value must hold another through a $ref"
    closed = json.loads(text)
    _close_objects(closed)
    return _inline(
        schema if closed == schema or _problem(closed, settings) else closed, settings
    ), ""


_kept_rule = lru_cache(maxsize=256)(_rule)  # an agent sends the same tools with every turn


def _values(value: object) -> Iterator[tuple[int, object]]:
    """It and all that it holds, each with its depth, from 1."""
    ahead = [(1, value)]
    while ahead:
        depth, each = ahead.pop()
        yield depth, each
        if isinstance(each, Mapping | list | tuple):
            ahead += (
                (depth + 1, x) for x in (each.values() if isinstance(each, Mapping) else each)
            )


def _excess(schema: Schema) -> str:
    if len(values := list(_values(schema))) > MAX_VALUES:
        return f"it holds {len(values):,} values, over the limit of {MAX_VALUES:,}"
    objects = [(depth, each) for depth, each in values if isinstance(each, dict)]
    rebased = any(depth > 1 and "$id" in each for depth, each in objects)
    deepest: dict[object, int] = {}  # for each target, so their sum bounds any chain
    for depth, each in objects:
        if isinstance(target := each.get("$ref"), str):
            if not target.startswith("#"):
                return f"the $ref {target!r:.80} is outside it, and nothing is fetched"
            key = id(each) if rebased else target
            deepest[key] = max(depth, deepest.get(key, 0))
    if (levels := sum(deepest.values())) > MAX_REFERENCE_LEVELS:
        return (
            f"its $refs lie {levels:,} levels deep in all, over the limit of {MAX_REFERENCE_LEVELS}"
        )
    return ""


def _inline(schema: Schema, settings: Schema) -> str:
    return "%json " + json.dumps(schema | {_SETTINGS: settings})


def _problem(schema: Schema, settings: Schema) -> str:
    matcher = require("llguidance").LLMatcher
    try:
        grammar = matcher.grammar_from_json_schema(json.dumps(schema), overrides=settings)
    except ValueError as error:  # NaN, a number beyond a double, or half of a surrogate pair
        return f"it is not strict JSON ({str(error).partition(' at line')[0]})"
    failed, messages = matcher.validate_grammar_with_warnings(grammar, limits=parser_limits())
    if not failed:
        return ""
    message = re.sub(r"\. Enable '.*", ", unless no value can match two of them", messages[0])
    message = re.sub("(?<=^Invalid type: ).*", lambda found: repr(found[0]), message)
    return " ".join(message.split())[:300]


def _nodes(schema: object) -> Iterator[Schema]:
    if isinstance(schema, list):
        for each in schema:
            yield from _nodes(each)
    elif isinstance(schema, dict):
        yield schema
        for key in _BY_NAME:
            if isinstance(named := schema.get(key), dict):
                yield from _nodes(list(named.values()))
        for key in _IN_PLACE:
            yield from _nodes(schema.get(key))


def _close_objects(schema: Schema) -> None:
    """Leave a model no keys to make up where a schema lists its own and is silent on others.

    Not if schemas are merged anywhere, as each would then rule out the other's keys.
    """
    nodes = list(_nodes(schema))
    for node in nodes:
        parts = len(node.keys() & (_COMBINING | {"properties", "items", "required"}))
        several = isinstance(merged := node.get("allOf"), list) and len(merged) > 1
        if several or (parts > 1 and node.keys() & _COMBINING):
            return
    for node in nodes:
        listed, required = node.get("properties"), node.get("required", [])
        if isinstance(listed, dict) and isinstance(required, list) and not node.keys() & _OPEN:
            node.setdefault("type", "object")
            if all(isinstance(name, str) and name in listed for name in required):
                node["additionalProperties"] = False


def _has_finite_value(schema: Schema) -> bool:
    """llguidance would follow a definition that needs itself for ever."""
    references = {node["$ref"] for node in _nodes(schema) if isinstance(node.get("$ref"), str)}
    endless = {reference: _target(schema, reference) for reference in references}
    while ending := [name for name, node in endless.items() if _ends(node, endless.keys())]:
        for name in ending:
            del endless[name]
    return _ends(schema, endless.keys())


def _target(schema: Any, reference: str) -> object:
    for step in unquote(reference).split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema if reference == "#" or reference.startswith("#/") else None


def _ends(node: object, endless: Set[str]) -> bool:
    if not isinstance(node, dict):
        return True
    if isinstance(reference := node.get("$ref"), str) and reference in endless:
        return False
    needed = list(_listed(node, "allOf"))
    if node.get("type") == "object" and isinstance(properties := node.get("properties"), dict):
        needed += (properties.get(str(name)) for name in _listed(node, "required"))
    if node.get("type") == "array" and node.get("minItems") and "prefixItems" not in node:
        needed.append(node.get("items"))
    choices = filter(None, (_listed(node, "anyOf"), _listed(node, "oneOf")))
    return all(_ends(each, endless) for each in needed) and all(
        any(_ends(each, endless) for each in choice) for choice in choices
    )


def _listed(node: Schema, key: str) -> list[object]:
    return found if isinstance(found := node.get(key), list) else []

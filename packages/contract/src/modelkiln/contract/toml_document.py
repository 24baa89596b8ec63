"""Reading a TOML file that people write into a pydantic model, with errors that give the line.

Needs the `toml` extra. No other module of this package imports pydantic.
"""

import bisect
import difflib
import re
import tomllib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, ValidationError
from pydantic_core import ErrorDetails

from modelkiln.contract.errors import InputError, UnsupportedError
from modelkiln.contract.textfiles import MAX_DEPTH, check_depth, read_text, too_deep, typing_advice

Keys = tuple[str | int, ...]

MAX_TOML_BYTES = 4 << 20

_QUOTED = r"""(?:"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
# tomllib's time and memory grow with the square of a key's parts.
_DEEP_KEY = re.compile(
    rf"(?:^|[{{,])[ \t\[]*+(?:(?:[\w-]++|{_QUOTED})[ \t]*+\.[ \t]*+){{{MAX_DEPTH}}}", re.MULTILINE
)
# Brackets and line ends, and the strings and comments that may hide them.
_TOKENS = re.compile(
    rf"""(?s:"{{3}}(?:\\.|.)*?"{{3,5}}|'{{3}}.*?'{{3,5}})|{_QUOTED}|#.*|[\[\]{{}}\n]"""
)

_EXPECTED = {
    "list_type": "a list in square brackets",
    "string_type": "text in quotes",
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "dict_type": "a table",
    "model_type": "a table",
}


class NotSupportedError(ValueError):
    """Raised by a validator for a value that is valid, but that modelkiln cannot honour."""


class Table(BaseModel):
    """A TOML table. A field `a_b` is the key `a-b`, and no value is converted to another type."""

    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, alias_generator=lambda key: key.replace("_", "-")
    )
    # Keys that are known but refused, each with a sentence on what to do instead.
    unsupported: ClassVar[dict[str, str]] = {}


_Root = TypeVar("_Root", bound=Table)


def suggestion(word: str, choices: Collection[str]) -> str:
    spellings = {choice.lower(): choice for choice in choices}
    close = [spellings[c] for c in difflib.get_close_matches(word.lower(), spellings, n=1)]
    return f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(choices)}."


def one_of(choices: Collection[str], what: str) -> AfterValidator:
    """For `Annotated[str, ...]`. `what` ends the sentence "'x' is not ..."."""

    def check(name: str) -> str:
        if name not in choices:
            raise ValueError(f"{name!r} is not {what}. {suggestion(name, choices)}")
        return name

    return AfterValidator(check)


def spelled(pattern: str, rule: str) -> AfterValidator:
    """For `Annotated[str, ...]`. `rule` ends the sentence "'x' should be ..."."""

    def check(name: str) -> str:
        if not re.fullmatch(pattern, name, re.ASCII):
            raise ValueError(f"{name!r} should be {rule}.")
        return name

    return AfterValidator(check)


@dataclass(frozen=True)
class Document:
    path: Path
    text: str

    @classmethod
    def read(cls, path: Path) -> "Document":
        return cls(path, read_text(path, MAX_TOML_BYTES))

    def values(self) -> dict[str, Any]:
        if _DEEP_KEY.search(self.text):
            raise too_deep(self.path)
        try:
            values = tomllib.loads(self.text)
        except ValueError as error:
            advice = ""
            if at := re.search(r"line (\d+), column (\d+)\)$", str(error)):
                advice = typing_advice(self.text.split("\n")[int(at[1]) - 1][int(at[2]) - 1 :])
            raise InputError(f"{self.path} is not valid TOML: {error}.{advice}") from error
        except RecursionError as error:
            raise too_deep(self.path) from error
        check_depth(values, self.path)
        return values

    def parse(self, root: type[_Root]) -> _Root:
        try:
            return root.model_validate(self.values())
        except ValidationError as error:
            # A misspelt key is also a missing one: tell the cause.
            raise self._explain(root, min(error.errors(), key=_rank)) from error

    def place(self, keys: Keys) -> str:
        """Such as `build.toml, line 7: kernel.relu.src`. A number indexes an array."""
        keys = _present(self.values(), keys)
        if not keys:
            return str(self.path)
        # tomllib keeps no positions, but a key's statement is the first after which it exists.
        ends = [0, *_statement_ends(self.text)]
        first = bisect.bisect_left(
            ends, True, key=lambda end: _present(tomllib.loads(self.text[:end]), keys) == keys
        )
        line = self.text.count("\n", 0, ends[first - 1]) + 1
        return f"{self.path}, line {line}: {'.'.join(k for k in keys if isinstance(k, str))}"

    def _explain(self, root: type[Table], problem: ErrorDetails) -> InputError | UnsupportedError:
        keys, kind = problem["loc"], problem["type"]
        if kind == "missing":
            return InputError(f"{self.place(keys[:-1])} lacks {keys[-1]!r}, which is required.")
        place = self.place(keys)
        if kind == "extra_forbidden":
            table, key = _table_at(root, keys[:-1]), str(keys[-1])
            if key in table.unsupported:
                return UnsupportedError(f"{place} is not supported. {table.unsupported[key]}")
            return InputError(f"{place} is not a known key. {suggestion(key, _fields(table))}")
        if kind in _EXPECTED:
            return InputError(
                f"{place}: expected {_EXPECTED[kind]}, not {problem['input']!r:.200}."
            )
        if kind == "too_short":
            return InputError(f"{place} is empty. Give at least one entry.")
        error = UnsupportedError if _is_unsupported(problem) else InputError
        return error(f"{place}: {problem.get('ctx', {}).get('error', problem['msg'] + '.')}")


def _statement_ends(text: str) -> Iterator[int]:
    """Where valid TOML can be cut and stay valid."""
    depth = 0
    for token in _TOKENS.finditer(text):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if token[0] == "\n" and not depth:
            yield token.end()
    yield len(text)


def _is_unsupported(problem: ErrorDetails) -> bool:
    return isinstance(problem.get("ctx", {}).get("error"), NotSupportedError)


def _rank(problem: ErrorDetails) -> tuple[bool, bool]:
    return not _is_unsupported(problem), problem["type"] != "extra_forbidden"


def _present(value: Any, keys: Keys) -> Keys:
    """Those of `keys` that lead somewhere. pydantic adds others, such as a union's member."""
    found = []
    for key in keys:
        steps = range(len(value)) if isinstance(value, list) else value
        if isinstance(value, list | dict) and key in steps:
            value = steps[key] if isinstance(steps, dict) else value[int(key)]
            found.append(key)
    return tuple(found)


def _fields(table: type[Table]) -> dict[str, object]:
    return {field.alias or name: field.annotation for name, field in table.model_fields.items()}


def _table_at(table: type[Table], keys: Keys) -> type[Table]:
    """Follow `keys` through the fields' types. Names in a map and indexes in a list stay put."""
    names_follow = False
    for key in keys:
        if names_follow or key not in _fields(table):
            names_follow = False
            continue
        kinds = list(_kinds(_fields(table)[str(key)]))
        names_follow = any(getattr(kind, "__origin__", None) is dict for kind in kinds)
        table = next((k for k in kinds if isinstance(k, type) and issubclass(k, Table)), table)
    return table


def _kinds(annotation: object) -> Iterator[object]:
    yield annotation
    for argument in get_args(annotation):
        yield from _kinds(argument)

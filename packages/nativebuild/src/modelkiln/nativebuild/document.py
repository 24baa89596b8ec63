"""Parsing `build.toml`, with errors that give the line."""

import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from modelkiln.contract.errors import InputError, UnsupportedError
from modelkiln.nativebuild.schema import BuildToml, NotSupportedError, suggestion, table_at

Keys = tuple[str | int, ...]

_EXPECTED = {
    "list_type": "a list in square brackets",
    "string_type": "text in quotes",
    "int_type": "a whole number",
    "dict_type": "a table",
    "model_type": "a table",
}


@dataclass(frozen=True)
class Document:
    path: Path
    text: str

    def parse(self) -> BuildToml:
        try:
            return BuildToml.model_validate(tomllib.loads(self.text))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{self.path} is not valid TOML: {error}.") from error
        except RecursionError as error:
            raise InputError(f"{self.path} is nested too deeply.") from error
        except ValidationError as error:
            # A misspelt key is also a missing one, and a GPU kernel has GPU keys: tell the cause.
            raise self._explain(min(error.errors(), key=_rank)) from error

    def place(self, keys: Keys) -> str:
        """Such as `build.toml, line 7: kernel.relu.src`."""
        names = [key for key in keys if isinstance(key, str) and key != "[key]"]
        if not names:
            return str(self.path)
        line = next((number for number, part in self._prefixes() if _has(part, names)), None)
        return f"{self.path}, line {line}: {'.'.join(names)}"

    def _prefixes(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each statement's first line, with the document as far as that statement's end.

        tomllib keeps no positions, but a key's statement is the first after which the key exists.
        """
        lines = self.text.split("\n")
        start = 1
        for end in range(1, len(lines) + 1):
            with suppress(tomllib.TOMLDecodeError):
                yield start, tomllib.loads("\n".join(lines[:end]))
                start = end + 1

    def _explain(self, problem: ErrorDetails) -> InputError | UnsupportedError:
        keys, kind = problem["loc"], problem["type"]
        if kind == "missing":
            return InputError(f"{self.place(keys[:-1])} lacks {keys[-1]!r}, which is required.")
        place = self.place(keys)
        if kind == "extra_forbidden":
            table = table_at(keys[:-1])
            if keys[-1] in table.unsupported:
                return UnsupportedError(
                    f"{place} is not supported. Remove it: only CPU kernels in a plain C library "
                    "and a pybind11 module can be built."
                )
            known = [field.alias or name for name, field in table.model_fields.items()]
            return InputError(f"{place} is not a known key. {suggestion(str(keys[-1]), known)}")
        if kind in _EXPECTED:
            return InputError(f"{place}: expected {_EXPECTED[kind]}, not {problem['input']!r}.")
        if kind == "too_short":
            return InputError(f"{place} is empty. Give at least one entry.")
        error = UnsupportedError if _is_unsupported(problem) else InputError
        return error(f"{place}: {problem.get('ctx', {}).get('error', problem['msg'] + '.')}")


def _is_unsupported(problem: ErrorDetails) -> bool:
    return isinstance(problem.get("ctx", {}).get("error"), NotSupportedError)


def _rank(problem: ErrorDetails) -> tuple[bool, bool]:
    return not _is_unsupported(problem), problem["type"] != "extra_forbidden"


def _has(table: object, names: list[str]) -> bool:
    for name in names:
        if not isinstance(table, dict) or name not in table:
            return False
        table = table[name]
    return True

"""Typed reading of `config.json`, which remembers the keys that were read."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelkiln.contract import DamagedFileError, UnsupportedError, progress

_LARGEST_FLOAT32 = 3.4e38


class Config:
    """One JSON object of the file. A getter takes null like an absent key."""

    def __init__(self, path: Path, values: Mapping[str, Any], prefix: str = "") -> None:
        self.path = path
        self.values = values
        self._prefix = prefix
        self._read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        value = self.values.get(key)
        return default if value is None else value

    def integer(self, key: str, default: int | None = None, *, minimum: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < minimum:
            raise self.invalid(key, f"a whole number of at least {minimum}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if not _is_positive(value):
            raise self.invalid(key, "a number above 0")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if not isinstance(value, bool):
            raise self.invalid(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.invalid(key, "a string")
        return value

    def texts(self, key: str) -> list[str]:
        value = self.get(key, [])
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise self.invalid(key, "a list of strings")
        return value

    def integers(self, key: str, count: int) -> list[int]:
        value = self.get(key)
        if not _is_list(value, count) or not all(type(item) is int and item >= 0 for item in value):
            raise self.invalid(key, f"a list of {count} whole numbers")
        return list(value)

    def numbers(self, key: str, count: int) -> list[float]:
        value = self.get(key)
        if not _is_list(value, count) or not all(_is_positive(item) for item in value):
            raise self.invalid(key, f"a list of {count} numbers above 0")
        return [float(item) for item in value]

    def is_off(self, key: str, default: object) -> bool:
        """Whether the key is null, or is absent and has no default."""
        return self.values.get(key, default) is None

    def section(self, key: str) -> "Config":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.invalid(key, "an object")
        return Config(self.path, value, f"{self._prefix}{key}.")

    def pass_over(self, key: str) -> None:
        """For a key that looks as if it changed the maths, and in transformers does not."""
        self._read.add(key)
        progress.warn(f"{self._quote(key)}, which has no effect on this model, as in transformers.")

    def unread(self) -> list[str]:
        """The keys that have a value and that no getter has asked for."""
        return [k for k, value in self.values.items() if value is not None and k not in self._read]

    def invalid(self, key: str, expected: str) -> DamagedFileError:
        return DamagedFileError(f"{self._quote(key)}, but it must be {expected}.")

    def unsupported(self, key: str, reason: str) -> UnsupportedError:
        return UnsupportedError(f"{self._quote(key)}. {reason}")

    def _quote(self, key: str) -> str:
        if key not in self.values:
            return f"{self.path} has no {self._prefix}{key}"
        shown = json.dumps(self.values[key])
        shown = shown if len(shown) <= 80 else shown[:77] + "..."
        return f"{self.path} has {self._prefix}{key} = {shown}"


def _is_list(value: object, count: int) -> bool:
    return isinstance(value, list) and len(value) == count


def _is_positive(value: Any) -> bool:
    return type(value) in (int, float) and 0 < value <= _LARGEST_FLOAT32

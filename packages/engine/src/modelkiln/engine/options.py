"""The options of `Engine.generate` and `Engine.stream`."""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

from modelkiln.contract.errors import InputError

_LARGE = 1e6

# The kind of number that each option is, and its range.
_RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (numbers.Integral, 1, 2**63 - 1),
    "temperature": (numbers.Real, 0, _LARGE),
    "top_k": (numbers.Integral, 0, 2**31 - 1),
    "top_p": (numbers.Real, 0, 1),
    "min_p": (numbers.Real, 0, 1),
    "repetition_penalty": (numbers.Real, 1 / _LARGE, _LARGE),
    "presence_penalty": (numbers.Real, -_LARGE, _LARGE),
    "frequency_penalty": (numbers.Real, -_LARGE, _LARGE),
    "seed": (numbers.Integral, -(2**63), 2**64 - 1),
}


class Keywords(TypedDict, total=False):
    max_tokens: int | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool
    adapter: str | None


@dataclass(frozen=True, slots=True)
class Options:
    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # on tokens of the prompt and the answer, as in transformers
    presence_penalty: float = 0.0  # these two on tokens of the answer, as in OpenAI's API
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    adapter: str | None = None  # a name given to Engine.load_adapter

    def __post_init__(self) -> None:
        for name, (kind, least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is None and name in ("max_tokens", "seed"):
                continue
            if isinstance(value, bool) or not isinstance(value, kind):
                wanted = "a whole number" if kind is numbers.Integral else "a number"
                raise InputError(f"{name} must be {wanted}, not {value!r}.")
            number = getattr(self, name)
            if not least <= number <= most:
                bound = f"at most {most:,}" if number > most else f"at least {least:,}"
                raise InputError(f"{name} must be {bound}, not {value!r}.")
        if not isinstance(self.stop, Sequence | None) or isinstance(self.stop, bytes):
            raise InputError(f"stop must be a string or a list of them, not {self.stop!r}.")
        if not isinstance(self.ignore_eos, bool):
            raise InputError(f"ignore_eos must be True or False, not {self.ignore_eos!r}.")

    @classmethod
    def of(cls, keywords: Keywords) -> "Options":
        known = Keywords.__annotations__
        for name in keywords.keys() - known.keys():
            raise TypeError(f"There is no option {name!r}. The options are {', '.join(known)}.")
        return cls(**keywords)

    @property
    def penalised(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

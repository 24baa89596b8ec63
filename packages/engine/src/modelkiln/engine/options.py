"""The options of `Engine.generate` and `Engine.stream`."""

import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from modelkiln.contract.errors import InputError

_LARGE = 1e6
MAX_LOGPROBS, MAX_BIAS = 20, 100
_ID = re.compile("[0-9]{1,10}")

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
    "logprobs": (numbers.Integral, 0, MAX_LOGPROBS),
    "prompt_logprobs": (numbers.Integral, 0, MAX_LOGPROBS),
}
_OPTIONAL = ("max_tokens", "seed", "logprobs", "prompt_logprobs")


class OptionError(InputError):
    """`option` is the keyword at fault."""

    def __init__(self, message: str, option: str = "") -> None:
        super().__init__(message)
        self.option = option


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
    logit_bias: Mapping[Any, float] | None
    logprobs: int | None
    prompt_logprobs: int | None
    response_format: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool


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
    logit_bias: Mapping[Any, float] | None = None  # by token id, as a number or in digits
    logprobs: int | None = None  # these two count the likeliest tokens to give beside each
    prompt_logprobs: int | None = None
    response_format: Mapping[str, Any] | None = None  # these four are read in structured/request.py
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: str | Mapping[str, Any] | None = None
    parallel_tool_calls: bool = True

    def __post_init__(self) -> None:
        for name, (kind, least, most) in _RANGES.items():
            value = getattr(self, name)
            if value is None and name in _OPTIONAL:
                continue
            if name == "max_tokens" and self.prompt_logprobs is not None:
                least = 0
            if isinstance(value, bool) or not isinstance(value, kind):
                wanted = "a whole number" if kind is numbers.Integral else "a number"
                raise OptionError(f"{name} must be {wanted}, not {value!r}.", name)
            number = getattr(self, name)
            if not least <= number <= most:
                bound = f"at most {most:,}" if number > most else f"at least {least:,}"
                raise OptionError(f"{name} must be {bound}, not {value!r}.", name)
        if not isinstance(self.stop, Sequence | None) or isinstance(self.stop, bytes):
            raise OptionError(
                f"stop must be a string or a list of them, not {self.stop!r}.", "stop"
            )
        if self.stop == "" or not all(isinstance(each, str) and each for each in self.stop or ()):
            raise OptionError(
                f"Each stop string must be text that is not empty, not {self.stop!r}.", "stop"
            )
        if not isinstance(self.ignore_eos, bool):
            raise OptionError(
                f"ignore_eos must be True or False, not {self.ignore_eos!r}.", "ignore_eos"
            )
        self.biases()

    @classmethod
    def of(cls, keywords: Keywords) -> "Options":
        known = Keywords.__annotations__
        for name in keywords.keys() - known.keys():
            raise TypeError(f"There is no option {name!r}. The options are {', '.join(known)}.")
        return cls(**keywords)

    def biases(self) -> dict[int, float]:
        if self.logit_bias is None:
            return {}
        rule = f"logit_bias must map token ids to numbers from -{MAX_BIAS} to {MAX_BIAS}"
        if not isinstance(self.logit_bias, Mapping):
            raise OptionError(f"{rule}, but is {self.logit_bias!r:.60}.", "logit_bias")
        for token, bias in self.logit_bias.items():
            is_id = isinstance(token, numbers.Integral | str) and _ID.fullmatch(str(token))
            is_number = isinstance(bias, numbers.Real) and not isinstance(bias, bool)
            if not (is_id and is_number and -MAX_BIAS <= bias <= MAX_BIAS):
                raise OptionError(f"{rule}, but has {token!r:.30}: {bias!r:.30}.", "logit_bias")
        return {int(token): float(bias) for token, bias in self.logit_bias.items()}

    @property
    def structured(self) -> bool:
        given = (self.response_format, self.tools, self.tool_choice)
        return given != (None, None, None) or self.parallel_tool_calls is not True

    @property
    def penalised(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty)

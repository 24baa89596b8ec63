"""What generation gives back."""

import builtins
from dataclasses import asdict, dataclass, field
from typing import Literal

# "stop": an end token or a stop string. "length": max_tokens, or a full cache.
# "tool_calls": an end token, after one call or more.
FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """How likely the model itself found a token, before any bias, penalty, filter or grammar."""

    id: int
    text: str  # `bytes`, with U+FFFD for part of a character
    bytes: builtins.bytes
    logprob: float | None  # None for the first token of a prompt
    offset: int  # characters of the answer, or of the prompt, before it
    top: tuple["TokenLogprob", ...] = ()  # the likeliest tokens in its place, best first


@dataclass(slots=True)
class ToolCall:
    """In a piece, what it adds to call `index`. Only the first for a call has its id and name."""

    index: int
    id: str = field(compare=False)
    name: str
    arguments: str  # a JSON object


@dataclass(slots=True)
class Piece:
    """One step of an answer. Only the last piece has a finish reason."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None
    logprobs: list[TokenLogprob] | None = None
    tool_calls: tuple[ToolCall, ...] = ()


@dataclass(slots=True)
class Acceptance:
    """What speculation did for one answer."""

    steps: int = 0  # of decoding, after the first token
    verifications: int = 0  # those of them that checked a tree
    drafted: int = 0  # guesses checked
    accepted: int = 0

    @property
    def tokens_per_verification(self) -> float:
        return 1 + self.accepted / max(self.verifications, 1)

    @property
    def tokens_per_step(self) -> float:
        return 1 + self.accepted / max(self.steps, 1)


@dataclass(slots=True)
class Completion:
    """A whole answer. `token_ids` includes the token that ended it; `text` does not."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    # How the answer was reached, which never changes what it is.
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, from the prefix cache
    acceptance: Acceptance | None = field(default=None, compare=False)
    logprobs: list[TokenLogprob] | None = None
    prompt_logprobs: list[TokenLogprob] | None = None
    tool_calls: tuple[ToolCall, ...] = ()

    def as_json(self) -> dict[str, object]:
        found: dict[str, object] = {
            "text": self.text,
            "token_ids": self.token_ids,
            "finish_reason": self.finish_reason,
            "prompt_tokens": self.prompt_tokens,
        }
        if self.acceptance is not None:
            rate = round(self.acceptance.tokens_per_verification, 3)
            found["acceptance"] = asdict(self.acceptance) | {"tokens_per_verification": rate}
        return found

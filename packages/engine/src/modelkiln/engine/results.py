"""What generation gives back."""

from dataclasses import dataclass
from typing import Literal

# "stop": an end token or a stop string. "length": max_tokens, or a full cache.
FinishReason = Literal["stop", "length"]


@dataclass(slots=True)
class Piece:
    """One step of an answer. Only the last piece has a finish reason."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None = None


@dataclass(slots=True)
class Completion:
    """A whole answer. `token_ids` includes the token that ended it; `text` does not."""

    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    prompt_tokens: int

"""Which tokens an answer may take next."""

import gc
import re
from collections import deque
from time import thread_time
from typing import Any

import numpy as np
import numpy.typing as npt

from modelkiln.contract.errors import LimitError
from modelkiln.engine.structured.calls import Trigger
from modelkiln.engine.structured.vocabulary import Vocabulary

Mask = npt.NDArray[np.bool_]

# JSON allows a number any length, and a weak model takes it. These hold any int64 or double's
# digits, and give way to a schema that needs more.
MAX_DIGITS, MAX_EXPONENT_DIGITS = 20, 2
# The whole batch waits for each mask. llguidance's fuel misses some slow patterns, and less of it
# refuses everyday ones, so an answer has a budget of CPU time that each token tops up.
MAX_SECONDS, SECONDS_PER_TOKEN = 1.0, 0.05

_NUMBER_END = re.compile(rb"(?P<exponent>[0-9][eE][+-]?)?(?P<digits>[0-9]*)\Z")
_ESCAPE = re.compile(rb"\\.")


class Constraint:
    """With a `trigger`, the answer is free text until that starts a call."""

    def __init__(
        self, matcher: Any, vocabulary: Vocabulary, start: int, trigger: Trigger | None
    ) -> None:
        self._matcher, self._vocabulary, self._trigger = matcher, vocabulary, trigger
        self._read = start  # tokens of the sequence
        self._free = ""  # the text before a call, a character for each byte
        self._text = bytearray()  # that the matcher has taken
        self._mask: Mask | None = None
        self._forced: deque[int] = deque()  # the next tokens, while the grammar leaves no choice
        self._seconds = MAX_SECONDS  # that are left

    def allowed(self, tokens: list[int]) -> Mask | None:
        """After these. None in free text, where only `permits` has a say."""
        if (forced := self.forced(tokens)) is None:
            return self._mask
        mask = np.zeros(len(self._vocabulary.texts), np.bool_)
        mask[forced] = True
        return mask

    def forced(self, tokens: list[int]) -> int | None:
        """The next token, if there is no other."""
        while self._read < len(tokens):
            self._take(tokens[self._read])
            self._read, self._mask = self._read + 1, None
        if self._trigger is None and self._mask is None and not self._forced:
            collections, began = _full_collections(), thread_time()
            self._look_ahead()
            seconds = thread_time() - began
            if _full_collections() == collections:
                self._spend(seconds)
        return self._forced[0] if self._forced else None

    def permits(self, token: int) -> bool:
        """False for one that ends the trigger and goes on as no call does."""
        if (call := self._call_after(token)) is None:
            return True
        ids = self._vocabulary.encode(call)
        return bool(self._matcher.validate_tokens(ids) == len(ids))

    def _look_ahead(self) -> None:
        self._forced += self._matcher.compute_ff_tokens()
        if self._forced:
            return
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            problem = self._matcher.get_error().partition("\n")[0][:200]
            raise LimitError(f"The schema cannot be followed further: {problem}. Simplify it.")
        mask = np.unpackbits(bits, count=len(self._vocabulary.texts), bitorder="little")
        self._mask = self._without_long_numbers(mask.view(np.bool_))
        if np.count_nonzero(self._mask) == 1:
            self._forced.append(int(self._mask.argmax()))

    def _spend(self, seconds: float) -> None:
        self._seconds = min(self._seconds + SECONDS_PER_TOKEN, MAX_SECONDS) - seconds
        if self._seconds < 0:
            raise LimitError(
                f"The schema takes over {SECONDS_PER_TOKEN * 1000:.0f} ms a token to follow, which "
                "holds up other answers. Simplify it, above all its patterns."
            )

    def _take(self, token: int) -> None:
        if self._forced:
            self._forced.popleft()
        text = self._vocabulary.texts[token]
        if self._trigger is None:
            self._matcher.consume_token(token)
            self._text += text
        elif (call := self._call_after(token)) is None:
            self._free += text.decode("latin-1")
        else:
            self._matcher.consume_tokens(self._vocabulary.encode(call))
            self._trigger, self._text = None, bytearray(call)

    def _call_after(self, token: int) -> bytes | None:
        assert self._trigger is not None
        text = self._free + self._vocabulary.texts[token].decode("latin-1")
        start = self._trigger.find(text, len(self._free))
        return None if start is None else text[start:].encode("latin-1")

    def _without_long_numbers(self, mask: Mask) -> Mask:
        end = _NUMBER_END.search(self._text[-2 * MAX_DIGITS :])
        assert end is not None
        room = (MAX_EXPONENT_DIGITS if end["exponent"] else MAX_DIGITS) - len(end["digits"])
        if room >= self._vocabulary.most_digits or _ESCAPE.sub(b"", self._text).count(b'"') % 2:
            return mask
        fewer: Mask = mask & (self._vocabulary.digits <= max(room, 0))
        return fewer if fewer.any() else mask


def _full_collections() -> int:
    """In a large program one can outlast the budget, in whichever thread happens to allocate."""
    return int(gc.get_stats()[-1]["collections"])

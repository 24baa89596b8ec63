"""Turning tokens into text as they come."""

import codecs
from collections.abc import Sequence, Set
from itertools import islice
from typing import TYPE_CHECKING

from modelkiln.contract.errors import InputError
from modelkiln.engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from modelkiln.engine.structured.calls import CallReader

# An unfinished character has at most three bytes, and one token before them is their context.
_CONTEXT_TOKENS = 4


class TextStream:
    """The text that tokens add to a prompt, in whole characters, ending before any stop string.

    A token costs the same however long the text is.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: Sequence[str] = (),
        shown: Set[int] = frozenset(),
        calls: "CallReader | None" = None,
    ) -> None:
        """Special tokens add nothing, but for those `shown`. `calls` takes any calls out."""
        self.calls: CallReader | None = calls
        self._shown = shown
        self._stop = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(string, str) and string for string in self._stop):
            raise InputError(f"Each stop string must be text that is not empty, not {stop!r}.")
        self._stop_starts = {string[0] for string in self._stop}
        self._pieces = tokenizer.pieces
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._previous: int | None = None
        self._held = ""  # the end of the text, while it could still become a stop string
        self.stopped = False
        tail = islice(filter(self._pieces.visible, reversed(prompt_ids)), _CONTEXT_TOKENS)
        for token_id in reversed(list(tail)):
            self._decode(token_id)

    def push(self, token_id: int) -> str:
        """The text that is now safe to show, which may be none."""
        return "" if self.stopped else self._release(self._decode(token_id), last=False)

    def finish(self) -> str:
        """Whatever was held back. An unfinished character becomes U+FFFD."""
        if self.stopped:
            return ""
        text = self._release(self._utf8.decode(b"", final=True), last=True) + self._held
        self._held = ""
        return text

    def _decode(self, token_id: int) -> str:
        piece = self._pieces.after(self._previous, token_id)
        if piece is not None:
            self._previous = token_id
        elif token_id in self._shown:
            piece = self._pieces.spelt(self._previous, token_id)
        else:
            return ""
        return self._utf8.decode(piece)

    def _release(self, new: str, last: bool) -> str:
        if self.calls is not None:
            new = self.calls.push(new, last)
        if not self._stop or not new:
            return new
        text, self._held = self._held + new, ""
        if found := [index for string in self._stop if (index := text.find(string)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        for index, character in enumerate(text):
            if character in self._stop_starts:
                tail = text[index:]
                if any(string.startswith(tail) for string in self._stop):
                    self._held = tail
                    return text[:index]
        return text

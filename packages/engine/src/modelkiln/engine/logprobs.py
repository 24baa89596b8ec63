"""Logprobs as a caller reads them: with each token's bytes, and its place in the text."""

import codecs
from collections.abc import Iterable, Set
from functools import cached_property

from modelkiln.engine.options import Options
from modelkiln.engine.results import TokenLogprob
from modelkiln.engine.sequence import Generation, Scores
from modelkiln.engine.text.pieces import Pieces
from modelkiln.engine.text.tokenizer import Tokenizer


class Logprobs:
    def __init__(
        self,
        sequence: Generation,
        options: Options,
        tokenizer: Tokenizer | None,
        shown: Set[int] = frozenset(),
    ) -> None:
        """`shown` are the special tokens that count towards the answer's offsets."""
        self._sequence, self._options = sequence, options
        self._pieces = pieces = tokenizer.pieces if tokenizer else None
        previous = next(filter(pieces.visible, reversed(sequence.tokens)), None) if pieces else None
        self._answer, self._read = _Speller(pieces, previous, shown), 0

    def next(self, count: int) -> list[TokenLogprob] | None:
        """For the answer's next tokens."""
        if self._options.logprobs is None:
            return None
        places = range(self._read, self._read + count)
        self._read += count
        return [self._answer.describe(self._sequence.scores.pop(place)) for place in places]

    @property
    def prompt(self) -> list[TokenLogprob] | None:
        sequence = self._sequence
        complete = len(sequence.prompt_scores) == sequence.prompt_tokens - 1
        return self._prompt if complete and self._options.prompt_logprobs is not None else None

    @cached_property
    def _prompt(self) -> list[TokenLogprob]:
        speller = _Speller(self._pieces)
        first = speller.take(self._sequence.tokens[0], None, ())
        return [first, *map(speller.describe, self._sequence.prompt_scores)]


def spell(ids: Iterable[int], tokenizer: Tokenizer) -> str:
    """The text that a prompt's offsets count in. Special tokens are spelt out."""
    speller = _Speller(tokenizer.pieces)
    return b"".join(speller.take(token, None, ()).bytes for token in ids).decode(errors="replace")


class _Speller:
    def __init__(
        self, pieces: Pieces | None, previous: int | None = None, shown: Set[int] | None = None
    ) -> None:
        """By default every special token is shown."""
        self._pieces, self._previous, self._shown = pieces, previous, shown
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0

    def describe(self, scores: Scores) -> TokenLogprob:
        (token, logprob), *likeliest = scores
        return self.take(token, logprob, tuple(self._at_next(*each) for each in likeliest))

    def take(
        self, token: int, logprob: float | None, top: tuple[TokenLogprob, ...]
    ) -> TokenLogprob:
        found = self._at_next(token, logprob, top)
        visible = self._pieces is not None and self._pieces.visible(token)
        if visible or self._shown is None or token in self._shown:
            self._length += len(self._utf8.decode(found.bytes))
        if visible:
            self._previous = token
        return found

    def _at_next(
        self, token: int, logprob: float | None, top: tuple[TokenLogprob, ...] = ()
    ) -> TokenLogprob:
        raw = self._pieces.spelt(self._previous, token) if self._pieces else b""
        # A character that this token does not continue has become U+FFFD.
        held, broken = self._utf8.getstate()[0], 0
        if held and raw:
            broken = len((held + raw[:1]).decode(errors="replace")) - 1
        offset = self._length + broken
        return TokenLogprob(token, raw.decode(errors="replace"), raw, logprob, offset, top)

"""An answer as it is generated."""

from array import array
from collections.abc import Iterator
from typing import Protocol, Self

from modelkiln.engine.results import Acceptance, Completion, Piece
from modelkiln.engine.scheduler import Observer
from modelkiln.engine.sequence import Generation, Sequence
from modelkiln.engine.text.stream import TextStream


class Decoder(Protocol):
    """What runs an engine's sequences: the scheduler, or another back end's."""

    seconds: "array[float] | None"
    observe: Observer | None

    def submit(self, sequence: Sequence) -> None: ...

    def advance(self, sequence: Sequence) -> None: ...

    def finish(self, sequence: Sequence) -> None: ...

    def close(self) -> None: ...


class Stream(Iterator[Piece]):
    """A piece for each token. Closing or dropping the stream frees its place in the batch."""

    def __init__(self, scheduler: Decoder, sequence: Generation, text: TextStream | None) -> None:
        self._scheduler = scheduler
        self._sequence = sequence
        self._text = text
        self._closed = False
        scheduler.submit(sequence)

    @property
    def acceptance(self) -> Acceptance | None:
        """So far, or None without speculation."""
        return self._sequence.acceptance

    @property
    def ready(self) -> bool:
        """Whether the next piece is there already."""
        return not self._closed and bool(self._sequence.unread)

    def completion(self, pieces: list[Piece]) -> Completion:
        """The answer that all of this stream's pieces make."""
        reason = pieces[-1].finish_reason
        assert reason is not None
        text = "".join(piece.text for piece in pieces)
        tokens = [token for piece in pieces for token in piece.token_ids]
        own = self._sequence
        return Completion(text, tokens, reason, own.prompt_tokens, own.reused, own.acceptance)

    def __next__(self) -> Piece:
        sequence, text = self._sequence, self._text
        while not sequence.unread and not sequence.done:
            self._scheduler.advance(sequence)
        if self._closed:
            raise StopIteration
        if not sequence.unread:
            self.close()
            raise sequence.error or StopIteration
        token, reason = sequence.unread.popleft()
        piece = Piece("", [token], reason)
        if text is not None:
            piece.text = "" if reason == "stop" else text.push(token)
            if reason is not None:
                piece.text += text.finish()
            if text.stopped:
                piece.finish_reason = "stop"
        if piece.finish_reason is not None:
            self.close()
        return piece

    def close(self) -> None:
        self._closed = True
        self._scheduler.finish(self._sequence)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

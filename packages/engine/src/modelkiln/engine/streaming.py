"""An answer as it is generated."""

from collections.abc import Iterator
from typing import Self

from modelkiln.engine.results import Piece
from modelkiln.engine.scheduler import Scheduler
from modelkiln.engine.sequence import Generation
from modelkiln.engine.text.stream import TextStream


class Stream(Iterator[Piece]):
    """A piece for each token. Closing or dropping the stream frees its place in the batch."""

    def __init__(self, scheduler: Scheduler, sequence: Generation, text: TextStream | None) -> None:
        self._scheduler = scheduler
        self._sequence = sequence
        self._text = text
        self._closed = False
        scheduler.submit(sequence)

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

"""An answer as it is generated."""

from array import array
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol, Self

from modelkiln.engine.results import Acceptance, Completion, Piece, TokenLogprob, ToolCall
from modelkiln.engine.runners.abi import NONE
from modelkiln.engine.scheduler import Load, Observer
from modelkiln.engine.sequence import Generation, Sequence
from modelkiln.engine.text.stream import TextStream

if TYPE_CHECKING:
    from modelkiln.engine.logprobs import Logprobs


class Decoder(Protocol):
    """What runs an engine's sequences: the scheduler, or another back end's."""

    seconds: "array[float] | None"
    observe: Observer | None

    @property
    def idle(self) -> bool: ...

    def load(self) -> Load: ...

    def submit(self, sequence: Sequence) -> None: ...

    def advance(self, sequence: Sequence) -> None: ...

    def finish(self, sequence: Sequence) -> None: ...

    def close(self) -> None: ...


class Stream(Iterator[Piece]):
    """A piece for each token. Closing or dropping the stream frees its place in the batch."""

    def __init__(
        self,
        scheduler: Decoder,
        sequence: Generation,
        text: TextStream | None,
        logprobs: "Logprobs | None" = None,
    ) -> None:
        self._scheduler = scheduler
        self._sequence = sequence
        self._text = text
        self._logprobs = logprobs
        self._closed = False
        scheduler.submit(sequence)

    @property
    def acceptance(self) -> Acceptance | None:
        """So far, or None without speculation."""
        return self._sequence.acceptance

    @property
    def cached_tokens(self) -> int:
        """Of the prompt, from the prefix cache. Known from the first piece on."""
        return self._sequence.reused

    @property
    def prompt_logprobs(self) -> list[TokenLogprob] | None:
        """If they were asked for. Known from the first piece on."""
        return self._logprobs.prompt if self._logprobs else None

    @property
    def ready(self) -> bool:
        """Whether the next piece is there already, or an error in its place."""
        sequence = self._sequence
        return not self._closed and (bool(sequence.unread) or sequence.error is not None)

    def completion(self, pieces: list[Piece]) -> Completion:
        """The answer that all of this stream's pieces make. A call that was cut is left out."""
        reason = pieces[-1].finish_reason
        assert reason is not None
        text = "".join(piece.text for piece in pieces)
        tokens = [token for piece in pieces for token in piece.token_ids]
        own = self._sequence
        done = Completion(text, tokens, reason, own.prompt_tokens, own.reused, own.acceptance)
        done.prompt_logprobs = self.prompt_logprobs
        if pieces[-1].logprobs is not None:
            done.logprobs = [each for piece in pieces for each in piece.logprobs or ()]
        calls: list[ToolCall] = []
        for part in (part for piece in pieces for part in piece.tool_calls):
            if part.index == len(calls):
                calls.append(replace(part))
            else:
                calls[-1].arguments += part.arguments
        if self._text is not None and self._text.calls is not None:
            done.tool_calls = tuple(calls[: self._text.calls.whole])
        return done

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
        piece = Piece("", [] if token == NONE else [token], reason)
        if self._logprobs is not None:
            piece.logprobs = self._logprobs.next(len(piece.token_ids))
        if text is not None and piece.token_ids:
            piece.text = "" if reason == "stop" else text.push(token)
            if reason is not None:
                piece.text += text.finish()
            if text.stopped:
                piece.finish_reason = "stop"
            elif text.calls is not None:
                piece.tool_calls = text.calls.take()
                if reason == "stop" and text.calls.count:
                    piece.finish_reason = "tool_calls"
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

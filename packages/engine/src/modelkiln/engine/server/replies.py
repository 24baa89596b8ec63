"""Answers in OpenAI's shapes: whole, or as server-sent events."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from modelkiln.engine.results import Piece, TokenLogprob, ToolCall
from modelkiln.engine.server.batcher import Job
from modelkiln.engine.server.fields import Asking, ChatFields, TextFields

Json = dict[str, Any]
Made = Iterable[tuple[int, Piece]]  # with the index of each one's choice

_dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False).encode


def event(data: str) -> bytes:
    return f"data: {data}\n\n".encode()


class Reply(ABC):
    PREFIX: ClassVar[str]
    WHOLE: ClassVar[str]
    CHUNK: ClassVar[str]

    def __init__(self, fields: Asking, model: str, job: Job) -> None:
        self.job = job
        self.id = f"{self.PREFIX}-{secrets.token_hex(12)}"
        self.head: Json = {"id": self.id, "created": int(time.time()), "model": model}
        self.scored = fields.options().get("logprobs") is not None
        self._with_usage = bool(fields.stream_options and fields.stream_options.include_usage)
        self._generated = 0

    def whole(self, made: Made) -> bytes:
        found = sorted(self._by_choice(made).items())
        choices = [self._choice(index, pieces) for index, pieces in found]
        body = self.head | {"object": self.WHOLE, "choices": choices, "usage": self._usage()}
        return _dumps(body).encode()

    def opening(self) -> bytes:
        return b""

    def events(self, made: Made) -> bytes:
        """The pieces of one choice are joined."""
        found = self._by_choice(made).items()
        return self._chunks(delta for pair in found for delta in self._deltas(*pair))

    def ending(self) -> bytes:
        last = self.head | {"object": self.CHUNK, "choices": [], "usage": self._usage()}
        return (event(_dumps(last)) if self._with_usage else b"") + event("[DONE]")

    @abstractmethod
    def _choice(self, index: int, pieces: list[Piece]) -> Json: ...

    @abstractmethod
    def _deltas(self, index: int, pieces: list[Piece]) -> list[Json]: ...

    def _chunks(self, choices: Iterable[Json]) -> bytes:
        head = self.head | {"object": self.CHUNK} | ({"usage": None} if self._with_usage else {})
        return b"".join(event(_dumps(head | {"choices": [choice]})) for choice in choices)

    def _by_choice(self, made: Made) -> dict[int, list[Piece]]:
        found: dict[int, list[Piece]] = {}
        for index, piece in made:
            found.setdefault(index, []).append(piece)
            self._generated += len(piece.token_ids)
        return found

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        job = self.job
        prompt = sum(len(each.ids) for each in job.prompts)
        cached = sum(job.streams[first].cached_tokens for first in range(0, job.choices, job.n))
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


class ChatReply(Reply):
    PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, fields: ChatFields, model: str, job: Job) -> None:
        super().__init__(fields, model, job)
        if fields.service_tier is not None:
            self.head["service_tier"] = "default"
        if fields.metadata is not None and not fields.stream:
            self.head["metadata"] = fields.metadata

    def opening(self) -> bytes:
        delta = {"role": "assistant", "content": ""}
        return self._chunks(_delta(index, delta) for index in range(self.job.choices))

    def _choice(self, index: int, pieces: list[Piece]) -> Json:
        done = self.job.streams[index].completion(pieces)
        text, calls = done.text, _calls(done.tool_calls)
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if calls:
            message |= {"content": text or None, "tool_calls": list(calls.values())}
        found = {"index": index, "message": message, "logprobs": self._logprobs(pieces)}
        return found | {"finish_reason": pieces[-1].finish_reason}

    def _deltas(self, index: int, pieces: list[Piece]) -> list[Json]:
        delta: Json = {}
        if text := "".join(piece.text for piece in pieces):
            delta["content"] = text
        if calls := _calls(call for piece in pieces for call in piece.tool_calls):
            delta["tool_calls"] = [{"index": at} | call for at, call in calls.items()]
        found = []
        if delta or self.scored:
            found.append(_delta(index, delta) | {"logprobs": self._logprobs(pieces)})
        if (reason := pieces[-1].finish_reason) is not None:
            found.append(_delta(index, {}) | {"finish_reason": reason})
        return found

    def _logprobs(self, pieces: list[Piece]) -> Json | None:
        if not self.scored:
            return None
        tokens = [
            _token(token) | {"top_logprobs": [_token(other) for other in token.top]}
            for token in _tokens(pieces)
        ]
        return {"content": tokens, "refusal": None}


class TextReply(Reply):
    PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, fields: TextFields, model: str, job: Job, echoes: Sequence[str]) -> None:
        """`echoes` has the text that goes before each prompt's answers."""
        super().__init__(fields, model, job)
        self._echoes = echoes
        self._unechoed = set(range(job.choices)) if fields.echo else set()

    def _choice(self, index: int, pieces: list[Piece]) -> Json:
        text, echo = "".join(piece.text for piece in pieces), self._echoes[index // self.job.n]
        tokens = [(token, len(echo)) for token in _tokens(pieces)] if self.scored else []
        if index in self._unechoed:
            self._unechoed.remove(index)
            text = echo + text
            tokens[:0] = [(token, 0) for token in self.job.streams[index].prompt_logprobs or ()]
        found = {"index": index, "text": text, "finish_reason": pieces[-1].finish_reason}
        return found | {"logprobs": _columns(tokens) if self.scored else None}

    def _deltas(self, index: int, pieces: list[Piece]) -> list[Json]:
        choice = self._choice(index, pieces)
        return [choice] if choice["text"] or choice["finish_reason"] or self.scored else []


def _delta(index: int, delta: Json) -> Json:
    return {"index": index, "delta": delta, "logprobs": None, "finish_reason": None}


def _calls(parts: Iterable[ToolCall]) -> dict[int, Json]:
    """By index. Only the piece that opens a call has its id and name."""
    found: dict[int, Json] = {}
    for call in parts:
        joined = found.setdefault(call.index, {"function": {"arguments": ""}})
        joined["function"]["arguments"] += call.arguments
        if call.id:
            joined |= {"id": call.id, "type": "function"}
            joined["function"]["name"] = call.name
    return found


def _tokens(pieces: list[Piece]) -> list[TokenLogprob]:
    return [token for piece in pieces for token in piece.logprobs or ()]


def _token(token: TokenLogprob) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.bytes)}


def _columns(tokens: list[tuple[TokenLogprob, int]]) -> Json:
    """Each token comes with where the text starts that its own offset counts from."""
    return {
        "tokens": [_key(token) for token, _ in tokens],
        "token_logprobs": [token.logprob for token, _ in tokens],
        "top_logprobs": [_alternatives(token) for token, _ in tokens],
        "text_offset": [start + token.offset for token, start in tokens],
    }


def _alternatives(token: TokenLogprob) -> Json | None:
    """With the token itself. Of two that read alike, the likelier stays."""
    if token.logprob is None:  # a prompt's first
        return None
    found: Json = {}
    for each in (*token.top, token):
        found.setdefault(_key(each), each.logprob)
    return found


def _key(token: TokenLogprob) -> str:
    """Part of a character is spelled as OpenAI does, since U+FFFD would make all parts alike."""
    if token.text.encode() == token.bytes:
        return token.text
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)

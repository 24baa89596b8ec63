"""An engine's responses to the requests of a file, in this process or in a Ray worker."""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.contract.errors import InputError, LimitError, ModelkilnError
from modelkiln.engine.batch_file import Batch, Request
from modelkiln.engine.engine import Engine
from modelkiln.engine.results import Completion, Piece
from modelkiln.engine.streaming import Stream
from modelkiln.engine.text.tokenizer import TEXT_ONLY

Response = dict[str, Any]


@dataclass(frozen=True)
class Demands:
    """What a file of requests asks of an engine."""

    path: Path
    size: int | None
    first_with_images: int | None
    adapters: Mapping[str, Path]  # those that a request names

    @classmethod
    def of(cls, batch: Batch, path: Path) -> "Demands":
        pictured = (index for index, request in enumerate(batch.requests) if request.has_images)
        names = (request.adapter for request in batch.requests if request.adapter is not None)
        adapters = {name: batch.adapters[name] for name in names}
        return cls(path, batch.size, next(pictured, None), adapters)

    def prepare(self, engine: Engine) -> int:
        """Returns how many requests go together."""
        most = engine._plan.limits.max_batch_size
        if self.size is not None and self.size > most:
            raise LimitError(
                f"{self.path}: batch_size is {self.size:,}, and this engine takes at most "
                f"{most:,}. Lower it, or build the engine with a larger --max-batch-size."
            )
        if self.first_with_images is not None and not engine.takes_images:
            raise InputError(f"{self.path}, request {self.first_with_images}: {TEXT_ONLY}")
        for name, folder in self.adapters.items():
            engine.load_adapter(name, folder)
        return self.size or most


def respond(
    engine: Engine, requests: Iterable[tuple[int, Request]], options: dict[str, Any], size: int
) -> Iterator[Response]:
    """As they end. The streams are read in turn, as only its reader sees a stop string."""
    waiting = deque(requests)
    running: deque[tuple[int, Stream, list[Piece]]] = deque()
    while waiting or running:
        try:
            if waiting and len(running) < size:
                index, request = waiting.popleft()
                own: dict[str, Any] = options | {"adapter": request.adapter or options["adapter"]}
                own |= request.options
                running.append((index, engine.stream(request.prompt, **own), []))
                continue
            index, stream, pieces = running.popleft()
            pieces.append(next(stream))
            while stream.ready:
                pieces.append(next(stream))
        except ModelkilnError as error:
            yield response_to(index, error)
            continue
        if pieces[-1].finish_reason is None:
            running.append((index, stream, pieces))
        else:
            yield response_to(index, stream.completion(pieces))


def response_to(index: int, result: Completion | ModelkilnError) -> Response:
    if isinstance(result, ModelkilnError):
        return {"request_idx": index, "output_text": "", "error": str(result)}
    found = result.as_json()
    return {"request_idx": index, "output_text": found.pop("text")} | found

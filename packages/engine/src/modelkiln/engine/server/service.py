"""A request's way from its body to its answer, and how many may be on that way."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from starlette.types import Receive, Scope, Send

from modelkiln.contract import progress
from modelkiln.contract.errors import LimitError
from modelkiln.engine.driving import Driver
from modelkiln.engine.engine import Engine
from modelkiln.engine.results import Piece
from modelkiln.engine.server.batcher import Batcher, Job
from modelkiln.engine.server.errors import ApiError
from modelkiln.engine.server.exchange import ClientGoneError, Exchange
from modelkiln.engine.server.fields import Asking, ChatFields, TextFields
from modelkiln.engine.server.metrics import Metrics
from modelkiln.engine.server.reading import admit, has_images, prompts_of
from modelkiln.engine.server.replies import ChatReply, Reply, TextReply
from modelkiln.engine.server.settings import Settings
from modelkiln.engine.server.workers import Workers

_READERS = 4
_MOST_PIECES = 256  # in one write


class _Visit:
    """What one request holds."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange, self.began = exchange, time.monotonic()
        self.places = 0
        self.job: Job | None = None
        self.labels: dict[str, Any] = {}
        self.schema_field: str | None = None


class Service:
    """Made on the event loop.

    A request holds a place for each of its choices, from before its body is read until its answer
    is written. So `room` bounds the memory of bodies and unread answers, as well as the wait.
    """

    def __init__(self, settings: Settings, engine: Engine) -> None:
        self._settings, self._started = settings, int(time.time())
        self._driver = Driver(engine)
        self._batcher = Batcher(self._driver, settings.stream_interval)
        # An image takes every core for seconds, and much memory. Text does not wait behind it.
        self._readers, self._viewer = Workers(_READERS, "reading"), Workers(1, "images")
        self._taken = 0
        self.room = self._driver.limits.max_batch_size + settings.max_queue
        self.metrics = Metrics(self._driver, self._batcher, lambda: self._taken)

    @property
    def failed(self) -> bool:
        return self._batcher.failed

    def models(self) -> list[dict[str, Any]]:
        return [self.model(name) for name in (self._settings.name, *self._settings.adapters)]

    def model(self, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "modelkiln",
            "parent": self._adapter(name) and self._settings.name,
            "max_model_len": self._driver.limits.max_kv_cache_capacity,
        }

    async def abort(self) -> None:
        """Fail the requests that are unfinished, and any later ones."""
        await self._batcher.close()

    async def close(self) -> None:
        await asyncio.gather(self.abort(), self._readers.close(), self._viewer.close())

    async def handle(
        self, endpoint: str, kind: type[Asking], scope: Scope, receive: Receive, send: Send
    ) -> None:
        exchange = Exchange(scope, receive, send, self._settings.client_timeout)
        visit = _Visit(exchange)
        try:
            self._hold(visit, 1)
            await exchange.while_connected(self._answer(visit, kind, await exchange.body()))
        except ClientGoneError:
            pass
        except Exception as error:
            with suppress(ClientGoneError):
                await exchange.fail(ApiError.of(error))
        finally:
            self._taken -= visit.places
            self.metrics.record(endpoint, exchange.status, visit.began, visit.job)
            seconds = time.monotonic() - visit.began
            progress.debug(f"{endpoint} {exchange.status} in {seconds:.3f} s {visit.labels}")

    def _hold(self, visit: _Visit, places: int) -> None:
        if self._taken - visit.places + places > self.room:
            raise ApiError(
                f"The server is full: {self._taken:,} of its {self.room:,} places are taken. "
                "Try again shortly.",
                status=429,
                code="queue_full",
                headers={"Retry-After": "1"},
            )
        self._taken += places - visit.places
        visit.places = places

    def _adapter(self, model: str) -> str | None:
        if model == self._settings.name:
            return None
        if model in self._settings.adapters:
            return model
        served = ", ".join(map(repr, (self._settings.name, *self._settings.adapters)))
        message = f"There is no model {model!r}. This server has: {served}."
        raise ApiError(message, "model", status=404, code="model_not_found")

    async def _answer(self, visit: _Visit, kind: type[Asking], body: bytes) -> None:
        reply = await self._prepare(visit, kind, body)
        del body
        visit.job = job = reply.job
        self._batcher.submit(job)
        try:
            await (self._stream if job.streamed else self._whole)(visit.exchange, reply)
        except LimitError as error:  # a schema that proves too complex only on the way
            raise ApiError(str(error), visit.schema_field, code="invalid_value") from None
        finally:
            self._batcher.drop(job)

    async def _prepare(self, visit: _Visit, kind: type[Asking], body: bytes) -> Reply:
        fields, prompts = await self._readers.run(_parse, kind, body)
        visit.labels = fields.labels()
        visit.schema_field = "response_format" if fields.response_format else "tools"
        model = self._settings.name if fields.model is None else fields.model
        adapter = self._adapter(model)
        if (choices := len(prompts) * fields.n) > self.room:
            raise ApiError(
                f"The request asks for {choices:,} choices, and this server holds {self.room:,}. "
                "Split it, or start the server with a larger --max-queue.",
                "n" if fields.n > 1 else "prompt",
            )
        self._hold(visit, choices)
        workers = self._viewer if has_images(fields) else self._readers
        admitted = [await workers.run(admit, self._driver, fields, p, adapter) for p in prompts]
        job = Job(admitted, fields.n, fields.stream)
        if isinstance(fields, ChatFields):
            return ChatReply(fields, model, job)
        assert isinstance(fields, TextFields)
        echoes = [""] * len(prompts)
        if fields.echo:
            echoes = [await workers.run(self._driver.text, each) for each in admitted]
        return TextReply(fields, model, job, echoes)

    async def _whole(self, exchange: Exchange, reply: Reply) -> None:
        job = reply.job
        await job.news.wait()
        if job.error is not None:
            raise job.error
        if reply.scored:  # which can run to megabytes
            await exchange.respond(await asyncio.to_thread(reply.whole, job.unread))
        else:
            await exchange.respond(reply.whole(job.unread))

    async def _stream(self, exchange: Exchange, reply: Reply) -> None:
        job = reply.job
        await exchange.start_events()
        await exchange.write(reply.opening())
        while True:
            await job.news.wait()
            job.news.clear()
            error, unfinished = job.error, job.unfinished  # set after the pieces that they follow
            while count := min(len(job.unread), _MOST_PIECES):
                made = [job.unread.popleft() for _ in range(count)]
                await exchange.write(await self._events(reply, made))
                if unfinished and error is None and count < _MOST_PIECES:
                    break  # what has come since will be announced
            if error is not None:
                raise error
            if not unfinished:
                await exchange.end(reply.ending())
                return

    async def _events(self, reply: Reply, made: list[tuple[int, Piece]]) -> bytes:
        def render() -> bytes:
            if self._settings.stream_interval:
                return reply.events(made)
            return b"".join(reply.events([each]) for each in made)

        return await asyncio.to_thread(render) if reply.scored else render()


def _parse(kind: type[Asking], body: bytes) -> tuple[Asking, list[Any]]:
    fields = kind.parse(body)
    return fields, prompts_of(fields)

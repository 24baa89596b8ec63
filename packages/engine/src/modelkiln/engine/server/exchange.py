"""One request's connection, in plain ASGI: its body, its response, and its client's leaving."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from starlette.datastructures import Headers
from starlette.types import Receive, Scope, Send

from modelkiln.engine.server.errors import ApiError
from modelkiln.engine.server.replies import event
from modelkiln.engine.server.settings import MAX_BODY_BYTES

HUNG_UP = 499  # as in nginx's log; no client ever sees it

_WRITE_BYTES = 1 << 16
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


class ClientGoneError(Exception):
    """The client hung up, or has stopped reading."""


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, timeout: float) -> None:
        self.status = HUNG_UP  # until a response has ended
        self._scope, self._receive, self._send, self._timeout = scope, receive, send, timeout
        self._started = False

    async def body(self) -> bytes:
        declared = Headers(scope=self._scope).get("content-length", "")
        _check_size(int(declared) if declared.isdecimal() else 0)
        body = bytearray()
        try:
            async with asyncio.timeout(self._timeout):
                while (message := await self._receive())["type"] == "http.request":
                    body += message.get("body", b"")
                    _check_size(len(body))
                    if not message.get("more_body"):
                        return bytes(body)
        except TimeoutError:
            late = f"The body did not arrive within {self._timeout:g} seconds."
            raise ApiError(late, status=408, headers={"Connection": "close"}) from None
        raise ClientGoneError

    async def while_connected(self, work: Coroutine[Any, Any, None]) -> None:
        """Run `work`, once the body has been read, and cancel it if the client leaves."""
        working, leaving = asyncio.create_task(work), asyncio.create_task(self._left())
        try:
            await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            working.cancel()
            await asyncio.wait([working])
        if not working.cancelled():
            working.result()

    async def respond(self, body: bytes) -> None:
        length = (b"content-length", b"%d" % len(body))
        await self._start([(b"content-type", b"application/json"), length])
        await self.end(body)

    async def start_events(self) -> None:
        await self._start(_EVENT_HEADERS)

    async def write(self, data: bytes) -> None:
        """In slices, so that little is ever buffered for a client that does not read."""
        for start in range(0, len(data), _WRITE_BYTES):
            await self._body(data[start : start + _WRITE_BYTES], more=True)

    async def end(self, data: bytes, status: int = 200) -> None:
        await self.write(data[:-_WRITE_BYTES])
        await self._body(data[-_WRITE_BYTES:], more=False)
        self.status = status

    async def fail(self, error: ApiError) -> None:
        """Once a stream has begun, the error is its last event."""
        if self._started:
            await self.end(event(error.as_json()), error.status)
        else:
            self.status = error.status
            await error.response()(self._scope, self._receive, self._send)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        self._started = True
        await self._send({"type": "http.response.start", "status": 200, "headers": list(headers)})

    async def _body(self, data: bytes, more: bool) -> None:
        try:
            async with asyncio.timeout(self._timeout):
                await self._send({"type": "http.response.body", "body": data, "more_body": more})
        except OSError:  # TimeoutError among them
            raise ClientGoneError from None

    async def _left(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"The body has {size:,} bytes or more, over the limit of {MAX_BODY_BYTES:,}."
        raise ApiError(message, status=413, code="request_too_large")

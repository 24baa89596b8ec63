"""The application in this process, under uvicorn, until a signal ends it."""

import asyncio
import gc
import signal
import socket
import sys
from collections.abc import Callable
from types import FrameType

import uvicorn
from fastapi import FastAPI

from modelkiln.contract import progress
from modelkiln.contract.command import print_error
from modelkiln.contract.errors import ModelkilnError, RunnerError
from modelkiln.engine.engine import Engine
from modelkiln.engine.prompting import announce
from modelkiln.engine.server.addresses import listen
from modelkiln.engine.server.app import create_app
from modelkiln.engine.server.service import Service
from modelkiln.engine.server.settings import Settings

_KEEP_ALIVE_S = 75  # longer than clients and proxies keep theirs, so that they close first
_FAREWELL_S = 2  # for the errors of aborted requests to be sent
_SWITCH_S = 0.0005  # how long a step's end can wait for the GIL; Python's own is a token's time


def host(settings: Settings, bound: socket.socket, ready: Callable[[str], None]) -> None:
    with settings.load() as engine:
        announce(engine)
        app = create_app(settings, engine)
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # closing alone would wait for a stalled reader
            milliseconds = round(1000 * (settings.client_timeout + _FAREWELL_S))
            bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        url = listen(bound)
        tune_interpreter()
        _Server(app, settings, engine, lambda: ready(url)).run([bound])
    if app.state.service.failed:
        raise RunnerError("The engine failed, so the server has stopped. The cause is above.")


def tune_interpreter() -> None:
    """For a process that does nothing but serve, once its engine is loaded."""
    sys.setswitchinterval(_SWITCH_S)
    gc.freeze()  # a full collection would otherwise stop the batch for many tokens


class _Server(uvicorn.Server):
    def __init__(
        self, app: FastAPI, settings: Settings, engine: Engine, ready: Callable[[], None]
    ) -> None:
        config = uvicorn.Config(
            app,
            lifespan="on",
            ws="none",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        super().__init__(config)
        self._app, self._settings, self._engine, self._ready = app, settings, engine, ready
        self._impatient = self._stale = False

    @property
    def _service(self) -> Service:
        service: Service = self._app.state.service
        return service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would raise the signal again in the end, so that a drain looked a crash."""
        self._impatient, self.should_exit = self.should_exit, True

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self._settings.adapters:
            signal.signal(signal.SIGHUP, lambda *_: setattr(self, "_stale", True))
        self._ready()

    async def on_tick(self, counter: int) -> bool:
        if self._stale:
            self._stale = False
            await asyncio.to_thread(self._reload_adapters)
        return await super().on_tick(counter) or self._service.failed

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        progress.note("Finishing the requests in progress. A second signal ends them.")
        deadline = asyncio.create_task(self._end_the_drain())
        try:
            await super().shutdown(sockets)
        finally:
            deadline.cancel()

    async def _end_the_drain(self) -> None:
        clock = asyncio.get_running_loop().time
        end = clock() + self._settings.drain_timeout
        while clock() < end and not self._impatient:
            await asyncio.sleep(0.05)
        await self._service.abort()
        await asyncio.sleep(_FAREWELL_S)
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    def _reload_adapters(self) -> None:
        """One that cannot be read keeps its earlier weights."""
        for name, folder in self._settings.adapters.items():
            try:
                self._engine.load_adapter(name, folder)
            except (ModelkilnError, OSError) as error:
                print_error(error)
            else:
                progress.note(f"Loaded the adapter {name} again.")

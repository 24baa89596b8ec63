"""One replica of a Ray Serve deployment: the server's own application, around one engine."""

import asyncio
import json
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from typing import Any

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from ray import serve
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from modelkiln.contract.errors import ModelkilnError
from modelkiln.engine.cluster.scraping import Merged
from modelkiln.engine.cluster.shipping import Origin, Parcel, Receiver
from modelkiln.engine.engine import Engine
from modelkiln.engine.server.app import create_app
from modelkiln.engine.server.errors import ApiError
from modelkiln.engine.server.hosting import tune_interpreter
from modelkiln.engine.server.service import Service
from modelkiln.engine.server.settings import Settings

REFUSAL = "modelkiln cannot start: "  # then the message as JSON, for the driver to find
CALL_SECONDS = 30  # for all replicas to answer


@dataclass(frozen=True)
class Served:
    settings: Settings  # with the driver's paths
    origin: Origin
    engine: Parcel
    draft: Parcel | None


class Replica:
    """Serve awaits `__init__` and `__del__`."""

    async def __init__(self, served: Served) -> None:  # type: ignore[misc]
        self._served, self._receiver = served, Receiver(served.origin)
        self._stack, self._requests, self._draining = AsyncExitStack(), 0, False
        self._all: Any = None  # the deployment's handle
        try:
            self._engine = await asyncio.to_thread(self._load)
        except (ModelkilnError, OSError) as error:
            raise RuntimeError(REFUSAL + json.dumps(self._receiver.reworded(str(error)))) from None
        self._app = create_app(served.settings, self._engine)
        self._app.router.routes.insert(0, Route("/metrics", self._all_metrics))
        await self._stack.enter_async_context(self._app.router.lifespan_context(self._app))
        self._service: Service = self._app.state.service
        tune_interpreter()

    async def __del__(self) -> None:
        await self._stack.aclose()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "lifespan":  # run above, where its errors can be seen
                while (event := (await receive())["type"]) != "lifespan.shutdown":
                    await send({"type": f"{event}.complete"})
                await send({"type": f"{event}.complete"})
            else:
                await self._handle(scope, receive, send)

        return app

    async def check_health(self) -> None:
        """Serve replaces a replica that fails this."""
        if self._service.failed and not self._draining:
            raise RuntimeError("The engine has failed.")

    async def metrics(self) -> tuple[str, str]:
        text = bytes(self._service.metrics.response().body).decode()
        return serve.get_replica_context().replica_id.unique_id, text

    async def drain(self, abort: bool) -> int:
        """Take no more requests. Returns how many are in progress."""
        self._draining = True
        if abort:
            await self._service.abort()
        return self._requests

    async def reload(self, name: str) -> str | None:
        """Returns the error, if the adapter keeps its earlier weights."""
        try:
            await asyncio.to_thread(self._load_adapter, self._engine, name)
        except (ModelkilnError, OSError) as error:
            return self._receiver.reworded(str(error))
        return None

    def _load(self) -> Engine:
        served, folder = self._served, self._receiver.folder
        settings = replace(served.settings, engine=folder(served.engine), adapters={})
        if served.draft is not None:
            settings = replace(settings, speculation=folder(served.draft))
        engine = settings.load()
        for name in served.settings.adapters:
            self._load_adapter(engine, name)
        return engine

    def _load_adapter(self, engine: Engine, name: str) -> None:
        engine.load_adapter(name, self._receiver.adapter(self._served.settings.adapters[name]))

    async def _handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._draining:
            stopping = ApiError("The server is shutting down.", status=503)
            await stopping.response()(scope, receive, send)
            return
        path = scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))
        self._requests += 1
        try:
            await self._app({**scope, "path": path or "/", "root_path": ""}, receive, send)
        finally:
            self._requests -= 1

    async def _all_metrics(self, _request: Request) -> Response:
        if self._all is None:
            context = serve.get_replica_context()
            self._all = serve.get_deployment_handle(context.deployment, context.app_name)
        try:
            found = await self._all.broadcast("metrics").results_async(
                timeout_s=CALL_SECONDS, return_exceptions=True
            )
        except TimeoutError:
            raise ApiError("A replica did not give its metrics in time.", status=503) from None
        texts = dict(each for each in found if not isinstance(each, BaseException))
        return Response(Merged(texts).text(), media_type=CONTENT_TYPE_LATEST)

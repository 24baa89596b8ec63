"""The ASGI application: its routes, and the engine's lifetime."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from modelkiln.engine.engine import Engine
from modelkiln.engine.server.errors import ApiError
from modelkiln.engine.server.fields import Asking, ChatFields, TextFields
from modelkiln.engine.server.guard import HEALTH, Guard
from modelkiln.engine.server.service import Service
from modelkiln.engine.server.settings import Settings

_ENDPOINTS: dict[str, type[Asking]] = {
    "/v1/chat/completions": ChatFields,
    "/v1/completions": TextFields,
}


@dataclass(frozen=True)
class _Endpoint:
    """Plain ASGI, since a route's function could not see its client leave before it returns."""

    app: FastAPI
    path: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service: Service = self.app.state.service
        await service.handle(self.path, _ENDPOINTS[self.path], scope, receive, send)


def create_app(settings: Settings, engine: Engine | None = None) -> FastAPI:
    """Its lifespan loads the engine, unless that is given, and in the end closes it."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with engine or await asyncio.to_thread(settings.load) as loaded:
            app.state.service = service = Service(settings, loaded)
            try:
                yield
            finally:
                await service.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None, redirect_slashes=False)
    app.router.routes += [Route(p, _Endpoint(app, p), methods=["POST"]) for p in _ENDPOINTS]
    app.add_route("/v1/models", _models)
    app.add_route("/v1/models/{name:path}", _model)
    app.add_route(HEALTH, _health)
    app.add_route("/metrics", _metrics)
    app.add_exception_handler(ApiError, _refused)
    app.add_exception_handler(HTTPException, _refused)
    app.add_middleware(Guard, settings=settings)
    if settings.cors_origins:  # outermost, as a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    return app


def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


async def _models(request: Request) -> Response:
    return JSONResponse({"object": "list", "data": _service(request).models()})


async def _model(request: Request) -> Response:
    return JSONResponse(_service(request).model(request.path_params["name"]))


async def _health(request: Request) -> Response:
    if _service(request).failed:
        raise ApiError("The engine has failed. See the server's log.", status=503)
    return JSONResponse({"status": "ok"})


async def _metrics(request: Request) -> Response:
    return _service(request).metrics.response()


async def _refused(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        paths = ", ".join([*(f"POST {path}" for path in _ENDPOINTS), "GET /v1/models"])
        message = f"There is no {request.method} {request.scope['path']}. The API has {paths}."
        error = ApiError(message, status=error.status_code, headers=error.headers)
    return ApiError.of(error).response()

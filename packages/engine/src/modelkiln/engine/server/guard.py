"""Who may use the server: the key, and the web pages that the user's browser has open."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from modelkiln.engine.server.errors import ApiError
from modelkiln.engine.server.settings import Settings

HEALTH = "/health"
# What a front end in a container calls this machine. No one can register a name in .internal.
_FROM_CONTAINERS = ("host.docker.internal", "host.containers.internal")


class Guard:
    """ASGI middleware. It reads no body, and adds nothing to the path of a response."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._origins = app, settings.cors_origins
        self._key = None if settings.api_key is None else _digest(settings.api_key)
        self._checks_host = settings.local_only and self._key is None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        guarded = scope["type"] == "http" and scope["path"] != HEALTH
        refusal = self._refusal(Headers(scope=scope)) if guarded else None
        await (self._app if refusal is None else refusal.response())(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        # Without CORS a page cannot read an answer, but its POST would still be carried out.
        origin = headers.get("origin")
        if origin is not None and origin not in self._origins and "*" not in self._origins:
            message = f"Pages of {origin} may use this server only if --cors-origin names them."
            return ApiError(message, status=403, code="origin_not_allowed")
        # A page whose own name has been pointed at 127.0.0.1 counts as the same origin.
        if self._checks_host and not _is_local(host := headers.get("host", "localhost")):
            message = (
                f"This server has no key, so it answers to localhost and addresses, not {host}. "
                "Use one of those, or start it with --api-key."
            )
            return ApiError(message, status=403, code="host_not_allowed")
        if self._key is None:
            return None
        scheme, _, given = headers.get("authorization", "").partition(" ")
        # Digests have one length, so the time does not tell the key's either.
        if hmac.compare_digest(_digest(given.strip()), self._key) and scheme.lower() == "bearer":
            return None
        return ApiError(
            "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.",
            status=401,
            code="invalid_api_key",
            headers={"WWW-Authenticate": "Bearer"},
        )


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()


def _is_local(host: str) -> bool:
    """Whether no one else's DNS can have led here."""
    try:
        name = (urlsplit(f"//{host}").hostname or "").removesuffix(".")
        named = name.rpartition(".")[2] == "localhost" or name in _FROM_CONTAINERS
        return named or bool(ipaddress.ip_address(name))
    except ValueError:
        return False

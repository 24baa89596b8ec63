"""Failures, in the shape that OpenAI's clients read."""

import json
import logging
from collections.abc import Mapping

from fastapi import Response

from modelkiln.contract.errors import ModelkilnError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_MOST_CHARACTERS = 1000  # a message may quote the request


class ApiError(Exception):
    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code, self.headers = param, status, code, headers

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """`error`, or else a failure of the server's own, whose details go to its log."""
        if isinstance(error, ApiError):
            return error
        expected = isinstance(error, ModelkilnError)
        logger = logging.getLogger("modelkiln")
        logger.error("A request failed: %s", error, exc_info=None if expected else error)
        return cls(str(error) if expected else "The server failed. See its log.", status=500)

    def as_json(self) -> str:
        usual = "invalid_request_error" if self.status < 500 else "server_error"
        error = {
            "message": _shortened(str(self)),
            "type": _TYPES.get(self.status, usual),
            "param": self.param and _shortened(self.param),
            "code": self.code,
        }
        return json.dumps({"error": error})

    def response(self) -> Response:
        return Response(self.as_json(), self.status, self.headers, "application/json")


def _shortened(text: str) -> str:
    half = _MOST_CHARACTERS // 2
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:half]} ... {text[-half:]}"

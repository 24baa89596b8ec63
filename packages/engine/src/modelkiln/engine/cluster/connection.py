"""Joining a Ray cluster as its driver."""

import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Literal
from urllib.parse import urlsplit

from modelkiln.contract import progress
from modelkiln.contract.errors import InputError, ToolError
from modelkiln.engine.extras import require

_CONNECT_SECONDS = 5
_LOOPBACK = ("127.0.0.1", "::1", "localhost")

# Ray reads these as it is imported. A variable that is already set is left alone.
_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",  # which prints a native stack on SIGTERM
    # By default Ray takes minutes to give up on a port where something else listens.
    "RAY_NUM_REDIS_GET_RETRIES": "1",
    "RAY_py_gcs_connect_timeout_s": "10",
}
# Else Ray swaps a loopback address for this machine's outward one, where nothing may listen.
_KEEP_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def connected(address: str, library: Literal["data", "serve"]) -> Iterator[None]:
    """Ray can be imported inside. Its own errors leave as `ToolError`."""
    address, host = reach(address)
    variables = _VARIABLES
    if host in _LOOPBACK:
        variables = variables | _KEEP_LOOPBACK
    for name, value in variables.items():
        os.environ.setdefault(name, value)
    # Ray reports a dead worker on the stdout that it found when it was imported.
    with redirect_stdout(sys.stderr), _joined(address, library):
        yield


@contextmanager
def _joined(address: str, library: str) -> Iterator[None]:
    require(f"ray.{library}")
    import ray

    # Ray's own logs stay in its session's folder.
    if not progress.is_verbose():
        logging.disable(logging.CRITICAL)
    try:
        try:
            ray.init(address, log_to_driver=progress.is_verbose())
        except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
            raise ToolError(
                f"Cannot join a Ray cluster at {address}: {last_line(error.__cause__ or error)} "
                "Run this on one of its nodes, with the address that `ray start` printed."
            ) from error
        yield
    except ray.exceptions.RayError as error:
        raise failure(error) from error
    finally:
        ray.shutdown()
        logging.disable(logging.NOTSET)


def failure(cause: object) -> ToolError:
    text = str(cause)
    if "No module named" in text:
        missing = next(line for line in text.splitlines() if "No module named" in line).strip()
        return ToolError(
            f"A node of the Ray cluster lacks a package ({missing}). Install modelkiln-engine "
            "with its `ray` extra on every node."
        )
    return ToolError(f"The work failed on the Ray cluster: {last_line(text)} --debug shows more.")


def last_line(error: object) -> str:
    """Ray's messages hold whole tracebacks."""
    return str(error).strip().rpartition("\n")[2].strip().rstrip(".") + "."


def reach(address: str) -> tuple[str, str | None]:
    """Returns the address to join and any host in it, once that has taken a connection."""
    if address == "auto" and (address := os.environ.get("RAY_ADDRESS") or "auto") == "auto":
        return address, None
    if "://" in address:
        raise InputError(
            f"--ray is {address!r}, but takes the head node's own HOST:PORT, usually port 6379. "
            "Run this on a node of the cluster, or send it there with `ray job submit`."
        )
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port if parts.netloc == address else None
    except ValueError:
        host = port = None
    if not host or not port:
        raise InputError(f"--ray takes HOST:PORT, as `ray start` prints, or auto, not {address!r}.")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ToolError(
            f"No Ray cluster answers at {address}: {reason}. Check the address, or start one "
            "with `ray start --head`."
        ) from error
    return address, host

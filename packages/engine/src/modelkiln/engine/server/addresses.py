"""Where a server listens."""

import ipaddress
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from modelkiln.contract.errors import InputError

KEY_VARIABLE = "MODELKILN_API_KEY"


@dataclass(frozen=True)
class Address:
    family: socket.AddressFamily
    place: tuple[Any, ...]  # the host's number, the port, and more for IPv6

    @classmethod
    def of(cls, host: str, port: int) -> Self:
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise InputError(
                f"--host {host!r} is not an address or a known name: {error}."
            ) from None
        family, *_, place = min(found, key=lambda each: each[0] != socket.AF_INET)
        return cls(family, place)

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.place[0]).is_loopback

    def warn_of_no_key(self) -> None:
        print(
            f"warning: {self.place[0]} can be reached from other machines, and the server has no "
            f"key, so anyone there can use it. Set {KEY_VARIABLE} or --api-key.",
            file=sys.stderr,
            flush=True,
        )

    @contextmanager
    def reserved(self) -> Iterator[socket.socket]:
        """A socket that is bound, but takes no connection until `listen`."""
        with socket.socket(self.family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as bound:
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            with _naming(self.place):
                bound.bind(self.place)
            yield bound


def listen(bound: socket.socket) -> str:
    """Returns its URL."""
    host, port = place = bound.getsockname()[:2]
    with _naming(place):
        bound.listen()
    return url_of(host, port)


def url_of(host: str, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


@contextmanager
def _naming(place: tuple[Any, ...]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot listen on port {place[1]} of {place[0]}: {error.strerror}. "
            "Choose another --port or --host."
        ) from None

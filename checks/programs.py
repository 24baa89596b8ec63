"""Running programs from a session, beside other sessions."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager

import nox


def stdout(session: nox.Session, *command: str) -> str:
    """Run a program from outside the session's environment, and return its stdout."""
    return str(session.run(*command, external=True, silent=True, stderr=None)).strip()


@contextmanager
def locked(session: nox.Session, name: str) -> Iterator[None]:
    """Against another nox that runs at the same time."""
    with (session.cache_dir / f"{name}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield

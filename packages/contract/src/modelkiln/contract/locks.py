"""Taking turns at a file or a folder. The system frees a lock when its holder dies."""

import fcntl
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from modelkiln.contract import progress


@contextmanager
def locked(path: Path, work: str = "", *, wait: bool = True, create: bool = False) -> Iterator[int]:
    """Yields the descriptor that holds the lock. `create` makes `path`, as a file, if need be.

    `work` ends the sentence "Waiting for another run to", which a brief wait goes without.
    Without `wait`, a lock that is held is a BlockingIOError.
    """
    descriptor = _open_file(path) if create else os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise
            if work:
                progress.note(f"Waiting for another run to {work} ...")
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            yield descriptor
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may have it open too
    finally:
        os.close(descriptor)


class Hold:
    """A reader's shared lock on a manifest, which keeps `modelkiln cache` from removing its folder.

    It lasts until it is released or collected. Reading goes on without it if it cannot be had.
    """

    def __init__(self, manifest: Path) -> None:
        self._close = None
        with suppress(OSError):
            descriptor = os.open(manifest, os.O_RDONLY)
            self._close = weakref.finalize(self, os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def release(self) -> None:
        if self._close is not None:
            self._close()


def _open_file(path: Path) -> int:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)  # NFS locks only what can be written
    except OSError:
        if not path.is_file():
            raise
        return os.open(path, os.O_RDONLY)

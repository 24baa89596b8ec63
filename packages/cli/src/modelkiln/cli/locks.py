"""Taking turns at one place in the cache."""

from collections.abc import Iterator
from contextlib import contextmanager

from modelkiln.contract import progress
from modelkiln.contract.cache import cache_root, unwritable


@contextmanager
def locked(name: str, work: str) -> Iterator[None]:
    """`work` ends the sentence "Waiting for another run to"."""
    import filelock

    lock = filelock.FileLock(cache_root() / "locks" / name)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        with progress.stage(f"Waiting for another run to {work}"):
            lock.acquire()
    except OSError as error:
        raise unwritable(error) from error
    try:
        yield
    finally:
        lock.release()

"""Where modelkiln keeps what it can make again."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from modelkiln.contract.errors import OutputError


def cache_root() -> Path:
    if configured := os.environ.get("MODELKILN_CACHE"):
        return Path(configured).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("modelkiln")


@contextmanager
def cache_lock(name: str, work: str) -> Iterator[None]:
    """`work` ends the sentence "Waiting for another run to"."""
    from modelkiln.contract.locks import locked

    with ExitStack() as stack:
        try:
            stack.enter_context(locked(cache_root() / "locks" / name, work, create=True))
        except OSError as error:
            raise unwritable(error) from error
        yield


def unwritable(error: OSError) -> OutputError:
    return OutputError(
        f"Cannot write to the cache {cache_root()}: {error.strerror}. "
        "Set MODELKILN_CACHE to another folder."
    )

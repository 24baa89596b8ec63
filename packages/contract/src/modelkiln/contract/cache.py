"""Where modelkiln keeps what it can make again."""

import os
from pathlib import Path

from modelkiln.contract.errors import OutputError


def cache_root() -> Path:
    if configured := os.environ.get("MODELKILN_CACHE"):
        return Path(configured).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("modelkiln")


def unwritable(error: OSError) -> OutputError:
    return OutputError(
        f"Cannot write to the cache {cache_root()}: {error.strerror}. "
        "Set MODELKILN_CACHE to another folder."
    )

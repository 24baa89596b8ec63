"""Where modelkiln keeps what it can make again."""

import os
from pathlib import Path


def cache_root() -> Path:
    if configured := os.environ.get("MODELKILN_CACHE"):
        return Path(configured).expanduser()
    import platformdirs

    return platformdirs.user_cache_path("modelkiln")

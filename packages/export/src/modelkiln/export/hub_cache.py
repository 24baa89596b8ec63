"""Looking a model up in the Hub's cache, without the network.

huggingface_hub's own look-ups import its whole HTTP client, which takes longer than loading a small
engine, so the cache is read here. Whatever is not as expected counts as a miss.
"""

import json
from pathlib import Path

from modelkiln.contract import ModelkilnError
from modelkiln.export.layout import CONFIG, small_files, weight_files


def cached(repo: str, revision: str | None) -> Path | None:
    """The model's snapshot, if the cache is known to hold all that export reads."""
    from huggingface_hub.constants import HF_HUB_CACHE

    root = Path(HF_HUB_CACHE).resolve() / f"models--{repo.replace('/', '--')}"
    revision = revision or "main"
    try:
        ref = root / "refs" / revision
        commit = ref.read_text() if ref.is_file() else revision
        listed = json.loads((root / "trees" / f"{commit}.json").read_bytes())["files"]
        folder = root / "snapshots" / commit
        weight_files(folder)
        wanted = [CONFIG, *small_files(listed)]
    except (OSError, ValueError, KeyError, TypeError, ModelkilnError):
        return None
    return folder if all((folder / name).is_file() for name in wanted) else None

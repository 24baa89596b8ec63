"""Which commit of a model the Hub's cache holds, without the network.

huggingface_hub's own look-ups import its whole HTTP client, which takes longer than loading a small
engine, so the cache is read here. Whatever is not as expected counts as a miss.
"""

import json
from pathlib import Path

from modelkiln.contract import ModelkilnError, progress
from modelkiln.contract.output import staged_file
from modelkiln.export.layout import CONFIG, small_files, weight_files


def cached(repo: str, revision: str | None, *, allow_unlisted: bool = False) -> Path | None:
    """The model's snapshot, if the cache is known to hold all that export reads.

    Programs that fetch file by file leave no listing of the commit to know that by.
    With `allow_unlisted`, such a snapshot counts if it has config.json and the weights.
    """
    root = _root(repo)
    revision = revision or "main"
    try:
        ref = root / "refs" / revision
        commit = ref.read_text() if ref.is_file() else revision
        listing = root / "trees" / f"{commit}.json"
        excused = allow_unlisted and not listing.exists()
        listed = () if excused else json.loads(listing.read_bytes())["files"]
        folder = root / "snapshots" / commit
        weight_files(folder)
        wanted = [CONFIG, *small_files(listed)]
    except (OSError, ValueError, KeyError, TypeError, ModelkilnError):
        return None
    return folder if all((folder / name).is_file() for name in wanted) else None


def record(repo: str, revision: str | None, commit: str) -> None:
    """Point the cache's branch or tag at `commit`.

    huggingface_hub does so only by asking the Hub again, where the branch may have moved on.
    """
    ref = _root(repo) / "refs" / (revision or "main")
    try:
        if revision != commit and not (ref.is_file() and ref.read_bytes() == commit.encode()):
            with staged_file(ref) as staged:
                staged.write_text(commit)
    except (OSError, ModelkilnError) as error:
        progress.note(f"Offline runs will not find commit {commit[:7]} of {repo}. {error}")


def _root(repo: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE).resolve() / f"models--{repo.replace('/', '--')}"

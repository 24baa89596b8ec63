"""Finding a checkpoint, on disk or on the Hub."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelkiln.contract import InputError
from modelkiln.contract.bundle import COMPANION_FILES
from modelkiln.contract.manifest import MANIFEST, stamp
from modelkiln.export import hub, hub_cache
from modelkiln.export.families import describe
from modelkiln.export.layout import present, require_config, small_files, weight_files

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


@dataclass(frozen=True)
class Checkpoint(os.PathLike[str]):
    """A checkpoint whose files are all on disk. `export` takes it in place of a model's name."""

    folder: Path
    identity: dict[str, Any]  # JSON that changes when the files do

    def __fspath__(self) -> str:
        return str(self.folder)


def locate(
    model: str | os.PathLike[str],
    revision: str | None = None,
    *,
    prefer_cached: bool = False,
    check: Callable[[Path], object] | None = describe,
) -> Checkpoint:
    """The folder `model` if there is one, and otherwise the Hub's model of that id, downloaded.

    With `prefer_cached`, the Hub is not asked for a newer commit of a model cached in full.
    `check` may refuse the folder on its config.json, before any download of weights. The default
    refuses what no family can build, and None takes any model.
    """
    name = os.fspath(model)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - pathlib's raises on an unknown user
    if name and path.is_dir():
        if revision is not None:
            raise InputError(f"{name} is a folder, so it has no revision. Leave --revision out.")
        return model if isinstance(model, Checkpoint) else _local(path.resolve(), check)
    if path.is_file():
        raise InputError(f"{name} is a file. Name the checkpoint's folder, which has config.json.")
    if not isinstance(model, str) or not _HUB_ID.fullmatch(name):
        raise InputError(
            f"There is no folder {name!r}. Name a checkpoint's folder, or a Hub id such as "
            "HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    cached = prefer_cached and hub_cache.cached(name, revision)
    folder = cached or hub.download(name, revision, check)
    # Offline, a snapshot may lack files that a later download adds under the same commit.
    return Checkpoint(folder, {"hub_id": name, "commit": folder.name, "files": _files(folder)})


def _local(folder: Path, check: Callable[[Path], object] | None) -> Checkpoint:
    if (folder / MANIFEST).exists():
        raise InputError(f"{folder} is modelkiln's own output. Name the checkpoint it came from.")
    require_config(folder, present(folder, COMPANION_FILES))
    if check:
        check(folder)  # the wrong kind of model matters more than any missing file
    # Hashing would read gigabytes on every run.
    files = {name: stamp(folder / name) for name in _files(folder)}
    return Checkpoint(folder, {"folder": str(folder), "files": files})


def _files(folder: Path) -> list[str]:
    return [
        *present(folder, small_files({path.name for path in folder.iterdir()})),
        *weight_files(folder),
    ]

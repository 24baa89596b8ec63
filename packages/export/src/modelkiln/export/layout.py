"""Which of a checkpoint's files hold its weights."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath

from modelkiln.contract import DamagedFileError, InputError, UnsupportedError
from modelkiln.contract.textfiles import read_json

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"


def present(folder: Path, names: Iterable[str]) -> list[str]:
    """Those of `names` that `folder` has. A link to nothing is an error, not an absent file."""
    found = [name for name in names if os.path.lexists(folder / name)]
    for name in found:
        if not (folder / name).is_file():
            raise DamagedFileError(
                f"{folder / name} is a broken link or not a file. Download or copy the "
                "checkpoint again; `cp -rL` follows the Hub cache's links."
            )
    return found


def require_config(where: object, names: Collection[str]) -> None:
    if CONFIG not in names:
        raise InputError(
            f"{where} has no {CONFIG}. Name a whole transformers checkpoint; "
            "GGUF files and LoRA adapters cannot be exported."
        )


def weights_entry(where: object, names: Collection[str]) -> str:
    """Of the files `names` at `where`, the one that holds the weights or lists their shards."""
    for entry in (WEIGHTS, INDEX):
        if entry in names:
            return entry
    if any(name.startswith("pytorch_model") for name in names):
        raise UnsupportedError(
            f"{where} has its weights only as pytorch_model.bin, a pickle, which modelkiln does "
            "not read. Load it in transformers and call save_pretrained to get safetensors."
        )
    raise InputError(
        f"{where} has neither {WEIGHTS} nor {INDEX}. Name a checkpoint with safetensors weights."
    )


def shard_names(index: Path) -> list[str]:
    """The files that the index lists."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise DamagedFileError(f"{index} has no weight_map. Download or save it again.")
    for tensor, name in weight_map.items():
        if not isinstance(name, str) or not _stays_inside(name):
            raise DamagedFileError(
                f"{index} puts tensor {tensor!r} in {name!r}, which is not a file of its folder."
            )
    return sorted(set(weight_map.values()))


def weight_files(folder: Path) -> list[str]:
    """The folder's safetensors files, each of which exists."""
    entry = weights_entry(folder, {path.name for path in folder.iterdir()})
    names = shard_names(folder / INDEX) if entry == INDEX else [WEIGHTS]
    if missing := sorted(set(names) - set(present(folder, names))):
        raise DamagedFileError(
            f"{folder} lacks {', '.join(missing)}, which {INDEX} lists. "
            "Download or copy the checkpoint again."
        )
    return names


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts

"""Which of a checkpoint's files export reads."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

from modelkiln.contract import DamagedFileError, InputError
from modelkiln.contract.bundle import COMPANION_FILES
from modelkiln.contract.manifest import stays_inside
from modelkiln.contract.textfiles import read_json

CONFIG = "config.json"
_INDEX = ".index.json"
# In order of preference.
_ENTRIES = [
    name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", _INDEX)
]
_OLDER_TOKENIZER_FILES = (
    "added_tokens.json",
    "merges.txt",
    "sentencepiece.bpe.model",
    "spiece.model",
    "tokenizer.model",
    "vocab.json",
    "vocab.txt",
)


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


def no_config(where: object) -> InputError:
    return InputError(
        f"{where} has no {CONFIG}. Name a whole transformers checkpoint; "
        "GGUF files and LoRA adapters cannot be exported."
    )


def require_config(where: object, names: Collection[str]) -> None:
    if CONFIG not in names:
        raise no_config(where)


def weights_entry(where: object, names: Collection[str]) -> str:
    """Of the files `names` at `where`, the one that holds the weights or lists their shards."""
    for entry in _ENTRIES:
        if entry in names:
            return entry
    raise InputError(
        f"{where} has no weights: none of {', '.join(_ENTRIES)}. Name a whole transformers "
        "checkpoint."
    )


def is_index(entry: str) -> bool:
    return entry.endswith(_INDEX)


def small_files(names: Collection[str]) -> list[str]:
    """Of a checkpoint's files `names`, those beside the weights that export may read."""
    older = () if "tokenizer.json" in names else _OLDER_TOKENIZER_FILES
    return [name for name in (*COMPANION_FILES, *older) if name in names]


def shard_names(index: Path) -> list[str]:
    """The files that the index lists."""
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise DamagedFileError(f"{index} has no weight_map. Download or save it again.")
    for tensor, name in weight_map.items():
        if not isinstance(name, str) or not stays_inside(name):
            raise DamagedFileError(
                f"{index} puts tensor {tensor!r} in {name!r}, which is not a file of its folder."
            )
    return sorted(set(weight_map.values()))


def weight_files(folder: Path) -> list[str]:
    """The folder's files of weights, each of which exists."""
    entry = weights_entry(folder, {path.name for path in folder.iterdir()})
    names = shard_names(folder / entry) if is_index(entry) else [entry]
    if missing := sorted(set(names) - set(present(folder, names))):
        raise DamagedFileError(
            f"{folder} lacks {', '.join(missing)}, which {entry} lists. "
            "Download or copy the checkpoint again."
        )
    return names

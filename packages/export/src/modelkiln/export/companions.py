"""The config and tokenizer files that travel with the graph."""

from pathlib import Path
from typing import Any

from modelkiln.contract import DamagedFileError, progress
from modelkiln.contract.bundle import COMPANION_FILES
from modelkiln.contract.textfiles import read_json, read_text, write_json
from modelkiln.export.layout import CONFIG, present

_JS_CONFIG = "transformers.js_config"


def copy_companions(checkpoint: Path, bundle: Path, positions: int) -> None:
    """Copy them as plain UTF-8 files, whatever their encoding and whether or not they are links."""
    for name in present(checkpoint, COMPANION_FILES):
        source = checkpoint / name
        if name == CONFIG:
            config = _bundle_config(source)
            config.setdefault("max_position_embeddings", positions)  # the family's default
            write_json(bundle / name, config)
            continue
        if name.endswith(".json"):
            read_json(source)  # a damaged file is reported now, not by a later stage
        (bundle / name).write_bytes(read_text(source).encode())
    if not (bundle / "tokenizer.json").exists():
        progress.note("The checkpoint has no tokenizer.json, so the bundle takes token ids only.")


def _bundle_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    settings = config.get(_JS_CONFIG) or {}
    if not isinstance(settings, dict):
        raise DamagedFileError(f"{_JS_CONFIG} in {path} must be an object, not {settings!r}.")
    return config | {_JS_CONFIG: settings | {"use_external_data_format": True}}

"""The config, tokenizer and preprocessor files that travel with the graphs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelkiln.contract import progress
from modelkiln.contract.bundle import COMPANION_FILES
from modelkiln.contract.onnx_bundles import declaring
from modelkiln.contract.textfiles import read_json, read_text, write_json
from modelkiln.export.layout import CONFIG, present
from modelkiln.export.vision.preprocessor import PREPROCESSOR, read_preprocessor


def copy_companions(
    checkpoint: Path,
    bundle: Path,
    config: Mapping[str, Any] | None = None,
    *,
    takes_text: bool = True,
) -> None:
    """Copy them as plain UTF-8 files, whatever their encoding and whether or not they are links.

    `config` takes the place of the checkpoint's config.json.
    """
    for name in present(checkpoint, COMPANION_FILES):
        source = checkpoint / name
        if name == CONFIG:
            write_json(bundle / name, declaring(config or read_json(source), source, True))
            continue
        if name.endswith(".json"):
            read_json(source)  # a damaged file is reported now, not by a later stage
        (bundle / name).write_bytes(read_text(source).encode())
    # transformers.js reads the preprocessor's settings only from a file of their own.
    preprocessor = read_preprocessor(checkpoint)
    if preprocessor.path.name != PREPROCESSOR:
        write_json(bundle / PREPROCESSOR, preprocessor.values)
    if takes_text and not (bundle / "tokenizer.json").exists():
        progress.note("The checkpoint has no tokenizer.json, so the bundle takes token ids only.")

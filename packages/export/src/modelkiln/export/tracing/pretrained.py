"""Loading a checkpoint in transformers, with none of the checkpoint's own code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from modelkiln.contract import DamagedFileError, UnsupportedError, progress
from modelkiln.contract.leftovers import temporary_folder
from modelkiln.contract.textfiles import marked_encoding, read_json, read_text, utf8_path
from modelkiln.export.layout import CONFIG, is_index, small_files
from modelkiln.export.tensors import some_of
from modelkiln.export.tracing.messages import one_line, silenced

_TEXT = (".json", ".jinja", ".txt")


def load_pretrained(folder: Path, auto: str | None = None) -> transformers.PreTrainedModel:
    """The model in fp32 and eval mode, of the class that its config names or `auto` picks."""
    chosen, settings = model_class(folder, auto), read_json(folder / CONFIG)
    if chosen is transformers.AutoModel:
        progress.note("config.json names no architectures, so this is the base model: no head.")
    with progress.stage("Loading the checkpoint in transformers"), _readable(folder) as plain:
        model, report = chosen.from_pretrained(
            plain,
            config=transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings),
            dtype=torch.float32,
            # Named, so that the config cannot choose kernels from the Hub. Eager attention also
            # has every option of the maths, such as soft caps.
            attn_implementation="eager",
            experts_implementation="eager",
            trust_remote_code=False,
            local_files_only=True,
            output_loading_info=True,
        )
    if absent := sorted(report["missing_keys"]):
        raise DamagedFileError(
            f"{folder} lacks {some_of(absent)}, which {type(model).__name__} would fill at random. "
            "Put the class that the weights were saved from in `architectures` in config.json."
        )
    if unused := sorted(report["unexpected_keys"]):
        progress.note(f"{type(model).__name__} does not use {some_of(unused)}.")
    return model.eval()


def load_tokenizer(folder: Path) -> Any:
    with _readable(folder) as plain:
        return transformers.AutoTokenizer.from_pretrained(
            plain, trust_remote_code=False, local_files_only=True
        )


def model_class(folder: Path, auto: str | None = None) -> Any:
    """Needs only config.json, so it can refuse a model before its weights are downloaded."""
    path = folder / CONFIG
    settings = read_json(path)
    if settings.get("quantization_config"):
        raise UnsupportedError(
            f"{path} has a quantization_config. Name the unquantized checkpoint; "
            "`modelkiln quantize` shrinks its bundle."
        )
    family, names = settings.get("model_type"), settings.get("architectures")
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        raise _unknown(path, f"model_type {family!r}", settings)
    if auto is not None or not names:
        return getattr(transformers, auto or "AutoModel")
    name = names[0] if isinstance(names, list) else names
    found = getattr(transformers, name, None) if isinstance(name, str) else None
    if not isinstance(found, type) or not issubclass(found, transformers.PreTrainedModel):
        raise _unknown(path, f"the architecture {name!r}", settings)
    return found


def _unknown(path: Path, what: str, settings: dict[str, Any]) -> UnsupportedError:
    remedy = (
        "modelkiln never runs a checkpoint's own code. If you trust it, load the model yourself "
        "and pass the module to modelkiln.export.export()."
        if "auto_map" in settings
        else "Check the spelling, or upgrade transformers."
    )
    return UnsupportedError(
        f"{path} has {what}, which transformers {transformers.__version__} lacks. {remedy}"
    )


@contextmanager
def _readable(folder: Path) -> Iterator[Path]:
    """The folder, or links to its files with UTF-8 copies of those that have a byte order mark.

    transformers refuses a mark in JSON, and takes it for text in a template or a vocabulary.
    """
    paths = {path.name: path for path in folder.iterdir()}
    read = [*small_files(paths), *filter(is_index, paths)]
    marked = {name: read_text(paths[name]) for name in read if _is_marked(paths[name])}
    if not marked:
        with _explained(folder):
            yield folder
        return
    with temporary_folder() as plain:
        for name, path in paths.items():
            if name in marked:
                (plain / name).write_bytes(marked[name].encode())
            else:
                (plain / name).symlink_to(path.absolute())
        with _explained(folder):
            yield plain


def _is_marked(path: Path) -> bool:
    if path.suffix not in _TEXT or not path.is_file():
        return False
    with path.open("rb") as file:
        return marked_encoding(file.read(4)) is not None


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        with silenced():
            yield
    except Exception as error:  # a bad config or weight file raises nearly anything
        utf8_path(folder)
        for name in small_files({path.name for path in folder.iterdir()}):
            if name.endswith(_TEXT):  # our readers name the file and the cause
                (read_json if name.endswith(".json") else read_text)(folder / name)
        raise DamagedFileError(
            f"transformers cannot load {folder} ({one_line(error)}). "
            "Check its config.json, or download it again."
        ) from error

"""Loading a checkpoint in transformers, with none of the checkpoint's own code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from modelkiln.contract import DamagedFileError, UnsupportedError, progress
from modelkiln.contract.textfiles import read_json
from modelkiln.export.tracing.calling import one_line
from modelkiln.export.tracing.capture import silenced


def load_pretrained(folder: Path, auto: str | None = None) -> transformers.PreTrainedModel:
    """The model in fp32 and eval mode, of the class that its config names or `auto` picks."""
    chosen, settings = model_class(folder, auto), read_json(folder / "config.json")
    if chosen is transformers.AutoModel:
        progress.note("config.json names no architectures, so this is the base model: no head.")
    with progress.stage("Loading the checkpoint in transformers"), _explained(folder):
        model, report = chosen.from_pretrained(
            folder,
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
            f"{folder} lacks {_some(absent)}, which {type(model).__name__} would fill at random. "
            "Put the class that the weights were saved from in `architectures` in config.json."
        )
    if unused := sorted(report["unexpected_keys"]):
        progress.note(f"{type(model).__name__} does not use {_some(unused)}.")
    return model.eval()


def load_tokenizer(folder: Path) -> Any:
    with _explained(folder):
        return transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, local_files_only=True
        )


def model_class(folder: Path, auto: str | None = None) -> Any:
    """Needs only config.json, so it can refuse a model before its weights are downloaded."""
    path = folder / "config.json"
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


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        with silenced():
            yield
    except Exception as error:  # a bad config or weight file raises nearly anything
        raise DamagedFileError(
            f"transformers cannot load {folder} ({one_line(error)}). "
            "Check its config.json, or download it again."
        ) from error

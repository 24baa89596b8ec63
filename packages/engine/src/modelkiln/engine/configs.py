"""What a model's folder says about it: in `config.json`, or in onnxruntime-genai's own file."""

from pathlib import Path, PurePosixPath
from typing import Any

from modelkiln.contract.configs import context_of
from modelkiln.contract.errors import DamagedFileError
from modelkiln.contract.textfiles import read_json

CONFIG, GENAI_CONFIG = "config.json", "genai_config.json"

_GENAI_NAMES = {
    "type": "model_type",
    "context_length": "max_position_embeddings",
    "head_size": "head_dim",
    **{name: name for name in ("vocab_size", "bos_token_id", "eos_token_id", "pad_token_id")},
    **{name: name for name in ("hidden_size", "num_hidden_layers")},
    **{name: name for name in ("num_attention_heads", "num_key_value_heads")},
}


def model_config(folder: Path) -> dict[str, Any]:
    """In transformers' names."""
    found = _genai(folder)
    for name in _GENAI_NAMES.keys() & found.keys() - {"type"}:
        numbers = found[name] if isinstance(found[name], list) else [found[name]]
        if any(number is not None and type(number) is not int for number in numbers):
            raise DamagedFileError(
                f"{name} in {folder / GENAI_CONFIG} should be a whole number, not {found[name]!r}."
            )
    config = {ours: found[name] for name, ours in _GENAI_NAMES.items() if name in found}
    return config | (read_json(folder / CONFIG) if (folder / CONFIG).exists() else {})


def context_length(folder: Path) -> int | None:
    """The longest sequence that the model's config allows, if it says."""
    return context_of(model_config(folder))


def genai_graph(folder: Path) -> Path | None:
    """The decoder of a folder that onnxruntime-genai's builder wrote."""
    name = _genai(folder).get("filename")
    if not isinstance(name, str) or PurePosixPath(name).name != name:
        return None
    return folder / name if (folder / name).is_file() else None


def _genai(folder: Path) -> dict[str, Any]:
    """The file's `model` and `decoder` tables as one."""
    path = folder / GENAI_CONFIG
    if not path.is_file():
        return {}
    model = read_json(path).get("model")
    if not isinstance(model, dict) or not isinstance(model.get("decoder"), dict):
        raise DamagedFileError(f"{path} has no table model.decoder. Build the model again.")
    return {**model, **model["decoder"]}

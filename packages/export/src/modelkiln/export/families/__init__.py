"""The model families: each reads its config keys into a `Decoder`."""

from collections.abc import Callable
from pathlib import Path

from modelkiln.contract.textfiles import read_json
from modelkiln.export.architecture import Decoder
from modelkiln.export.config import Config
from modelkiln.export.families import llama, mistral, qwen2, qwen3
from modelkiln.export.layout import CONFIG
from modelkiln.export.refusals import refuse_other_kinds, refuse_unread

# By `model_type`.
FAMILIES: dict[str, Callable[[Config], Decoder]] = {
    "llama": llama.describe,
    "mistral": mistral.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
}


def describe(folder: Path) -> Decoder:
    """The decoder that the folder's config.json asks for, if all of it can be honoured."""
    config = Config(folder / CONFIG, read_json(folder / CONFIG))
    family = FAMILIES.get(config.text("model_type", ""))
    if family is None:
        raise config.unsupported(
            "model_type", f"The supported architectures are {', '.join(FAMILIES)}."
        )
    refuse_other_kinds(config)
    decoder = family(config)
    refuse_unread(config, decoder)
    return decoder

"""The model families: each reads its config keys into a description of the model."""

from collections.abc import Callable
from pathlib import Path

from modelkiln.contract import UnsupportedError
from modelkiln.contract.textfiles import read_json
from modelkiln.export.architecture import Decoder
from modelkiln.export.config import Config
from modelkiln.export.families import (
    gemma,
    gemma2,
    gemma3_text,
    gpt2,
    granite,
    idefics3,
    llama,
    mistral,
    olmo2,
    phi3,
    qwen2,
    qwen2_5_vl,
    qwen2_vl,
    qwen3,
    smollm3,
)
from modelkiln.export.layout import CONFIG
from modelkiln.export.refusals import is_draft, refuse_other_kinds, refuse_unread
from modelkiln.export.vision.description import VisionLanguage

# Both by `model_type`.
FAMILIES: dict[str, Callable[[Config], Decoder]] = {
    "llama": llama.describe,
    "mistral": mistral.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "smollm3": smollm3.describe,
    "gemma": gemma.describe,
    "gemma2": gemma2.describe,
    "gemma3_text": gemma3_text.describe,
    "phi3": phi3.describe,
    "granite": granite.describe,
    "olmo2": olmo2.describe,
    "gpt2": gpt2.describe,
}
VISION_FAMILIES: dict[str, Callable[[Config], VisionLanguage]] = {
    "idefics3": idefics3.describe,
    "smolvlm": idefics3.describe,
    "qwen2_vl": qwen2_vl.describe,
    "qwen2_5_vl": qwen2_5_vl.describe,
}


def describe(folder: Path) -> Decoder | VisionLanguage:
    """The model that the folder's config.json asks for, if all of it can be honoured."""
    config = Config(folder / CONFIG, read_json(folder / CONFIG))
    if is_draft(config):
        raise UnsupportedError(
            f"{folder} is an EAGLE draft, which runs only beside its base model. Export it with "
            "`modelkiln export`, and add it to the base's engine with `build --eagle-draft`."
        )
    model_type, known = config.text("model_type", ""), [*FAMILIES, *VISION_FAMILIES]
    if model_type not in known:
        raise config.unsupported(
            "model_type",
            f"The known families are {', '.join(known)}. Any other model can be exported through "
            "torch, with `modelkiln export --trace`.",
        )
    refuse_other_kinds(config)
    if model_type in VISION_FAMILIES:
        return VISION_FAMILIES[model_type](config)
    decoder = FAMILIES[model_type](config)
    refuse_unread(config, decoder)
    return decoder

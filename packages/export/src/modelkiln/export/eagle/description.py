"""A draft checkpoint's config.json, in the spellings that trainers write."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from modelkiln.contract.textfiles import read_json
from modelkiln.export.architecture import Decoder, read_decoder, read_window
from modelkiln.export.config import Config
from modelkiln.export.families.llama import with_biases
from modelkiln.export.layout import CONFIG
from modelkiln.export.refusals import is_draft

LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"
# A draft's config often gives the length that it was trained on, but it must keep up with its base.
_POSITIONS = 1 << 17
# Variants that compute something else, each with the value that changes nothing.
_FIXED = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "norm_before_fc": False,
    "norm_output": False,
    "fc_norm": False,
    "parallel_draft_step": 1,
}


@dataclass(frozen=True)
class Draft:
    layer: Decoder  # whose `vocab_size` is the base's
    vocab_size: int
    base_hidden_size: int
    base_layers: list[int] | None  # those whose inputs it reads; None for the usual ones
    normed_residual: bool


def describe_draft(folder: Path) -> Draft | None:
    """None if the checkpoint is no EAGLE-3 draft."""
    config = Config(folder / CONFIG, read_json(folder / CONFIG))
    if not is_draft(config):
        return None
    for key in ("quantization_config", "quantization"):
        if config.get(key):
            raise config.unsupported(key, "Export the draft that it was quantized from.")
    nested = config.section("eagle_config")
    for place in (config, nested):
        for key, plain in _FIXED.items():
            if place.get(key, plain) != plain:
                raise place.unsupported(key, "That variant of EAGLE-3 is not supported.")
    inner = "transformer_layer_config"
    shape = config.section(inner) if config.get(inner) else config
    if shape.integer("num_hidden_layers", 1) != 1:
        raise shape.unsupported("num_hidden_layers", "An EAGLE-3 draft has one layer.")
    shape.values = {**shape.values, "num_hidden_layers": 1}
    layer = with_biases(read_decoder(shape, positions=2048), shape)
    if any(rope and rope.long_from for rope in layer.ropes):
        raise shape.unsupported("rope_scaling", "LongRoPE is not supported in a draft.")
    window = read_window(shape, None) if shape.flag("use_sliding_window", True) else None
    layer = replace(layer, positions=max(layer.positions, _POSITIONS), windows=(window,))
    vocab_size = config.integer("draft_vocab_size", layer.vocab_size)
    if vocab_size > layer.vocab_size:
        raise config.invalid("draft_vocab_size", f"at most vocab_size ({layer.vocab_size})")
    return Draft(
        layer,
        vocab_size,
        config.integer("target_hidden_size", layer.hidden_size),
        _base_layers(config, nested),
        config.flag("norm_before_residual"),
    )


def _base_layers(config: Config, nested: Config) -> list[int] | None:
    """At the top the key counts layers' inputs, as in vLLM; nested, their outputs, as in SGLang."""
    if config.get(LAYERS_KEY):
        return config.integers(LAYERS_KEY, 3)
    if nested.get(LAYERS_KEY):
        return [layer + 1 for layer in nested.integers(LAYERS_KEY, 3)]
    return None


def layer_settings(layers: list[int]) -> dict[str, Any]:
    """The config keys that name `layers` to readers of either spelling."""
    nested = {LAYERS_KEY: [layer - 1 for layer in layers]} if min(layers) else {}
    return {LAYERS_KEY: layers, "eagle_config": nested}

"""Qwen2.5-VL: Qwen2-VL with RMS norms, a gated MLP and attention windows in its tower."""

from dataclasses import replace

from modelkiln.export.config import Config
from modelkiln.export.families import qwen2_vl
from modelkiln.export.vision.description import VisionLanguage, read_blocks, read_size, section

_VISION = qwen2_vl.TOWER | {
    "hidden_size": 3584,
    "intermediate_size": 3420,
    "out_hidden_size": 3584,
    "hidden_act": "silu",
    "window_size": 112,
    "fullatt_block_indexes": [7, 15, 23, 31],
}


def describe(config: Config) -> VisionLanguage:
    decoder, text = qwen2_vl.read_text(config)
    vision = section(config, "vision_config", _VISION)
    blocks = read_blocks(
        vision,
        depth="depth",
        width="hidden_size",
        heads="num_heads",
        mlp_size=vision.integer("intermediate_size"),
        multiple=qwen2_vl.HEAD_MULTIPLE,
    )
    tower = qwen2_vl.read_tower(
        vision,
        replace(blocks, rms_norm=True, gated=True),
        decoder,
        output="out_hidden_size",
        grid_input="image_grid_thw",
    )
    token = tower.patch * tower.merge
    window = read_size(vision, "window_size") // token * tower.merge
    if not window:
        raise vision.invalid("window_size", f"at least the side of one token, {token} pixels")
    full = vision.get("fullatt_block_indexes")
    if not isinstance(full, list) or not all(type(index) is int for index in full):
        raise vision.invalid("fullatt_block_indexes", "a list of whole numbers")
    tower = replace(tower, window=window, windowed=frozenset(range(blocks.depth)) - set(full))

    # transformers.js looks for this family's sizes in text_config, and tells them by model_type.
    section_keys = {key: value for key, value in text.items() if not key.endswith("_config")}
    whole = qwen2_vl.bundle_config(config, text)
    whole["text_config"] = section_keys | {"model_type": "qwen2_5_vl_text"}
    return VisionLanguage("qwen2_5_vl", decoder, tower, whole)

"""Qwen2-VL: a rotary tower over images of any size, in front of a Qwen2 with M-RoPE."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from modelkiln.export.architecture import Decoder, read_decoder
from modelkiln.export.config import Config
from modelkiln.export.families import qwen2
from modelkiln.export.refusals import refuse_unread
from modelkiln.export.rope import RopeRules
from modelkiln.export.vision.description import (
    Blocks,
    GridTower,
    VisionLanguage,
    read_blocks,
    read_size,
    section,
)

_TEXT = {
    "vocab_size": 152_064,
    "hidden_size": 8192,
    "intermediate_size": 29_568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32_768,
    "max_window_layers": 80,
}
_ROPE = RopeRules(theta=1e6, aliases={"mrope": "default"}, sections=True)
_TOKENS = {"image_token_id": 151_655, "video_token_id": 151_656, "vision_start_token_id": 151_652}
TOWER = {
    "depth": 32,
    "num_heads": 16,
    "in_channels": 3,
    "patch_size": 14,
    "temporal_patch_size": 2,
    "spatial_merge_size": 2,
}
_VISION = TOWER | {"embed_dim": 1280, "hidden_size": 3584, "hidden_act": "quick_gelu"}
# Half of a head's pairs turn by row, and half by column.
HEAD_MULTIPLE = 4


def describe(config: Config) -> VisionLanguage:
    decoder, text = read_text(config)
    vision = section(config, "vision_config", _VISION)
    mlp_size = int(read_size(vision, "embed_dim") * vision.number("mlp_ratio", 4))
    blocks = read_blocks(
        vision,
        depth="depth",
        width="embed_dim",
        heads="num_heads",
        mlp_size=mlp_size,
        multiple=HEAD_MULTIPLE,
    )
    tower = read_tower(vision, blocks, decoder, output="hidden_size", grid_input="grid_thw")
    # transformers.js looks for this family's sizes at the top level.
    whole = bundle_config(config, text) | {key: text[key] for key in _TEXT}
    return VisionLanguage("qwen2_vl", decoder, tower, whole)


def read_text(config: Config) -> tuple[Decoder, Mapping[str, Any]]:
    """The decoder and its keys, which older configs have at the top level."""
    if config.get("text_config") is None:
        text = Config(config.path, {**_TEXT, **config.values})
    else:
        text = section(config, "text_config", _TEXT | {"model_type": config.get("model_type")})
    decoder = read_decoder(text, positions=32_768, epsilon=1e-5, rope=_ROPE)
    decoder = replace(
        decoder,
        prefix="model.language_model",
        qkv_bias=True,
        windows=qwen2.windows(text),
        tied=decoder.tied or config.flag("tie_word_embeddings"),
    )
    refuse_unread(text, decoder)
    return decoder, text.values


def read_tower(
    vision: Config, blocks: Blocks, decoder: Decoder, *, output: str, grid_input: str
) -> GridTower:
    """`output` is the key that has the width of the tower's result."""
    if vision.integer(output) != decoder.hidden_size:
        raise vision.invalid(output, f"the decoder's hidden_size ({decoder.hidden_size})")
    rope = vision.section("rope_scaling" if vision.get("rope_scaling") else "rope_parameters")
    for key in ("rope_type", "type"):
        if rope.text(key, "axial") not in ("axial", "default"):
            raise rope.unsupported(key, "The tower's RoPE can only be axial.")
    theta = rope.number("rope_theta", vision.number("rope_theta", 10_000))
    if unread := rope.unread():
        raise rope.unsupported(unread[0], "Axial RoPE has no such setting.")
    return GridTower(
        blocks,
        channels=read_size(vision, "in_channels"),
        patch=read_size(vision, "patch_size"),
        frames=read_size(vision, "temporal_patch_size"),
        merge=read_size(vision, "spatial_merge_size"),
        theta=theta,
        grid_input=grid_input,
    )


def bundle_config(config: Config, text: Mapping[str, Any]) -> dict[str, Any]:
    whole = {**_TOKENS, "vision_config": {}, **config.values}
    if config.get("text_config") is None:
        return whole | {key: text[key] for key in _TEXT}
    return whole | {"text_config": dict(text)}

"""SmolVLM and Idefics3: SigLIP over square tiles, in front of a Llama. `smolvlm` is the same."""

from dataclasses import replace

from modelkiln.export.config import Config
from modelkiln.export.families import llama
from modelkiln.export.refusals import refuse_unread
from modelkiln.export.vision.description import (
    TileTower,
    VisionLanguage,
    read_blocks,
    read_size,
    section,
)

_TEXT = {
    "model_type": "llama",
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 11_008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
_VISION = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "num_channels": 3,
    "image_size": 224,
    "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh",
}


def describe(config: Config) -> VisionLanguage:
    text = section(config, "text_config", _TEXT)
    if text.text("model_type") != "llama":
        raise text.unsupported("model_type", "Only llama is supported as the decoder.")
    decoder = replace(
        llama.describe(text), prefix="model.text_model", tied=config.flag("tie_word_embeddings")
    )
    refuse_unread(text, decoder)
    whole = {"image_token_id": 128_257, **config.values}
    whole["text_config"] = {"max_position_embeddings": decoder.positions, **text.values}
    return VisionLanguage(config.text("model_type"), decoder, _tower(config), whole)


def _tower(config: Config) -> TileTower:
    vision = section(config, "vision_config", _VISION)
    blocks = read_blocks(
        vision,
        depth="num_hidden_layers",
        width="hidden_size",
        heads="num_attention_heads",
        mlp_size=vision.integer("intermediate_size"),
    )
    patch, merge = read_size(vision, "patch_size"), config.integer("scale_factor", 2)
    side = read_size(vision, "image_size") // patch
    if not side:
        raise vision.invalid("patch_size", "at most image_size")
    if side % merge:
        raise config.invalid("scale_factor", f"a divisor of a tile's side, {side} patches")
    blocks = replace(blocks, norm_epsilon=vision.number("layer_norm_eps", 1e-6))
    return TileTower(blocks, vision.integer("num_channels"), patch, side, merge)

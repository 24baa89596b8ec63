"""Qwen3: each head of q and k is normalised before it is rotated."""

from dataclasses import replace

from modelkiln.export.architecture import Decoder, read_decoder
from modelkiln.export.config import Config
from modelkiln.export.families import llama, qwen2


def describe(config: Config) -> Decoder:
    decoder = read_decoder(config, positions=32_768, kv_heads=32, head_dim=128)
    return replace(
        llama.with_attention_bias(decoder, config), qk_norm="head", windows=qwen2.windows(config)
    )

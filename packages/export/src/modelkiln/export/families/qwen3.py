"""Qwen3: each head of q and k is normalised before it is rotated."""

from dataclasses import replace

from modelkiln.export.architecture import Decoder, read_decoder
from modelkiln.export.config import Config
from modelkiln.export.families import qwen2


def describe(config: Config) -> Decoder:
    bias = config.flag("attention_bias")
    return replace(
        read_decoder(config, positions=32_768, kv_heads=32, head_dim=128),
        qkv_bias=bias,
        output_bias=bias,
        qk_norm=True,
        windows=qwen2.windows(config),
    )

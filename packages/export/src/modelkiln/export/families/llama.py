"""Llama, and the models that share its layout, such as SmolLM2 and TinyLlama."""

from dataclasses import replace

from modelkiln.export.architecture import Decoder, read_decoder
from modelkiln.export.config import Config


def describe(config: Config) -> Decoder:
    bias = config.flag("attention_bias")
    return replace(
        read_decoder(config, positions=2048),
        qkv_bias=bias,
        output_bias=bias,
        mlp_bias=config.flag("mlp_bias"),
    )

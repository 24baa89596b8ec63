"""Llama, and the models that share its layout, such as SmolLM2 and TinyLlama."""

from dataclasses import replace

from modelkiln.export.architecture import Decoder, read_decoder
from modelkiln.export.config import Config


def describe(config: Config) -> Decoder:
    return with_biases(read_decoder(config, positions=2048), config)


def with_biases(decoder: Decoder, config: Config) -> Decoder:
    return replace(with_attention_bias(decoder, config), mlp_bias=config.flag("mlp_bias"))


def with_attention_bias(decoder: Decoder, config: Config) -> Decoder:
    bias = config.flag("attention_bias")
    return replace(decoder, qkv_bias=bias, output_bias=bias)

"""Gemma: GELU, a scaled embedding, and norms whose gain is 1 + w."""

import math
from dataclasses import replace

from modelkiln.export.architecture import Activation, Decoder, read_activation, read_decoder
from modelkiln.export.config import Config
from modelkiln.export.families import llama
from modelkiln.export.rope import PLAIN_RULES, RopeRules

TANH_GELU = "gelu_pytorch_tanh"


def describe(config: Config) -> Decoder:
    activation = read_activation(config, "hidden_act", TANH_GELU)
    if activation == "gelu":  # the first checkpoints say so, but were trained with the tanh form
        activation = "gelu_tanh"
    # Older versions of transformers followed this key.
    if config.get("hidden_activation") and (
        read_activation(config, "hidden_activation", TANH_GELU) != activation
    ):
        config.pass_over("hidden_activation")
    return read_gemma(config, activation, positions=8192, kv_heads=16)


def read_gemma(
    config: Config,
    activation: Activation,
    *,
    positions: int,
    kv_heads: int,
    rope: RopeRules = PLAIN_RULES,
) -> Decoder:
    """What all its generations share."""
    decoder = read_decoder(
        config,
        positions=positions,
        kv_heads=kv_heads,
        head_dim=256,
        tied=True,
        activation=activation,
        rope=rope,
    )
    return replace(
        llama.with_attention_bias(decoder, config),
        norm="rms_plus_one",
        embedding_scale=math.sqrt(decoder.hidden_size),
    )

"""Gemma 2: norms around each block, soft caps, and a sliding window in every other layer."""

from dataclasses import replace

from modelkiln.export.architecture import (
    Decoder,
    Modules,
    read_activation,
    read_cap,
    read_window,
    read_windows,
)
from modelkiln.export.config import Config
from modelkiln.export.families import gemma
from modelkiln.export.rope import PLAIN_RULES, RopeRules

_MODULES = Modules(
    after_attention="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
)


def describe(config: Config) -> Decoder:
    return replace(
        read_gemma2(config, positions=8192),
        windows=read_windows(config, read_window(config, 4096), lambda layer: layer % 2 == 0),
        score_cap=read_cap(config, "attn_logit_softcapping", 50),
        logit_cap=read_cap(config, "final_logit_softcapping", 30),
    )


def read_gemma2(config: Config, *, positions: int, rope: RopeRules = PLAIN_RULES) -> Decoder:
    """What it shares with Gemma 3."""
    activation = read_activation(config, "hidden_activation", gemma.TANH_GELU)
    decoder = gemma.read_gemma(config, activation, positions=positions, kv_heads=4, rope=rope)
    scale = config.number("query_pre_attn_scalar", 256) ** -0.5
    return replace(decoder, modules=_MODULES, score_scales=(scale,) * decoder.layers)

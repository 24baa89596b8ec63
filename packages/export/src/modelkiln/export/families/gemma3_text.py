"""Gemma 3's text models: norms on q and k, and a RoPE of their own for the windowed layers."""

from dataclasses import replace

from modelkiln.export.architecture import Decoder, read_cap, read_windows
from modelkiln.export.config import Config
from modelkiln.export.families import gemma2
from modelkiln.export.rope import RopeRules, read_rope

_GLOBAL = RopeRules(theta=1_000_000, layer_type="full_attention")
_LOCAL = RopeRules(theta_key="rope_local_base_freq", layer_type="sliding_attention")


def describe(config: Config) -> Decoder:
    decoder = gemma2.read_gemma2(config, positions=131_072, rope=_GLOBAL)
    local = read_rope(config, decoder.head_dim, decoder.positions, _LOCAL)
    period = config.integer("sliding_window_pattern", 6)
    windows = read_windows(
        config, config.integer("sliding_window", 4096), lambda layer: (layer + 1) % period != 0
    )
    return replace(
        decoder,
        qk_norm="head",
        windows=windows,
        ropes=tuple(local if window else decoder.ropes[0] for window in windows),
        logit_cap=read_cap(config, "final_logit_softcapping", None),
    )

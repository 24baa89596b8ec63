"""Qwen2 and Qwen2.5: biases on q, k and v, and a sliding window in chosen layers."""

from dataclasses import replace

from modelkiln.export.architecture import Decoder, read_decoder, read_window, read_windows
from modelkiln.export.config import Config


def describe(config: Config) -> Decoder:
    return replace(
        read_decoder(config, positions=32_768, kv_heads=32), qkv_bias=True, windows=windows(config)
    )


def windows(config: Config) -> tuple[int | None, ...]:
    if not config.flag("use_sliding_window"):
        config.get("sliding_window")  # most checkpoints state one and switch it off
        return read_windows(config, None)
    first_sliding = config.integer("max_window_layers", 28, minimum=0)
    return read_windows(config, read_window(config, 4096), lambda layer: layer >= first_sliding)
